"""Timing every method on a model's own products, and the device's ceilings beside them."""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.config import Precision
from snakelm.console import warn
from snakelm.errors import UserError
from snakelm.kernels.linear import Method, available_methods
from snakelm.models import Architecture
from snakelm.parallel.device import DTYPES, device_name
from snakelm.perf.ceilings import measure_bandwidth, measure_gemm_ceiling
from snakelm.perf.gemm_shapes import Product, Workload, products_of
from snakelm.perf.timing import seconds_per_call
from snakelm.tracking.records import GemmProfile, GemmTiming

# A profile outlives the prompts that it was made for, so these are timed besides.
_USUAL_WORKLOADS = (Workload(1, 128, 2), Workload(4, 4, 2), Workload(16, 1, 2))
_BEYOND_CACHE_BYTES = 2**28
_MOST_COPIES = 512
_ROUNDS = 3
_ROUND_SECONDS = 0.008
_CHECKED_OUTPUTS = 256
_TOLERANCE = {torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of outputs near 1


@torch.no_grad()
def profile_gemms(
    architecture: Architecture,
    tensor_ranks: int,
    workload: Workload,
    device: torch.device,
    dtype: Precision,
    other_ceilings: Collection[Precision] = (),
) -> GemmProfile:
    """Products are timed with this process's threads, which should be those of one rank."""
    rank_bytes = architecture.parameters // tensor_ranks * DTYPES[dtype].itemsize
    workloads = (workload, *_USUAL_WORKLOADS)
    timings: list[GemmTiming] = []
    for product in products_of(architecture, tensor_ranks):
        rows = sorted({m for each in workloads for m, _ in product.calls(each)})
        timings += _time_product(product, rows, rank_bytes, device, DTYPES[dtype])
    precisions = dict.fromkeys([dtype, *other_ceilings])
    return GemmProfile(
        device_name=device_name(device),
        torch_version=str(torch.__version__),
        dtype=dtype,
        products=timings,
        ceiling_flops={each: measure_gemm_ceiling(device, each) for each in precisions},
        memory_bytes_per_second=measure_bandwidth(device),
    )


def profile_mismatch(profile: GemmProfile, device: torch.device, dtype: Precision) -> str | None:
    """Why its winners need not be the fastest here, if so."""
    for what, then, now in (
        ("device", profile.device_name, device_name(device)),
        ("dtype", profile.dtype, dtype),
        ("PyTorch", profile.torch_version, str(torch.__version__)),
    ):
        if then != now:
            return f"it was measured with {what} {then}, and this is {now}"
    return None


class _Contender:
    """A method with its own copies of a weight. Each call takes the one unused for longest."""

    def __init__(self, method: Method, weight: Tensor, bias: Tensor | None, copies: int) -> None:
        self._multiply, self._bias = method.multiply, bias
        self._weights = itertools.cycle([method.prepare(weight.clone()) for _ in range(copies)])

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, next(self._weights), self._bias)


def _time_product(
    product: Product, rows: list[int], rank_bytes: int, device: torch.device, dtype: torch.dtype
) -> Iterator[GemmTiming]:
    name, k, n = product.name, product.k, product.n
    weight = torch.randn(n, k, device=device).mul_(k**-0.5).to(dtype)
    bias = None if product.last_position_only else torch.randn(n, device=device).to(dtype)
    # Between two uses of a weight, the rest of the model passes through the cache. Here, copies do.
    copies = min(math.ceil(min(rank_bytes, _BEYOND_CACHE_BYTES) / weight.nbytes), _MOST_COPIES)
    contenders = {
        method_name: _Contender(method, weight, bias, copies)
        for method_name, method in available_methods(device, dtype).items()
    }
    for m in rows:
        x = torch.randn(1, m, k, device=device).to(dtype)
        for method_name, contender in list(contenders.items()):
            if not _is_right(contender(x), x, weight, bias):
                warn(f"the {method_name} method computes {name} wrongly here, and is left out")
                del contenders[method_name]
        if not contenders:
            raise UserError(f"no method computes {name} rightly. Try another inference.dtype.")
        milliseconds = _race(contenders, x)
        winner = min(milliseconds, key=milliseconds.__getitem__)
        yield GemmTiming(name=name, m=m, k=k, n=n, milliseconds=milliseconds, winner=winner)


def _is_right(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Hold columns from all over the output against the CPU's, in double precision."""
    step = -(-len(weight) // _CHECKED_OUTPUTS)
    expected = F.linear(x.cpu().double(), weight[::step].cpu().double())
    if bias is not None:
        expected += bias[::step].cpu()
    return torch.allclose(output[..., ::step].cpu().double(), expected, atol=_TOLERANCE[x.dtype])


def _race(contenders: dict[str, _Contender], x: Tensor) -> dict[str, float]:
    """Each one's best milliseconds. They take turns, so that a busy spell does not decide."""
    best = dict.fromkeys(contenders, math.inf)
    for _, name in itertools.product(range(_ROUNDS), contenders):
        seconds = seconds_per_call(partial(contenders[name], x), x.device, _ROUND_SECONDS)
        best[name] = min(best[name], 1000 * seconds)
    return best
