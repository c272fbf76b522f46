"""report.html: one file that needs no network and no scripts."""

import math
from bisect import bisect
from typing import NamedTuple

from snakelm.checkpoint.trained import describe_changes
from snakelm.config import dump_run
from snakelm.data.tokens.summary import CorpusSummary
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.report import wording
from snakelm.report.charts import (
    evaluation_chart,
    loss_chart,
    routing_chart,
    scores_chart,
    throughput_chart,
)
from snakelm.report.experts import COLLAPSED, IDLE_LOAD, relative
from snakelm.report.held_out import leak_notices
from snakelm.report.html import render_sections
from snakelm.report.results import Results
from snakelm.report.schema import EvaluationMetrics, ExpertMetrics, Metrics
from snakelm.report.scores import headlines

SECTIONS = {
    "findings": "Findings",
    "questions": "Six questions",
    "loss": "Loss",
    "experts": "Experts",
    "evaluation": "Evaluation",
    "changes": "Settings that changed",
    "data": "Data",
    "cleaning": "Cleaning",
    "throughput": "Throughput",
    "time": "Where the time goes",
    "prediction": "Predicted and measured",
    "sweep": "Sweep",
    "matmuls": "Matmuls (GEMMs)",
    "memory": "Memory",
    "samples": "Samples",
    "provenance": "Provenance",
}
_MOST_CHARTS = 12  # of scores. A group may have 60 tasks
_MOST_LABELS = 8  # under the bars of documents' lengths
_LOAD_LEVELS = (IDLE_LOAD, 0.5, 0.8, 1.25, 2, 4)  # at which an expert's colour changes


class _ExpertLoad(NamedTuple):
    times_even: float
    level: int


class _LengthBar(NamedTuple):
    shortest: int  # in tokens
    longest: int
    documents: int
    height: float  # as a share of the tallest's
    label: str


class _Rate(NamedTuple):
    flops: float  # a second, by the winning method
    share: float  # of the ceiling, or 0 without one
    extrapolated: bool


def render_page(results: Results, metrics: Metrics) -> str:
    history, train = results.history, metrics.train
    speed = history.throughput()
    unigram_loss = train.unigram_val_loss if train else None
    untrained = "Training has not finished." if results.run.trains else "This run only generates."
    unfinite = [number for number, step in history.steps.items() if not math.isfinite(step.loss)]
    has_losses = len(unfinite) < len(history.steps)
    changed_at = [each.first_step for each in results.step_ranges[1:]]
    arithmetic = wording.mfu_sum(metrics)
    matmuls = _matmul_rates(results.profile) if results.profile else {}
    values = {
        **dict(metrics),
        "results": results,
        "speed": speed,
        "verdict": wording.learning_verdict(train) if train else untrained,
        "scores_verdict": wording.scores_verdict(train) if train else None,
        "mfu_sum": arithmetic and arithmetic.replace(" x ", " \N{MULTIPLICATION SIGN} "),
        "unfinite_steps": unfinite,
        "loss_chart": loss_chart(history, unigram_loss, changed_at) if has_losses else None,
        "scores_chart": scores_chart(history) if history.scores else None,
        "routing_chart": routing_chart(history) if history.routing("max_expert_load") else None,
        "expert_loads": _expert_loads(metrics.experts) if metrics.experts else [],
        "load_levels": _LOAD_LEVELS,
        "collapsed_from": COLLAPSED,
        "evaluation_charts": _evaluation_charts(metrics.evaluation) if metrics.evaluation else [],
        "throughput_chart": throughput_chart(history, speed) if speed else None,
        "length_bars": [_length_bars(corpus) for corpus in results.corpora],
        "leaks": leak_notices(results.run, results.corpora),
        "matmuls": matmuls,
        "beats_the_ceiling": any(r.share > 1 for row in matmuls.values() for r in row.values()),
        "run_file": dump_run(results.run),
        "changes": describe_changes(results.step_ranges),
    }
    return render_sections("report.html", "run", SECTIONS, values)


def _expert_loads(experts: ExpertMetrics) -> list[list[_ExpertLoad]]:
    """By layer."""
    layers = map(relative, experts.load)
    return [[_ExpertLoad(load, bisect(_LOAD_LEVELS, load)) for load in layer] for layer in layers]


def _evaluation_charts(evaluation: EvaluationMetrics) -> list[str]:
    charts = []
    for last in headlines(evaluation.scores)[:_MOST_CHARTS]:
        same = (last.kind, last.name, last.metric)
        if earlier := [s for s in evaluation.curve if (s.kind, s.name, s.metric) == same]:
            charts.append(evaluation_chart([*earlier, last]))
    return charts


def _matmul_rates(profile: GemmProfile) -> dict[tuple[str, int, int], dict[int, _Rate]]:
    """By a matmul's name, k and n, and then by m."""
    ceiling = profile.ceiling_flops.get(profile.dtype)
    rates: dict[tuple[str, int, int], dict[int, _Rate]] = {}
    for each in profile.products:
        if milliseconds := each.milliseconds.get(each.winner):
            flops = 2 * each.count * each.m * each.k * each.n / (milliseconds / 1000)
            rate = _Rate(flops, flops / ceiling if ceiling else 0, each.winner in each.extrapolated)
            rates.setdefault((each.name, each.k, each.n), {})[each.m] = rate
    return rates


def _length_bars(corpus: CorpusSummary) -> list[_LengthBar]:
    """One for each doubling, from the shortest document to the longest."""
    counts = corpus.lengths.histogram
    if not (filled := [power for power, count in enumerate(counts) if count]):
        return []
    powers = range(filled[0], filled[-1] + 1)
    every = -(-len(powers) // _MOST_LABELS)
    return [
        _LengthBar(
            2**power,
            2 ** (power + 1) - 1,
            counts[power],
            counts[power] / max(counts),
            "" if index % every else _power_of_two(power),
        )
        for index, power in enumerate(powers)
    ]


def _power_of_two(power: int) -> str:
    return f"{2 ** (power % 10)}{('', 'k', 'M', 'G')[power // 10]}"
