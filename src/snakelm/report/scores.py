"""Scores in tables: a run's own, and those of several runs, with what is only noise."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from snakelm.evaluate.record import RunScore, ScoredText
from snakelm.report.schema import Metrics

_T_95 = (12.71, 4.30, 3.18, 2.78)  # Student's, two-sided, at 1 to 4 degrees of freedom


class Entry(NamedTuple):
    run: str
    score: RunScore
    text: ScoredText | None
    quantize: str | None
    verdict: Literal["best", "within the noise", "worse", "no error known"]
    difference: float = 0  # from the best
    margin: float | None = None  # that noise stays within, 19 times out of 20


class Comparison(NamedTuple):
    groups: list[list[Entry]]  # each of one metric on the same text or task, the best first
    alone: list[Entry]  # which no other run has the like of


def headlines(scores: Iterable[RunScore]) -> list[RunScore]:
    """The first metric of each text and task."""
    first: dict[object, RunScore] = {}
    for score in scores:
        first.setdefault((score.kind, score.name), score)
    return list(first.values())


def compare_scores(runs: Sequence[Metrics]) -> Comparison:
    """Texts go by their content, whatever each run calls them."""
    like: dict[object, list[Entry]] = {}
    for run in runs:
        if not (evaluation := run.evaluation):
            continue
        texts = {text.name: text for text in evaluation.texts}
        for score in evaluation.scores:
            text = None if score.kind == "task" else texts.get(score.name)
            if not (text and score.metric == "perplexity"):  # which says what the loss does
                key = score.basis, score.metric, None if text else score.name
                entry = Entry(run.run, score, text, evaluation.quantize, "best")
                like.setdefault(key, []).append(entry)
    groups = [_ranked(entries) for entries in like.values() if _of_several_runs(entries)]
    compared = {(each.run, each.score.kind, each.score.name) for group in groups for each in group}
    alone = [
        each
        for entries in like.values()
        for each in entries
        if (each.run, each.score.kind, each.score.name) not in compared
    ]
    return Comparison(groups, alone)


def _of_several_runs(entries: Sequence[Entry]) -> bool:
    return len({each.run for each in entries}) > 1


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    is_rising = entries[0].score.higher_is_better
    best, *others = sorted(entries, key=lambda each: each.score.value, reverse=is_rising)
    ranked = [best]
    for each in others:
        difference, margin = each.score.value - best.score.value, noise(each.score, best.score)
        each = each._replace(difference=difference, margin=margin, verdict="no error known")
        if margin is not None:
            each = each._replace(
                verdict="worse" if abs(difference) > margin else "within the noise"
            )
        ranked.append(each)
    return ranked


def noise(one: RunScore, other: RunScore) -> float | None:
    """Half the 95% interval of their difference.

    On a text, documents are paired: that some are harder than others is then no noise.
    """
    if (count := len(one.residuals)) > 1 and count == len(other.residuals):
        error = math.dist(one.residuals, other.residuals) * math.sqrt(count / (count - 1))
    elif one.standard_error is not None and other.standard_error is not None:
        count = min(one.examples, other.examples)
        error = math.hypot(one.standard_error, other.standard_error)
    else:
        return None
    return _t_95(count - 1) * error if count > 1 else None


def _t_95(freedom: int) -> float:
    if freedom <= len(_T_95):
        return _T_95[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2  # Cornish and Fisher's expansion
