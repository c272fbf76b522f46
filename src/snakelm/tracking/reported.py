"""What of metrics.json becomes a metric or a tag in MLflow. Any key may be missing from it."""

from collections.abc import Iterable, Mapping
from typing import Any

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
_SWEEP_FIGURES = ("e2e_time", "p_whole", "p_train", "p_core", "mfu", "scaling_efficiency")


def report_figures(results: Mapping[str, Any], stored: Iterable[str]) -> dict[str, Any]:
    """Those among the `stored` names that an earlier report gave, and this does not, are None."""
    figures = _forgotten(stored, (*_GROUPS, "sweep", "predicted", "prediction_error"))
    for part, keys in _FIGURES.items():
        figures |= {key: (results.get(part) or {}).get(key) for key in keys}
    for group in _GROUPS:
        values = (results.get("train") or {}).get(group) or {}
        figures |= {f"{group}.{key}": value for key, value in values.items()}
    for row in (results.get("sweep") or {}).get("rows", []):
        figures |= {f"sweep.{row['name']}.{key}": row.get(key) for key in _SWEEP_FIGURES}
    for key, each in (results.get("prediction") or {}).get("figures", {}).items():
        figures |= {f"predicted.{key}": each["predicted"], f"prediction_error.{key}": each["error"]}
    return figures


def report_tags(results: Mapping[str, Any], stored: Iterable[str]) -> dict[str, Any]:
    """Likewise, so that a finding goes once its cause has."""
    findings, train = results.get("findings", []), results.get("train") or {}
    return {
        **_forgotten(stored, ("finding", "answer")),
        "mode": results["mode"],
        "prediction_made": (results.get("prediction") or {}).get("made"),
        "peak_source": (results.get("device") or {}).get("peak_source"),
        "mfu_problem": train.get("mfu_problem"),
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
