"""One rank's share of a model, with each weight in the layout that multiplies fastest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from snakelm.config import Precision
from snakelm.hardware import tunable
from snakelm.hardware.device import DTYPES
from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.infer.experts import adopt_experts, routed_modules
from snakelm.infer.gemm.shapes import Workload, choose_method, gemms_of
from snakelm.infer.quantizing import (
    Quantization,
    Standardized,
    choose_quantization,
    prepared_for,
    quantized_output,
    quantized_part,
)
from snakelm.kernels.attention import AttentionKind
from snakelm.kernels.attention_probe import probe_attention
from snakelm.kernels.linear import Method, available_methods
from snakelm.kernels.native.experts import Routing
from snakelm.kernels.quantized import BITS, Quantized
from snakelm.models.experts import Router
from snakelm.models.layers import Embedding, Linear, Stage
from snakelm.models.weights import WeightSource
from snakelm.parallel.stages import split_layers


@dataclass(frozen=True)
class LoadedModel:
    stage: Stage
    positions: int
    hidden_size: int
    device: torch.device
    dtype: torch.dtype  # of the activations
    attention: AttentionKind
    gemm_methods: dict[str, str]  # by GEMM
    quantize: Quantization | None = None  # how the layers' weights are held
    tensor_group: dist.ProcessGroup | None = None  # the ranks that share this stage
    pipeline_group: dist.ProcessGroup | None = None  # those with the same share of each stage
    why_eager: str | None = None  # if no graph can hold a step. The same on every stage
    routing: Routing = field(default_factory=Routing)


def load_model(
    source: WeightSource,
    workload: Workload,
    device: torch.device,
    dtype: Precision,
    timings: Sequence[GemmTiming] = (),
    tensor_mesh: DeviceMesh | None = None,
    pipeline_mesh: DeviceMesh | None = None,
    quantize: Quantization | None = None,
) -> LoadedModel:
    """Read this rank's part of each weight, one at a time. `timings` are a GEMM profile's."""
    architecture, config = source.architecture, source.architecture.config
    features = architecture.spec.attention_features(config.context_length)
    attention = probe_attention(device, DTYPES[dtype], features, config.seq_length)
    layers, pipeline_group = None, None
    if pipeline_mesh is not None and pipeline_mesh.size() > 1:
        layers = split_layers(architecture, pipeline_mesh.size())[pipeline_mesh.get_local_rank()]
        pipeline_group = pipeline_mesh.get_group()
    stage = architecture.build(layers, attention)
    stage.make_headroom(DTYPES[dtype])
    ranks, rank, tensor_group = 1, 0, None
    if tensor_mesh is not None and tensor_mesh.size() > 1:
        from snakelm.parallel.tensor import apply_tensor_parallel  # DTensor is slow to import

        apply_tensor_parallel(stage, architecture, tensor_mesh)
        ranks, rank = tensor_mesh.size(), tensor_mesh.get_local_rank()
        tensor_group = tensor_mesh.get_group()

    quantize = choose_quantization(source, quantize)
    bits = BITS[quantize] if quantize else None
    gemms = [gemm.quantized(bits) for gemm in gemms_of(architecture, ranks)]
    winners = {timing.winner for timing in timings}
    available = {
        each: available_methods(device, DTYPES[dtype], each, winners)
        for each in {None, *(gemm.bits for gemm in gemms)}
    }
    chosen: dict[str, str] = {}
    methods: dict[str, Method[Any, Any]] = {}  # by the name of the weight
    for gemm in gemms:
        ways = available[gemm.bits]
        if gemm.experts:  # in C, one call does all of them, which no race of one can show
            ways = {name: way for name, way in ways.items() if way.native} or ways
        chosen[gemm.name] = choose_method(gemm, workload, timings, ways)
        methods |= {f"{path}.weight": ways[chosen[gemm.name]] for path in gemm.modules}
    tunable.replay((line for timing in timings for line in timing.tuned), device)

    source, plain = prepared_for(source, quantize), next(iter(available[None].values()))
    held = {name for name, _ in stage.named_parameters()}
    prepared: dict[nn.Module, object] = {}
    for name, weight in architecture.weights.items():
        if name not in held:
            continue
        path, _, attribute = name.rpartition(".")
        module, box, method = stage.get_submodule(path), weight.box(ranks, rank), methods.get(name)
        if method is None:
            # A copy, since a source may give a view of a mapped file, at any alignment.
            kept_as = torch.float32 if isinstance(module, Router) else DTYPES[dtype]
            values = source.read(name, box).to(kept_as, copy=True)
            setattr(module, attribute, nn.Parameter(values.to(device), requires_grad=False))
            continue
        assert isinstance(module, Linear | Embedding)
        if quantize is None:
            # On the host: a second copy on the device would leave holes in its memory.
            values = source.read(name, box).to(DTYPES[dtype], copy=not method.native)
            prepared[module] = _adopt(method, module, values, device, DTYPES[dtype])
        elif isinstance(module, Linear):
            part = quantized_part(source, name, box, quantize, device)
            prepared[module] = _adopt(method, module, part, device, DTYPES[dtype])
        else:
            table = quantized_output(source, name, box, DTYPES[dtype], device)
            _adopt(method, module, table.rows, device, DTYPES[dtype])
            _undo_standardizing(plain, module, table)
    adopt_experts(stage, prepared, routing := Routing())
    host_waits = architecture.spec.experts and device.type != "cpu"
    return LoadedModel(
        stage,
        config.context_length,
        config.hidden_size,
        device,
        DTYPES[dtype],
        attention,
        chosen,
        quantize,
        tensor_group,
        pipeline_group,
        "the host must read which experts were chosen" if host_waits else None,
        routing,
    )


def _adopt(
    method: Method[Any, Any],
    module: Linear | Embedding,
    weight: Tensor | Quantized,
    device: torch.device,
    dtype: torch.dtype,
) -> object:
    """Make `module` hold the weight as `method` wants it, and multiply by that. Returns that."""
    prepared, look_up = method.prepare(weight), method.look_up
    if isinstance(prepared, Tensor):
        values = prepared = prepared.to(device)
    else:
        values = prepared.values
        if prepared.scales is not None:
            module.scales = nn.Parameter(prepared.scales, requires_grad=False)
    module.multiply = lambda x, _, bias: method.multiply(x, prepared, bias)
    if isinstance(module, Embedding):
        if look_up:
            module.look_up = lambda ids, _: look_up(ids, prepared, dtype)
        elif isinstance(weight, Quantized):  # at 8 bits, the other methods share its tensors
            module.look_up = lambda ids, _: weight.look_up(ids, dtype)
        elif method.opaque:  # it needs the plain rows too
            values = weight
    module.weight = nn.Parameter(values, requires_grad=False)
    return prepared


def _undo_standardizing(plain: Method[Any, Any], module: Embedding, table: Standardized) -> None:
    """The mean shifts all logits alike, but a repetition penalty goes by their signs."""
    multiply, look_up, mean, spread = module.multiply, module.look_up, table.mean, table.spread
    mean_row = plain.prepare(mean[None])

    def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shift = plain.multiply(x, mean_row, None)
        return multiply(x * spread, weight, bias).add_(shift)

    module.multiply = logits
    module.look_up = lambda ids, weight: torch.addcmul(mean, look_up(ids, weight), spread)


def weight_bytes_per_step(stage: Stage) -> int:
    """Everything that a rank holds, but for an encoder and for tables that it looks rows up in.

    Experts are left out too, since `Routing` counts those that a step has chosen.
    """
    multiplied, routed = [stage.output] if stage.is_last else [], routed_modules(stage)
    return sum(
        tensor.nbytes
        for path, module in stage.named_modules()
        if stage.side_of(path) != "source" and module not in routed
        if module in multiplied or not isinstance(module, Embedding)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )
