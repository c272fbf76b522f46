"""A run's twin: small enough for any CPU, with the same family and kinds of parallelism."""

import json
import math
from contextlib import suppress
from typing import Any

from snakelm.config.evaluate import EvaluateConfig
from snakelm.config.load import parse_run
from snakelm.config.paths import RunFolder
from snakelm.config.run import RunConfig

_WAYS = 2  # of each kind of parallelism that the run has at all
_MICRO_BATCH = 2
_STEPS = 12
_MOST_RANKS = 8
_TRAIN_KEYS = {"recompute", "document_masks", "z_loss", "balance_loss", "optimizer"}


def twin_of(run: RunConfig) -> RunConfig:
    """It trains from random weights on the demo's corpus, so it needs none of the run's files.

    The twin of a run that only generates trains too, to have a model to convert.
    """
    parallel, experts = _layout_of(run), run.model.fewest_experts(_WAYS)
    if experts:  # an odd number would not divide among the ranks
        experts["experts"] += experts["experts"] % parallel["expert"]
    if any(run.model.problems_from_scratch()):  # which the twin, unlike such a run, trains from
        experts["experts_per_token"] = 2
    has_many = run.trains and (run.micro_batches > 1 or run.parallel.pipeline > 1)
    interleaves = run.parallel.stages > run.parallel.pipeline
    pairs = run.data and run.data.pairs and {"lead_sentences": 1, "prefix": "summarize: "}
    chat = run.data and run.data.chat and {"lead_sentences": 1}
    length = 128 if chat else 64  # in which whole conversations fit
    inference = run.inference.model_dump(include={"quantize", "greedy", "top_k", "top_p"})
    inference |= _narrowed(run.inference.model_dump(include={"tensor", "pipeline", "beams"}))
    values: dict[str, Any] = {
        "model": run.model.without_sizes()
        | experts
        | {
            "layers": _WAYS * (1 + interleaves),
            "hidden_size": 64,
            "heads": 4,
            "seq_length": length,
        },
        "data": {"dataset": "sotu", "split": "90,10", "pairs": pairs, "chat": chat},
        "train": {
            "steps": _STEPS,
            "global_batch_size": parallel["data"] * _MICRO_BATCH * (_WAYS if has_many else 1),
            "micro_batch_size": _MICRO_BATCH,
            "lr": 3e-3,
            "device": "cpu",
            "precision": "fp32",
            **run.train.model_dump(include=_TRAIN_KEYS),
            "eval_batches": 1,
        },
        "parallel": parallel,
        "inference": inference
        | {"dtype": "fp32", "prompts": [run.model.example_prompt], "max_new_tokens": 8},
    }
    if run.evaluates and run.evaluate != EvaluateConfig():  # on a test share, whatever it lists
        layout = run.layout_of("evaluate").model_dump(include={"data", "tensor", "pipeline"})
        kept = run.evaluate.model_dump(include={"quantize", "starting_weights"})
        values["evaluate"] = kept | _narrowed(layout) | {"test_tokens": 4 * length}
        values["data"]["split"] = "90,9,1"
    return parse_run(values, "the rehearsal's twin")


def _layout_of(run: RunConfig) -> dict[str, Any]:
    """Where all axes together take too many ranks, DP goes, or TP if the experts need DP."""
    ways = _narrowed(run.parallel.model_dump(include={*map(str, run.parallel.axes)}))
    if math.prod(ways.values()) // ways["expert"] > _MOST_RANKS:
        ways["tensor" if ways["expert"] > 1 else "data"] = 1
    kept = run.parallel.model_dump(include={"zero", "schedule"})
    is_dropped = ways["tensor"] == 1 < run.parallel.tensor
    return ways | kept | {"sequence": run.parallel.sequence and not is_dropped}


def _narrowed(ways: dict[str, Any]) -> dict[str, int]:
    return {key: min(count, _WAYS) for key, count in ways.items()}


def holds_rehearsal(folder: RunFolder) -> bool:
    """Whether its metrics.json is a rehearsal's. One that cannot be read may be a real result."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads(folder.metrics.read_bytes())["mode"] == "rehearsal")
    return False


def has_measured_result(folder: RunFolder) -> bool:
    return folder.metrics.exists() and not holds_rehearsal(folder)
