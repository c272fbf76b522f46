"""A model's loss on a text, with its standard error. Imports no torch."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from snakelm.core.errors import UserError
from snakelm.evaluate.scores import TextScore
from snakelm.evaluate.windows import WindowedText
from snakelm.models.architecture import Window

if TYPE_CHECKING:
    from snakelm.evaluate.evaluator import Evaluator

# What each replica gets at a time. The more it is, the less they wait for each other.
_BATCH_TOKENS, _BATCH_WINDOWS = 1 << 15, 8
_GROUPS = 32
_LARGEST_LOSS = 600  # near 709, its exponential is no longer a float


class Ratio:
    """Of two sums over independent examples, in constant memory."""

    def __init__(self) -> None:
        self._moments, self._groups = np.zeros((3, 3)), np.zeros((_GROUPS, 2))

    def add(self, numerator: float, denominator: float) -> None:
        row = np.array([1, numerator, denominator])
        self._groups[self.examples % _GROUPS] += row[1:]
        self._moments += row[:, None] * row

    @property
    def examples(self) -> int:
        return int(self._moments[0, 0])

    @property
    def denominator(self) -> int:
        return int(self._moments[0, 2])

    @property
    def value(self) -> float:
        return float(self._moments[0, 1] / self._moments[0, 2])

    def residuals(self, scale: float = 1) -> list[float]:
        """What each group of examples adds to the error. Two models' pair up on the same text."""
        if self.examples < 2 or not self.denominator:
            return []
        groups = self._groups[: self.examples] @ [1, -self.value]
        return [float(f"{each:.6g}") for each in scale * groups / self.denominator]

    @property
    def relative_error(self) -> float | None:
        """The ratio estimator's standard error, as a share of the value."""
        count, total, _ = self._moments[0]
        if count < 2 or not (total and self.denominator):
            return None
        residual = np.array([0, 1, -self.value])
        squares = max(0.0, residual @ self._moments @ residual)
        return float(math.sqrt(squares * count / (count - 1)) / total)


class _Placed(NamedTuple):
    document: int
    document_bytes: int
    window: Window


def score_text(
    evaluator: "Evaluator", text: WindowedText, advance: Callable[[float], None] = lambda _: None
) -> TextScore:
    """`advance` is told of the tokens that have just been scored."""
    scored = chain.from_iterable(
        _with_nats(evaluator, batch, advance)
        for batch in _batches(text, evaluator.mesh.shard("samples")[1])
    )
    per_token, per_byte, windows = Ratio(), Ratio(), 0
    # Over the windows of the first document, in case it is the only one.
    first_per_token, first_per_byte = Ratio(), Ratio()
    for (_, size), own in groupby(scored, lambda pair: pair[0][:2]):
        total, tokens = 0.0, 0
        for (*_, window), nats in own:
            total, tokens, windows = total + nats, tokens + len(window.targets), windows + 1
            if not per_token.examples:
                first_per_token.add(nats, len(window.targets))
                first_per_byte.add(nats, text.bytes_of(window.targets) if size else 0)
        per_token.add(total, tokens)
        per_byte.add(total, size)

    if (loss := per_token.value) > _LARGEST_LOSS:
        raise UserError(
            f"the loss is {loss:,.0f} nats a token, so the model's weights have diverged. Use an "
            "earlier checkpoint."
        )
    bits = per_byte.value / math.log(2) if per_byte.denominator else None
    spreads = (per_token, per_byte) if per_token.examples > 1 else (first_per_token, first_per_byte)
    loss_error, bits_error = (each.relative_error for each in spreads)
    return TextScore(
        documents=per_token.examples,
        windows=windows,
        tokens=per_token.denominator,
        bytes=per_byte.denominator or None,
        loss=loss,
        perplexity=math.exp(loss),
        bits_per_byte=bits,
        loss_standard_error=loss_error and loss_error * loss,
        bits_per_byte_standard_error=bits and bits_error and bits_error * bits,
        chance_loss=math.log(evaluator.architecture.vocab_size),
        window=text.window,
        scored=text.scored,
        max_tokens=text.text.max_tokens,
        max_documents=text.text.max_documents,
        is_whole=text.is_whole,
        skipped_records=text.text.skipped_records,
        residuals={
            "loss": per_token.residuals(),
            "bits_per_byte": per_byte.residuals(1 / math.log(2)),
        },
    )


def _batches(text: WindowedText, replicas: int) -> Iterator[list[_Placed]]:
    batch, tokens = [], 0
    for number, document in enumerate(text):
        size = document.count_bytes()
        for window in document.windows:
            batch.append(_Placed(number, size, window))
            tokens += len(window.prompt) + len(window.targets)
            if tokens >= replicas * _BATCH_TOKENS and len(batch) >= replicas * _BATCH_WINDOWS:
                yield batch
                batch, tokens = [], 0
    if batch:
        yield batch


def _with_nats(
    evaluator: "Evaluator", batch: list[_Placed], advance: Callable[[float], None]
) -> Iterator[tuple[_Placed, float]]:
    windows = [each.window for each in batch]
    tokens = sum(len(window.targets) for window in windows)
    found = evaluator.score(windows, lambda share: advance(share * tokens), finds_greedy=False)
    return zip(batch, (-float(each.values.sum()) for each in found), strict=True)
