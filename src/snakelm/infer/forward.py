"""Feeding one step's tokens through every pipeline stage, one stage after the other."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.infer.batch_inputs import Span, token_rows
from snakelm.infer.cache import Batch, KVCache
from snakelm.infer.graph import GraphedStep, memory_pool
from snakelm.infer.loading import LoadedModel
from snakelm.models.layers import Multiply

WINDOW = 256  # tokens. A step is captured again when a sequence outgrows a multiple of this
_MOST_GRAPHS = 24


class Runner:
    """A model and its KV cache. With `uses_graph`, it replays the steps that only decode."""

    def __init__(self, model: LoadedModel, slots: int, uses_graph: bool = False) -> None:
        self._model, self._uses_graph = model, uses_graph and not model.why_eager
        self.cache = KVCache(slots, model.attention)
        pool = memory_pool(model.device) if self._uses_graph else None
        self._graph = lru_cache(_MOST_GRAPHS)(partial(_graphed_step, model, self.cache, pool))

    def logits(self, spans: Sequence[Span], output_layer: Multiply | None = None) -> Tensor | None:
        """Those that the spans ask for, in order, until the next call. Only the last stage has any.

        An `output_layer` takes the place of the model's.
        """
        model = self._model
        singles = [span for span in spans if span.by_token]
        tokens = sum(len(span.ids) for span in singles)
        width = max((len(span.slots) for span in singles), default=0)
        if self._uses_graph and all(span.is_generated for span in spans):
            shape = _padded(tokens), WINDOW * math.ceil(width / WINDOW)
            step, rows = self._graph(output_layer, shape), self._rows(singles, *shape)
            with model.routing.padded_after(tokens):
                logits = _through_stage(model, partial(step, rows), shape[0])
            return None if logits is None else logits[0, :tokens]

        chunks = [span for span in spans if not span.by_token]
        sources = [span for span in spans if span.encodes]
        batch = Batch(self.cache, self._rows(singles, tokens, width), chunks, sources)
        hidden = _through_stage(model, partial(feed, model, batch), batch.tokens.size(1))
        if hidden is None or not (wanted := list(_wanted(spans, tokens))):
            return None
        with _multiplying_by(model, output_layer):
            return model.stage.logits(hidden[:, torch.tensor(wanted, device=model.device)])[0]

    def _rows(self, spans: Sequence[Span], rows: int, width: int) -> Tensor:
        table = token_rows(spans, rows, width, self.cache.spare_slot)
        return torch.from_numpy(table).to(self._model.device)


def feed(model: LoadedModel, batch: Batch, hidden: Tensor | None = None) -> Tensor:
    """This rank's stage, without the host ever waiting. All but the first stage get `hidden`."""
    return model.stage(batch.tokens if hidden is None else hidden, cache=batch)


def share(model: LoadedModel, values: Tensor) -> Tensor:
    """Give every rank the values of the last stage's first rank."""
    if model.tensor_group is not None and model.stage.is_last:
        dist.broadcast(values, group=model.tensor_group, group_src=0)
    if (stages := model.pipeline_group) is not None:
        dist.broadcast(values, group=stages, group_src=stages.size() - 1)
    return values


def _graphed_step(
    model: LoadedModel,
    cache: KVCache,
    pool: object,
    output_layer: Multiply | None,
    shape: tuple[int, int],
) -> GraphedStep:
    """For rows of that one `shape`."""

    def step(rows: Tensor, *hidden: Tensor) -> Tensor:
        x = feed(model, Batch(cache, rows), *hidden)
        with _multiplying_by(model, output_layer):
            return model.stage.logits(x) if model.stage.is_last else x

    return GraphedStep(step, pool)


def _padded(tokens: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40 and so on, so that few graphs serve all batches."""
    step = min(8, 2 ** max(0, (tokens - 1).bit_length() - 2))
    return step * math.ceil(tokens / step)


def _wanted(spans: Sequence[Span], singles: int) -> Iterator[int]:
    """The places in the batch of the tokens whose logits the spans ask for."""
    ends = {True: 0, False: singles}
    for span in spans:
        ends[span.by_token] += len(span.ids)
        yield from range(ends[span.by_token] - span.logits, ends[span.by_token])


@contextmanager
def _multiplying_by(model: LoadedModel, output_layer: Multiply | None) -> Iterator[None]:
    if output_layer is None:
        yield
        return
    layer = model.stage.output
    usual, layer.multiply = layer.multiply, output_layer
    try:
        yield
    finally:
        layer.multiply = usual


def _through_stage(model: LoadedModel, work: Callable[..., Tensor], tokens: int) -> Tensor | None:
    stage, stages = model.stage, model.pipeline_group
    if stages is None:
        return work()
    if stage.is_first:
        x = work()
    else:
        x = torch.empty((1, tokens, model.hidden_size), dtype=model.dtype, device=model.device)
        dist.recv(x, group=stages, group_src=stages.rank() - 1)
        x = work(x)
    if stage.is_last:
        return x
    dist.send(x.contiguous(), group=stages, group_dst=stages.rank() + 1)
    return None
