"""What token files hold, what was left out of them, and how much of them a run sees."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from snakelm.config import RunConfig, RunFolder
from snakelm.core.records import Record
from snakelm.data.sources.source import without_secrets
from snakelm.data.tokens.blending import shares_of
from snakelm.data.tokens.cleaned import Cleaned
from snakelm.data.tokens.indexed import TokenFile
from snakelm.data.tokens.overlap import Overlap
from snakelm.data.tokens.packing import Conversations

EMPTY = "empty"  # the reason for leaving out a document that has no tokens
TOO_LONG = "longer than model.seq_length"
_CHUNK = 1 << 20


class Lengths(BaseModel):
    """Of documents, in tokens, with their end token."""

    shortest: int
    median: int
    mean: float
    p95: int
    longest: int
    histogram: list[int]  # item i counts those with 2^i to 2^(i+1) - 1 tokens


class Tokenised(Record):
    """What went into token files or a shard of them. In the store, it lies beside them."""

    encoder: str
    documents: int = 0
    tokens: int = 0
    text_bytes: int | None = None  # of the documents, as UTF-8
    dropped: dict[str, int] = {}  # by reason
    examples: dict[str, str] = {}  # the first error for each reason
    replaced_surrogates: int = 0
    seconds: float = 0.0
    cleaned: Cleaned | None = None  # what this dropped is not in `dropped`

    @property
    def all_dropped(self) -> dict[str, int]:
        return self.dropped | (self.cleaned.dropped if self.cleaned else {})

    @staticmethod
    def beside(prefix: Path) -> Path:
        return Path(f"{prefix}.json")


class StageShare(BaseModel):
    from_step: int
    weight: float


class CorpusSummary(BaseModel):
    """One data set of a run."""

    name: str  # the data set, source or prefix, without secrets
    weight: float  # its share of the samples: 1 unless it is in a blend
    stages: list[StageShare] = []  # its share in each, if the blend has changed
    unit: str = "documents"  # or "pairs" or "conversations"
    documents: int
    tokens: int
    bytes_per_token: float | None  # None for token files made elsewhere, and unless of documents
    lengths: Lengths
    dropped: dict[str, int] | None  # by reason; None where nobody knows
    replaced_surrogates: int | None
    epochs: float  # how often the run's steps pass over its training split
    answer_tokens: int | None = None  # of conversations: the assistant's, which alone are learnt
    cut: int | None = None  # conversations that lose their end to model.seq_length
    cleaned: Cleaned | None = None  # its counts are in `dropped` too
    overlap: Overlap | None = None  # of its held-out shares with training; None if not known


class DataSummary(Record):
    """data.json in a run's folder. Training writes it, so it outlasts the token files."""

    corpora: list[CorpusSummary]  # one, or those of a blend in their order

    @staticmethod
    def path(folder: RunFolder) -> Path:
        return folder.root / "data.json"

    @classmethod
    def of(cls, folder: RunFolder) -> "DataSummary | None":
        """None for a run that has not trained."""
        return cls.read_if_there(cls.path(folder))


def summarise_data(
    run: RunConfig,
    files: Sequence[TokenFile],
    epoch_samples: Sequence[int],
    samples: int,
    stage_starts: Sequence[int],
    overlaps: Sequence[Overlap],
) -> DataSummary:
    """Of a run that takes `samples` from data sets with `epoch_samples` in their training split.

    `stage_starts` has the first sample of each of `data.stages` that has begun.
    """
    corpora, begun = [], (run.corpus.stages or [])[: len(stage_starts)]
    weights = {1: run.corpus.weights} | {stage.from_step: stage.weights for stage in begun}
    by_stage = np.array([shares_of(each) for each in weights.values()]).T
    spans = np.diff([0, *stage_starts, samples]) / samples
    for data, tokens, shares, epoch, overlap in zip(
        run.corpus.parts, files, by_stage, epoch_samples, overlaps, strict=True
    ):
        share = float(shares @ spans)
        stages = [StageShare(from_step=s, weight=w) for s, w in zip(weights, shares, strict=True)]
        record, count = Tokenised.beside(tokens.prefix), len(tokens.tokens)
        made = Tokenised.read_if_there(record) if data.source else None
        lengths = tokens.lengths.reshape(-1, 2).sum(1) if data.pairs else tokens.lengths
        summary = CorpusSummary(
            name=data.dataset or data.prefix or without_secrets(data.source or ""),
            weight=share,
            stages=stages if begun else [],
            unit=data.unit,
            documents=len(lengths),
            tokens=count,
            bytes_per_token=made.text_bytes / count if made and made.text_bytes else None,
            lengths=_summarise_lengths(lengths),
            dropped=made.all_dropped if made else None,
            replaced_surrogates=made.replaced_surrogates if made else None,
            epochs=samples * share / epoch,
            cleaned=made.cleaned if made else None,
            overlap=overlap,
        )
        corpora.append(_as_packed(summary, Conversations.of(tokens, run)) if data.chat else summary)
    return DataSummary(corpora=corpora)


def _as_packed(summary: CorpusSummary, conversations: Conversations) -> CorpusSummary:
    kept = conversations.is_kept
    too_long = Counter({TOO_LONG: len(kept) - int(kept.sum())})
    figures = {
        "documents": int(kept.sum()),
        "tokens": int(conversations.lengths[kept].sum()),
        "lengths": _summarise_lengths(conversations.lengths[kept]),
        "dropped": dict(Counter(summary.dropped) + too_long),
        "answer_tokens": int(conversations.answer_lengths[kept].sum()),
        "cut": int((kept & conversations.is_too_long).sum()),
    }
    return summary.model_copy(update=figures)


def _summarise_lengths(lengths: np.ndarray) -> Lengths:
    """Exact, in memory for each different length rather than for each document."""
    counter: Counter[int] = Counter()
    for first in range(0, len(lengths), _CHUNK):
        found, often = np.unique(lengths[first : first + _CHUNK], return_counts=True)
        counter.update(dict(zip(found.tolist(), often.tolist(), strict=True)))
    values, counts = np.array(sorted(counter.items())).T
    median, p95 = values[counts.cumsum().searchsorted(np.array([0.5, 0.95]) * len(lengths))]
    powers = np.log2(values.clip(1)).astype(int)
    return Lengths(
        shortest=values[0],
        median=median,
        mean=values @ counts / len(lengths),
        p95=p95,
        longest=values[-1],
        histogram=np.bincount(powers, counts).astype(int).tolist(),
    )
