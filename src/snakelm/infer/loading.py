"""One rank's share of a model, with each weight in the layout that multiplies fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from snakelm.config import Precision
from snakelm.hardware import tunable
from snakelm.hardware.device import DTYPES
from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.infer.gemm.shapes import Workload, choose_method, gemms_of
from snakelm.kernels.attention import AttentionKind
from snakelm.kernels.attention_probe import probe_attention
from snakelm.kernels.linear import Method, available_methods
from snakelm.kernels.quantized import BITS, Quantized, default_groups
from snakelm.kernels.quantized import quantize as quantize_weight
from snakelm.models.layers import Embedding, Linear, Stage
from snakelm.models.sharding import Box
from snakelm.models.weights import StoredModel, WeightSource
from snakelm.parallel.stages import split_layers

Quantization = Literal["int8", "int4"]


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


def choose_quantization(source: WeightSource, wanted: Quantization | None) -> Quantization | None:
    """The fewer bits of what is stored and what is wanted. More would only take more memory."""
    kinds = [kind for kind in (_stored_quantization(source), wanted) if kind]
    return min(kinds, key=BITS.__getitem__) if kinds else None


def quantized_part(
    source: WeightSource, name: str, box: Box, kind: Quantization, device: torch.device
) -> Quantized:
    """The stored integers, or else those that quantising the whole weight would give that part."""
    bits = BITS[kind]
    if _stored_quantization(source) == kind and (
        stored := cast(StoredModel, source).read_quantized(name, box)
    ):
        values, scales = (each.to(device, copy=True) for each in (stored.values, stored.scales))
        return Quantized(values, scales, bits)
    rows, columns = box
    width = source.architecture.weights[name].shape[1]
    size = width // default_groups(width, bits)
    whole_groups = range(columns.start // size * size, math.ceil(columns.stop / size) * size)
    weight = source.read(name, (rows, whole_groups)).to(device)
    covering = quantize_weight(weight, bits, len(whole_groups) // size)
    return covering.columns(columns.start - whole_groups.start, columns.stop - whole_groups.start)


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
    winners = {timing.winner for timing in timings}
    available = {
        each: available_methods(device, DTYPES[dtype], each, winners) for each in {None, bits}
    }
    chosen: dict[str, str] = {}
    methods: dict[str, Method[Any, Any]] = {}  # by the name of the weight
    for gemm in gemms_of(architecture, ranks):
        ways = available[gemm.quantized(bits).bits]
        chosen[gemm.name] = choose_method(gemm, workload, timings, ways)
        methods |= {f"{path}.weight": ways[chosen[gemm.name]] for path in gemm.modules}
    tunable.replay((line for timing in timings for line in timing.tuned), device)

    held = {name for name, _ in stage.named_parameters()}
    for name, weight in architecture.weights.items():
        if name not in held:
            continue
        path, _, attribute = name.rpartition(".")
        module, box, method = stage.get_submodule(path), weight.box(ranks, rank), methods.get(name)
        if quantize and method and method.bits:
            assert isinstance(module, Linear)
            _adopt_quantized(method, module, quantized_part(source, name, box, quantize, device))
            continue
        # A copy, since a source may give a view of a mapped file, at any alignment.
        values = source.read(name, box).to(DTYPES[dtype], copy=True)
        if method:  # on the host: a second copy on the device would leave holes in its memory
            assert isinstance(module, Linear | Embedding)
            values = _adopt(method, module, values)
        setattr(module, attribute, nn.Parameter(values.to(device), requires_grad=False))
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
    )


def _stored_quantization(source: WeightSource) -> Quantization | None:
    return getattr(source, "quantization", None)  # only files can have one


def _adopt_quantized(method: Method[Quantized, Any], module: Linear, weight: Quantized) -> None:
    packed = method.prepare(weight)
    module.weight = nn.Parameter(packed.values, requires_grad=False)
    module.scales = nn.Parameter(packed.scales, requires_grad=False)
    module.multiply = lambda x, _, bias: method.multiply(x, packed, bias)


def _adopt(method: Method[Tensor, Tensor], module: Linear | Embedding, weight: Tensor) -> Tensor:
    """Make `module` multiply by `method`, and return what it should hold as its weight."""
    prepared = method.prepare(weight)
    if method.opaque and isinstance(module, Embedding):  # it needs the plain rows too
        module.multiply = lambda x, _, bias: method.multiply(x, prepared, bias)
        return weight
    module.multiply = method.multiply
    return prepared


def weight_bytes_per_step(stage: Stage) -> int:
    """Everything that a rank holds, but for an encoder and for tables that it looks rows up in."""
    multiplied = [stage.output] if stage.is_last else []
    return sum(
        tensor.nbytes
        for path, module in stage.named_modules()
        if stage.side_of(path) != "source"
        if module in multiplied or not isinstance(module, Embedding)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )
