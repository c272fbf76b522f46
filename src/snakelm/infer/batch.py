"""Generation by the ranks of a job that is under way, such as training."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.distributed as dist

from snakelm.config import InferenceConfig, Precision
from snakelm.hardware.device import card_of
from snakelm.hardware.precision import inference_precision
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.models.prompting import without
from snakelm.models.weights import WeightSource
from snakelm.parallel.mesh import Mesh
from snakelm.tokenizers.tokenizer import AnyTokenizer


def complete_greedily(
    source: WeightSource,
    prompts: Sequence[Sequence[int]],
    mesh: Mesh,
    max_new_tokens: int,
    batch_size: int = 16,
    dtype: Literal["auto", Precision] = "fp32",
    tokenizer: AnyTokenizer | None = None,
    tick: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """What follows each prompt, without end tokens. Every rank gives all, and gets all.

    The data-parallel replicas share the work. Each holds a copy of the weights until it is done.
    `tick` is called before each batch.
    """
    prompting = source.architecture.prompting(tokenizer)
    lines = [prompting.prepare(prompt) for prompt in prompts]
    # Dealt out by length, so that the replicas finish together.
    rows = sorted(range(len(lines)), key=lambda row: -len(lines[row]))
    index, shards = mesh.shard("samples")
    rows = rows[index::shards]
    completions: list[list[int]] = []
    if own := [lines[row] for row in rows]:
        workload = Workload.of(own[:batch_size], max_new_tokens)
        precision = inference_precision(dtype, card_of(mesh.device))
        model = load_model(source, workload, mesh.device, precision, (), mesh.tensor, mesh.pipeline)
        keys = InferenceConfig(greedy=True, max_new_tokens=max_new_tokens, batch_size=batch_size)
        decoder = Decoder(model, keys, LogitsProcessors(prompting))
        for first in range(0, len(own), batch_size):
            tick()
            completions += decoder.complete(own[first : first + batch_size])
    written = [without(ids, prompting.end_ids) for ids in completions]
    return _from_all_ranks(dict(zip(rows, written, strict=True)), len(lines), mesh)


def _from_all_ranks(own: dict[int, list[int]], rows: int, mesh: Mesh) -> list[list[int]]:
    width = int(max(mesh.gather(max(map(len, own.values()), default=0))))
    table = torch.full((rows, width), -1)
    for row, ids in own.items():
        table[row, : len(ids)] = torch.tensor(ids, dtype=torch.long)
    table = table.to(mesh.device)
    if table.numel():
        dist.all_reduce(table, dist.ReduceOp.MAX)
    return [without(ids, [-1]) for ids in table.tolist()]
