"""The most memory that a device needs, in training and in generation."""

import math
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from snakelm.config import InferenceConfig, ParallelConfig, Precision, RunConfig
from snakelm.core.errors import UserError
from snakelm.hardware.precision import muon_precision
from snakelm.infer.id_files import read_ids
from snakelm.infer.prompt_files import read_prompts
from snakelm.kernels import (
    BITS,
    EXPANDED,
    GROUP_SIZES,
    MOST_PRUNED_ROWS,
    OUTPUT_BITS,
    SMALLEST_GROUP,
)
from snakelm.models import Architecture, Weight, training_attention
from snakelm.models.costs import Footprint
from snakelm.models.spec import StackSpec
from snakelm.parallel.stages import split_layers
from snakelm.plan.holdings import Holding, holdings, muon_rounds
from snakelm.plan.ledger import Ledger
from snakelm.plan.machine import ITEM_BYTES
from snakelm.plan.passes import StagePasses
from snakelm.plan.pipeline import turns_of

if TYPE_CHECKING:
    from snakelm.kernels.attention import AttentionKind

_GIB = 2**30
_CONTEXT_GIB, _CPU_PROCESS_GIB = 0.75, 0.4  # the runtime with its kernels; Python with PyTorch
_AXIS_GIB = 0.25  # the buffers of the collectives along one parallel axis
_FRAGMENTATION = 0.1  # of the tensors that come and go
_LASTING = ("master_weights", "optimizer", "weights")

_CHAT_TEMPLATE_TOKENS = 64  # SmolLM2's adds 30, with its own system message
_PROMPT_MARKERS = 4  # the most tokens that a family adds to a prompt


class Memory(BaseModel):
    """Of one device, at its peak."""

    pipeline_rank: int
    kinds: dict[str, int]  # the bytes in tensors, at that moment
    tensor_bytes: int
    allowance_bytes: int  # for what is no tensor. It is assumed, and not worked out
    allowance: str  # the assumption, in words
    total_bytes: int


def training_memory(
    run: RunConfig,
    architecture: Architecture,
    precision: Precision,
    attention: "AttentionKind",
    device_type: str,
    grouped_matmul: bool = False,
    expert_load: float = 1.0,
) -> Memory:
    """Of the place in the pipeline that needs most. `Footprint` explains the last two."""
    ranks = training_memory_by_rank(
        run, architecture, precision, attention, device_type, grouped_matmul, expert_load
    )
    return max(ranks, key=lambda memory: memory.total_bytes)


def training_memory_by_rank(
    run: RunConfig,
    architecture: Architecture,
    precision: Precision,
    attention: "AttentionKind",
    device_type: str,
    grouped_matmul: bool = False,
    expert_load: float = 1.0,
) -> list[Memory]:
    """Of each place in the pipeline."""
    layout, on_cpu = run.parallel, device_type == "cpu"
    sizes = Footprint(
        architecture.config.hidden_size,
        run.micro_batch_size,
        ITEM_BYTES[precision],
        layout.tensor,
        layout.sequence,
        attention,
        on_cpu,
        training_attention(run).documents,
        layout.context,
        layout.expert,
        grouped_matmul,
        expert_load,
    )
    axes = sum(ranks > 1 for ranks in layout.axes.values())
    steps = (_step(run, architecture, precision, sizes, rank) for rank in range(layout.pipeline))
    return [_with_allowance(rank, step.at_peak(), axes, on_cpu) for rank, step in enumerate(steps)]


def saving_bytes(run: RunConfig, architecture: Architecture) -> int:
    """The most that a rank copies to its host to save a checkpoint: weights and moments."""
    layout = run.parallel
    held = holdings(architecture, layout)  # the first replica saves it all
    ranks = (held[rank :: layout.pipeline] for rank in range(layout.pipeline))
    return max(sum(8 * h.updated + 4 * h.by_adam(run) for h in own) for own in ranks)


