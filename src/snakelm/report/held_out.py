"""What makes a held-out score look better than it is, in sentences."""

from collections.abc import Iterator, Sequence

from snakelm.config import RunConfig
from snakelm.data.tokens.cleaned import contamination_reasons
from snakelm.data.tokens.summary import CorpusSummary
from snakelm.report.wording import percent


def leak_notices(run: RunConfig, corpora: Sequence[CorpusSummary]) -> list[str]:
    repeated = [each for corpus in corpora for each in _repeated(corpus, len(corpora) > 1)]
    return [*repeated, *_not_decontaminated(run, corpora)]


def _repeated(corpus: CorpusSummary, is_blend: bool) -> Iterator[str]:
    if not (overlap := corpus.overlap):
        return
    for split, share in (("validation", overlap.validation), ("test", overlap.test)):
        if not share.in_training:
            continue
        which = f"{share.compared:,} {split} {corpus.unit}"
        if share.compared < share.documents:
            which += f" (a sample of {share.documents:,})"
        if is_blend:
            which += f" of {corpus.name}"
        verb = "occurs" if share.in_training == 1 else "occur"
        sentences = [
            f"{share.in_training:,} of {which} also {verb} in the training share, so the {split} "
            "loss may be too low."
        ]
        if overlap.training_compared < 1:
            part = percent(overlap.training_compared)
            sentences.append(f"There may be more: {part} of that share was compared.")
        if is_blend:
            sentences.append("`data.clean.dedup` removes the copies within each data set.")
        elif corpus.unit == "documents":
            sentences.append("`data.clean.dedup` removes copies before tokenising.")
        yield " ".join(sentences)


def _not_decontaminated(run: RunConfig, corpora: Sequence[CorpusSummary]) -> Iterator[str]:
    """A run keeps its token files when `evaluate` changes."""
    names = [*run.evaluate.texts, *run.evaluate.tasks]
    reasons = dict(zip(contamination_reasons(run.evaluate), names, strict=True))
    for part, corpus in zip(run.parts, corpora, strict=False):
        if part.decontaminates and corpus.cleaned:
            applied = {rule.reason for rule in corpus.cleaned.rules}
            if later := [name for reason, name in reasons.items() if reason not in applied]:
                yield (
                    f"{corpus.name} was cleaned before `evaluate` listed {', '.join(later)}, so "
                    "the model may have trained on that."
                )
