"""What of metrics.json becomes a metric or a tag in MLflow. Any key may be missing from it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from snakelm.checkpoint.trained import StepRange, describe_changes
from snakelm.evaluate.record import RunScore
from snakelm.hardware.monitor import FIGURES

_FIGURES = {
    "train": (
        *("mfu", "hfu", "mfu_causal", "mfu_6n"),
        *("e2e_time", "p_whole", "p_train", "p_core", "tokens_per_second"),
        *("final_loss", "unigram_val_loss", "padding_share", "step_seconds", "step_spread"),
        "core_wait_share",
    ),
    "inference": ("prefill_ms", "decode_tokens_per_second"),
    "device": ("peak_flops", "ceiling_flops"),
}
_GROUPS = ("step_parts", "probe", "memory")  # of `train`
_OTHER_GROUPS = ("node", "data", "sweep", "predicted", "prediction_error", "evaluation")
_OF_EXPERTS = ("max_imbalance", "max_load", "idle_experts", "max_rank_load", "estimated_wait_share")
_SWEEP_FIGURES = ("e2e_time", "p_whole", "p_train", "p_core", "mfu", "scaling_efficiency")
_OF_A_SCORE = ("standard_error", "examples", "chance")
_DATA_FIGURES = ("documents", "tokens", "bytes_per_token", "replaced_surrogates", "epochs")


def report_figures(results: Mapping[str, Any], stored: Iterable[str]) -> dict[str, Any]:
    """Those among the `stored` names that an earlier report gave, and this does not, are None."""
    figures = _forgotten(stored, (*_GROUPS, *_OTHER_GROUPS, "experts"))
    for part, keys in _FIGURES.items():
        figures |= {key: (results.get(part) or {}).get(key) for key in keys}
    for group in _GROUPS:
        values = (results.get("train") or {}).get(group) or {}
        figures |= {f"{group}.{key}": value for key, value in values.items()}
    for node in (results.get("train") or {}).get("nodes", []):
        figures |= {f"node.{_word(node['host'])}.{key}": node[key] for key in FIGURES}
    if experts := results.get("experts"):
        figures |= {f"experts.{key}": experts[key] for key in _OF_EXPERTS}
        for layer, imbalance in zip(experts["layers"], experts["imbalance"], strict=True):
            figures[f"experts.imbalance.{layer}"] = imbalance
    for row in (results.get("sweep") or {}).get("rows", []):
        figures |= {f"sweep.{row['name']}.{key}": row.get(key) for key in _SWEEP_FIGURES}
    for key, each in (results.get("prediction") or {}).get("figures", {}).items():
        figures |= {f"predicted.{key}": each["predicted"], f"prediction_error.{key}": each["error"]}
    for score in _scores(results, "scores"):
        figures[f"evaluation.{score.key}"] = score.value
        figures |= {f"evaluation.{score.key}.{key}": getattr(score, key) for key in _OF_A_SCORE}
    return figures | (_data_figures(results["data"]) if results.get("data") else {})


def report_curves(results: Mapping[str, Any]) -> dict[str, dict[int, float]]:
    """Each score that was taken at several steps of training."""
    curves: dict[str, dict[int, float]] = {}
    if earlier := _scores(results, "curve"):
        for score in (*earlier, *_scores(results, "scores")):
            curves.setdefault(f"curve.{score.key}", {})[score.step or 0] = score.value
    return curves


def _scores(results: Mapping[str, Any], key: str) -> list[RunScore]:
    return [RunScore(**each) for each in (results.get("evaluation") or {}).get(key, [])]


def _data_figures(data: Mapping[str, Any]) -> dict[str, Any]:
    figures = {f"data.{key}": data[key] for key in (*_DATA_FIGURES, "dropped_documents")}
    for name, corpus in _corpora(data).items():
        keys = (*_DATA_FIGURES, "weight") if name != "data" else ()
        figures |= {f"{name}.{key}": corpus[key] for key in keys}
        for key, length in corpus["lengths"].items():
            if key != "histogram":
                figures[f"{name}.lengths.{key}"] = length
        for reason, count in (corpus["dropped"] or {}).items():
            word = _word(reason)
            figures[f"{name}.dropped.{word}"] = figures.get(f"{name}.dropped.{word}", 0) + count
    return figures


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:100] or "other"


def _corpora(data: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those of a blend go by number, since MLflow takes few characters in a name."""
    corpora = data["corpora"] if data else []
    if len(corpora) == 1:
        return {"data": corpora[0]}
    return {f"data.{number}": corpus for number, corpus in enumerate(corpora, 1)}


def report_tags(results: Mapping[str, Any], stored: Iterable[str]) -> dict[str, Any]:
    """Likewise, so that a finding goes once its cause has."""
    findings, train = results.get("findings", []), results.get("train") or {}
    corpora = _corpora(results.get("data")).values()
    changes = describe_changes([StepRange(**each) for each in results.get("step_ranges", [])])
    return {
        **_forgotten(stored, ("finding", "answer", "corpus", "changed")),
        **{f"changed.{key}": text for key, text in changes.items()},
        "mode": results["mode"],
        **{f"corpus.{n}": each["name"] for n, each in enumerate(corpora, 1)},
        "prediction_made": (results.get("prediction") or {}).get("made"),
        "peak_source": (results.get("device") or {}).get("peak_source"),
        "mfu_problem": train.get("mfu_problem"),
        **{
            f"slowest_{key}": (train.get("slowest_rank") or {}).get(key) for key in ("rank", "host")
        },
        "reached_target": train.get("reached_target"),
        "findings": ", ".join(each["kind"] for each in findings) or None,
        **{
            f"finding.{each['kind']}": "{title}\n{evidence}\n{remedy}".format_map(each)
            for each in findings
        },
        **{f"answer.{each['topic']}": each["answer"] for each in results.get("answers", [])},
    }


def _forgotten(names: Iterable[str], groups: tuple[str, ...]) -> dict[str, Any]:
    return {name: None for name in names if name.startswith(tuple(f"{g}." for g in groups))}