def _step(
    run: RunConfig, architecture: Architecture, precision: Precision, sizes: Footprint, rank: int
) -> Ledger:
    layout, count, ledger = run.parallel, run.micro_batches, Ledger()
    held = holdings(architecture, layout)[rank :: layout.pipeline]
    master = 4 * sum(holding.updated for holding in held)
    tokens = architecture.tokens_per_sample // layout.context
    ledger.add("master_weights", master)
    ledger.add("optimizer", master + 4 * sum(each.by_adam(run) for each in held))
    ledger.add("buffers", 16 * count * sizes.samples * tokens)  # the ids
    stages = [StagePasses(run, architecture, holding, sizes) for holding in held]
    if layout.pipeline == 1:
        for index in range(turns := min(count, 3)):  # those between the first and last are alike
            ledger.replay(stages[0].forward(first=index == 0))
            ledger.replay(stages[0].backward(first=index == 0, last=index == turns - 1))
        ledger.borrow("temporaries", _muon_bytes(run, held, precision))
        return ledger

    # A stage has a buffer for each micro-batch that it receives, in each direction.
    neighbours = 2 * len(stages) - (rank == 0) - (rank == layout.pipeline - 1)
    message, turns = sizes.stream(tokens), _turns(layout, count)
    ledger.add("buffers", neighbours * count * message)
    # PyTorch's interleaved schedule also holds all that it has sent, until the step ends.
    sent = 0 if _is_plain(layout, count) else message
    ledger.add("buffers", neighbours * (count - turns) * sent)
    passes: dict[tuple[bool, int, bool], Ledger] = {}
    for place, batch, is_backward in turns_of(rank, layout.pipeline, layout.stages, turns):
        stage, first = stages[place // layout.pipeline], batch == 0
        if (key := (is_backward, place, first)) not in passes:
            passes[key] = stage.backward(first, last=False) if is_backward else stage.forward(first)
        ledger.replay(passes[key])
        if is_backward:
            ledger.add("buffers", sent * ((place > 0) + (place < layout.stages - 1)))
            if batch == turns - 1:
                ledger.replay(stage.reduction())
    ledger.borrow("temporaries", _muon_bytes(run, held, precision))
    return ledger


def _muon_bytes(run: RunConfig, held: list[Holding], precision: Precision) -> int:
    """A rank's shards of a round, its own batch, and Newton-Schulz's work on one projection."""
    layout, elements = run.parallel, []
    for batches, of_experts in muon_rounds(run, held):
        holders = layout.tensor * layout.shards("optimizer_state", of_experts)
        shards, own = sum(each.elements for each in batches[:holders]) // holders, batches[0]
        gathered = 2 * own.elements if holders > 1 else 0  # as received, and put together
        work = max(2 * len(own.members) * short * (short + long) for short, long in own.sides)
        elements.append(shards + gathered + work)
    return ITEM_BYTES[muon_precision(precision)] * max(elements, default=0)


def _is_plain(layout: ParallelConfig, count: int) -> bool:
    """Whether 1F1B runs. With too few micro-batches, the interleaved schedule takes its place."""
    return layout.stages == layout.pipeline <= count


def _turns(layout: ParallelConfig, count: int) -> int:
    """Four rounds of micro-batches reach the steady state, and more would be alike."""
    rounds = max(1, count // layout.pipeline)
    return min(count, 4 * (count // rounds))


def inference_memory(
    run: RunConfig,
    architecture: Architecture,
    precision: Precision,
    attention: "AttentionKind",
    device_type: str,
    prompt_tokens: int | None = None,
    prompts: int | None = None,
) -> Memory:
    """Of the stage that needs most, for a batch of `prompts` of which the longest is given.

    Unless given, both are bounds from the run's own prompts.
    """
    settings, config, on_cpu = run.inference, architecture.config, device_type == "cpu"
    most, longest = prompt_bounds(settings, config.context_length)
    batch = min(prompts or most, settings.batch_size)
    length = min(prompt_tokens or longest, config.context_length)
    new = settings.max_new_tokens
    if not config.has_encoder:  # then the two share the positions
        new = min(new, config.context_length - length)
    sizes = Footprint(
        config.hidden_size,
        batch,
        ITEM_BYTES[precision],
        settings.tensor,
        False,
        attention,
        on_cpu,
        is_inference=True,
    )

    # The prompts pass at once, through all but an encoder's decoder. Steps have a token a beam.
    spec, streams = architecture.spec, 2 * sizes.stream(length)
    layers_read = [stack.layer for stack in spec.stacks if not stack.layer.cross]
    operations = [each for layer in layers_read for each in layer.memory(sizes, length)]
    shared = spec.attention.shared_bytes(sizes, length)
    prefill = streams + shared + max(each.forward for each in operations)
    cross = spec.stacks[-1].layer.cross
    source = streams + cross.cache_bytes(sizes, length) if cross else 0
    # Sampling sorts the scores, and keeps each one's index and probability.
    choosing = 32 * batch * settings.beams * architecture.padded_vocab_size
    expanded = 0
    if settings.quantize and not on_cpu:  # the kernels in C read the integers as they are
        largest = max(each.weights for each in operations)
        unpacked = BITS[settings.quantize] < 8  # a byte for each integer
        expanded = min(largest, EXPANDED) * (sizes.itemsize + unpacked)

    def stored(name: str, weight: Weight) -> int:
        shape = weight.local_shape(settings.tensor)
        is_output = weight is spec.head.table and name in spec.head.weights()
        if not (settings.quantize and (weight.quantizable or is_output)):
            return math.prod(shape) * sizes.itemsize
        bits = BITS[settings.quantize] if weight.quantizable else OUTPUT_BITS
        group = math.gcd(weight.shape[1], GROUP_SIZES[bits])
        scales = shape[1] // math.gcd(group, shape[1]) if group >= SMALLEST_GROUP else 1
        return shape[0] * (math.ceil(shape[1] * bits / 8) + 2 * scales)

    def cache_bytes(stack: StackSpec) -> int:
        tokens = stack.cached_tokens(length, settings.beams * new)
        return len(stack.layers) * stack.layer.attention.cache_bytes(sizes, tokens)

    # Without the kernel in C, a step copies one layer's keys and values, for each beam.
    gathered = 0 if on_cpu else settings.beams * spec.attention.cache_bytes(sizes, length + new)
    prunes = on_cpu and settings.greedy and settings.beams == 1 and batch <= MOST_PRUNED_ROWS
    pruning_table = (
        math.prod(spec.head.table.shape) // settings.tensor
        if prunes and not settings.quantize
        else 0
    )
    ranks, axes = [], (settings.tensor > 1) + (settings.pipeline > 1)
    for rank, layers in enumerate(split_layers(architecture, settings.pipeline)):
        is_last, stacks = rank == settings.pipeline - 1, spec.stacks_in(layers)
        weights = sum(starmap(stored, spec.weights_outside_layers(layers, is_last).items()))
        weights += pruning_table * is_last
        for stack in stacks:
            weights += len(stack.layers) * sum(starmap(stored, stack.layer.weights().items()))
        reading = [stack for stack in stacks if not stack.layer.cross]
        cache, temporaries = max(
            (sum(map(cache_bytes, reading)), prefill + expanded) if reading else (0, 0),
            (sum(map(cache_bytes, stacks)), source + max(expanded, gathered, choosing * is_last)),
            key=sum,
        )
        kinds = {"weights": weights, "cache": cache, "temporaries": temporaries}
        ranks.append(_with_allowance(rank, kinds, axes, on_cpu))
    return max(ranks, key=lambda memory: memory.total_bytes)


def prompt_bounds(settings: InferenceConfig, positions: int) -> tuple[int, int]:
    """How many prompts there are, and the most tokens in one. No token is shorter than a byte."""
    lengths = [len(prompt.encode(errors="replace")) for prompt in settings.prompts]
    if settings.start_ids or settings.prompts_file:
        lengths = []
    with suppress(UserError):  # the step that generates reports it
        if settings.start_ids:
            lengths = [len(ids) for ids in read_ids(Path(settings.start_ids))]
        elif settings.prompts_file:
            texts = read_prompts(Path(settings.prompts_file)).values()
            lengths = [len(text.encode()) for text in texts]
    if not lengths:
        return settings.batch_size, positions
    around = _PROMPT_MARKERS
    if settings.chat and not settings.start_ids:
        around += _CHAT_TEMPLATE_TOKENS + len((settings.system or "").encode(errors="replace"))
    return len(lengths) * settings.samples, max(lengths) + around


def _with_allowance(rank: int, kinds: dict[str, int], axes: int, on_cpu: bool) -> Memory:
    tensors = sum(kinds.values())
    passing = sum(size for kind, size in kinds.items() if kind not in _LASTING)
    if on_cpu:
        fixed, words = _CPU_PROCESS_GIB, f"{_CPU_PROCESS_GIB} GiB for Python and PyTorch"
    else:
        fixed = _CONTEXT_GIB + axes * _AXIS_GIB
        words = (
            f"{_CONTEXT_GIB} GiB for the device's runtime, {_AXIS_GIB} GiB of communication "
            "buffers for each kind of parallelism"
        )
    allowance = round(fixed * _GIB + _FRAGMENTATION * passing)
    return Memory(
        pipeline_rank=rank,
        kinds=kinds,
        tensor_bytes=tensors,
        allowance_bytes=allowance,
        allowance=f"Besides tensors, memory allows {words}, and {_FRAGMENTATION:.0%} of the "
        "short-lived tensors for fragmentation.",
        total_bytes=tensors + allowance,
    )
