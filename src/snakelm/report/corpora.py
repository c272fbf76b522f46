"""The summary of a run's data, as the report gives it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from snakelm.data.summary import CorpusSummary
from snakelm.report.schema import DataMetrics

N = TypeVar("N", int, float)

_MOST_LABELS = 8


class LengthBar(NamedTuple):
    shortest: int  # in tokens
    longest: int
    documents: int
    height: float  # as a share of the tallest's
    label: str


def data_metrics(corpora: Sequence[CorpusSummary]) -> DataMetrics:
    tokens = sum(each.tokens for each in corpora)
    text_bytes = _total(
        each.bytes_per_token and each.bytes_per_token * each.tokens for each in corpora
    )
    return DataMetrics(
        documents=sum(each.documents for each in corpora),
        tokens=tokens,
        bytes_per_token=text_bytes / tokens if text_bytes else None,
        dropped_documents=_total(
            None if each.dropped is None else sum(each.dropped.values()) for each in corpora
        ),
        replaced_surrogates=_total(each.replaced_surrogates for each in corpora),
        epochs=max(each.epochs for each in corpora),
        corpora=list(corpora),
    )


def _total(figures: Iterable[N | None]) -> N | None:
    listed = list(figures)
    known = [figure for figure in listed if figure is not None]
    return sum(known) if len(known) == len(listed) else None


def length_bars(corpus: CorpusSummary) -> list[LengthBar]:
    """One for each doubling, from the shortest document to the longest."""
    counts = corpus.lengths.histogram
    if not (filled := [power for power, count in enumerate(counts) if count]):
        return []
    powers = range(filled[0], filled[-1] + 1)
    every = -(-len(powers) // _MOST_LABELS)
    return [
        LengthBar(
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
