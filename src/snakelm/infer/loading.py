"""One rank's share of a model, with each weight in the layout that multiplies fastest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from snakelm.config import Precision
from snakelm.kernels.attention import AttentionKind, probe_attention
from snakelm.kernels.linear import METHODS, Method, available_methods
from snakelm.models.layers import Embedding, Linear, Stage
from snakelm.models.weights import WeightSource
from snakelm.parallel.device import DTYPES, device_name, device_type
from snakelm.parallel.stages import split_layers
from snakelm.perf.devices import find_device
from snakelm.perf.gemm_shapes import Workload, choose_method, products_of
from snakelm.tracking.records import GemmTiming


@dataclass(frozen=True)
class LoadedModel:
    stage: Stage
    positions: int
    hidden_size: int
    device: torch.device
    dtype: torch.dtype  # of the activations
    attention: AttentionKind
    gemm_methods: dict[str, str]  # by product
    quantize: Literal["int8", "int4"] | None = None  # how the layers' weights are held
    tensor_group: dist.ProcessGroup | None = None  # the ranks that share this stage
    pipeline_group: dist.ProcessGroup | None = None  # those with the same share of each stage


def choose_dtype(wanted: Literal["auto", Precision], device: torch.device) -> Precision:
    if wanted != "auto":
        return wanted
    if device.type == "cpu":
        return "fp32"
    known = find_device(device_name(device))
    if known and known.precision in ("bf16", "fp16"):
        return known.precision
    # HIP claims bf16 on every device, also where it is emulated.
    native_bf16 = device_type(device) == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "bf16" if native_bf16 else "fp16"


def load_model(
    source: WeightSource,
    workload: Workload,
    device: torch.device,
    dtype: Precision,
    timings: Sequence[GemmTiming] = (),
    tensor_mesh: DeviceMesh | None = None,
    pipeline_mesh: DeviceMesh | None = None,
    quantize: Literal["int8", "int4"] | None = None,
) -> LoadedModel:
    """Read this rank's part of each weight, one at a time. `timings` are a GEMM profile's."""
    architecture, config = source.architecture, source.architecture.config
    attention = probe_attention(
        device, DTYPES[dtype], config.head_size, has_context=architecture.has_context
    )
    layers, pipeline_group = None, None
    if pipeline_mesh is not None and pipeline_mesh.size() > 1:
        layers = split_layers(architecture, pipeline_mesh.size())[pipeline_mesh.get_local_rank()]
        pipeline_group = pipeline_mesh.get_group()
    stage = architecture.build(layers, attention)
    ranks, rank, tensor_group = 1, 0, None
    if tensor_mesh is not None and tensor_mesh.size() > 1:
        from snakelm.parallel.tensor import apply_tensor_parallel  # DTensor is slow to import

        apply_tensor_parallel(stage, architecture, tensor_mesh)
        ranks, rank = tensor_mesh.size(), tensor_mesh.get_local_rank()
        tensor_group = tensor_mesh.get_group()

    available = available_methods(device, DTYPES[dtype])
    products = products_of(architecture, ranks)
    chosen = {each.name: choose_method(each, workload, timings, available) for each in products}
    methods = {f"{path}.weight": chosen[each.name] for each in products for path in each.modules}

    held = {name for name, _ in stage.named_parameters()}
    # The table begins with the embedding, so that is laid out while the device is still empty.
    for name, weight in architecture.weights.items():
        if name not in held:
            continue
        # A copy, since a source may give a view of a mapped file, at any alignment.
        values = source.read(name, weight.box(ranks, rank)).to(device, DTYPES[dtype], copy=True)
        path, _, attribute = name.rpartition(".")
        module = stage.get_submodule(path)
        if name in methods:
            assert isinstance(module, Linear | Embedding)
            values = _adopt(METHODS[methods[name]], module, values)
        setattr(module, attribute, nn.Parameter(values, requires_grad=False))
    return LoadedModel(
        stage,
        config.seq_length,
        config.hidden_size,
        device,
        DTYPES[dtype],
        attention,
        chosen,
        quantize,
        tensor_group,
        pipeline_group,
    )


def _adopt(method: Method, module: Linear | Embedding, weight: Tensor) -> Tensor:
    """Make `module` multiply by `method`, and return what it should hold as its weight."""
    prepared = method.prepare(weight)
    if method.opaque and isinstance(module, Embedding):  # it needs the plain rows too
        module.multiply = lambda x, _, bias: method.multiply(x, prepared, bias)
        return weight
    module.multiply = method.multiply
    return prepared
