"""Which precisions and kinds of attention give right answers on a device, and how fast."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median_high
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.config import Precision, RunConfig
from snakelm.doctor.devices import EXCLUDE_NODE
from snakelm.hardware.device import DTYPES, card_of, seconds_per_call
from snakelm.hardware.diagnosis import Finding, RankResult, failure, first_line, ok, warning
from snakelm.kernels import AttentionFeatures
from snakelm.kernels.attention import ATTENTION, AttentionKind, fused_attention
from snakelm.kernels.attention_probe import trial_masks
from snakelm.kernels.grouped import has_grouped_matmul
from snakelm.models import training_attention
from snakelm.parallel.compiling import can_gain_by_compiling
from snakelm.parallel.kernel_choice import KernelChoice, choose_kernels

# On the relative error. Rounding stays several times below these.
_BOUNDS: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_MATMUL_SIZES = {"cpu": 256, "cuda": 4096}
_CHECKED_ROWS = 16
_ATTENTION_LENGTH = 288  # more than one tile of the plain path
_WINDOW_SECONDS = 0.1
_WINDOWS = 3
_SLOW_SHARE = 0.8  # of the median rank's rate


@dataclass
class Trials:
    chosen: KernelChoice  # what the run would use
    gemm_flops: dict[Precision, float] = field(default_factory=dict)
    attention: dict[Precision, list[str]] = field(default_factory=dict)
    grouped_matmul: dict[Precision, bool] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def try_precisions(run: RunConfig, device: torch.device) -> Trials:
    """Try everything. Only a fault in what the run would use is a failure."""
    trials = Trials(choose_kernels(run, device))
    for precision in get_args(Precision):
        variant = run.replace(train={"precision": precision, "attention": "auto"})
        best = choose_kernels(variant, device)
        if best.precision == precision:  # tf32 falls back to fp32 where there is none
            _try_precision(trials, best, training_attention(run), device)
        if run.model.routed_experts and precision in trials.gemm_flops:
            trials.grouped_matmul[precision] = has_grouped_matmul(device, best.dtype)
    return trials


def _try_precision(
    trials: Trials, best: KernelChoice, features: AttentionFeatures, device: torch.device
) -> None:
    precision, chosen = best.precision, trials.chosen
    is_used = precision == chosen.precision
    size = _MATMUL_SIZES[device.type]
    operands = _noise(2, size, size).to(best.dtype)
    if fault := _fault(precision, partial(_matmul_error, operands, device)):
        remedy = f"Set train.precision to one that works. {EXCLUDE_NODE}"
        message = f"a matmul in {precision} {fault}"
        trials.findings.append((failure if is_used else warning)("arithmetic", message, remedy))
        return
    matmul = partial(F.linear, *operands.to(device))
    seconds = min(seconds_per_call(matmul, device, _WINDOW_SECONDS) for _ in range(_WINDOWS))
    trials.gemm_flops[precision] = 2 * size**3 / seconds

    trials.attention[precision] = []
    for kind in ATTENTION:
        is_needed = is_used and kind == chosen.attention
        has_kernel = kind in ("plain", best.attention)
        if not (has_kernel or is_needed):
            continue
        what = f"{kind} attention in {precision}"
        if fault := _fault(precision, partial(_attention_error, kind, precision, features, device)):
            remedy = "Set train.attention and train.precision to a pair that works."
            verdict = failure if is_needed else warning
            trials.findings.append(verdict("arithmetic", f"{what} {fault}", remedy))
        elif has_kernel:
            trials.attention[precision].append(kind)
        else:
            message = f"{what} has no kernel here, and PyTorch's fallback needs more memory"
            trials.findings.append(warning("arithmetic", message, "Set train.attention to auto."))


def _fault(precision: Precision, measure_error: Callable[[], float]) -> str | None:
    try:
        error = measure_error()
    except (RuntimeError, ImportError, OSError) as raised:
        return f"does not run: {first_line(raised)}"
    return None if error <= _BOUNDS[precision] else f"is wrong, by {error:.0e} of the answer"


def _matmul_error(operands: Tensor, device: torch.device) -> float:
    rows = slice(None, None, operands.size(1) // _CHECKED_ROWS + 1)
    x, weight = operands.double()
    return _relative_error(F.linear(*operands.to(device))[rows], x[rows] @ weight.T)


def _attention_error(
    kind: AttentionKind, precision: Precision, features: AttentionFeatures, device: torch.device
) -> float:
    """Of the output and the three gradients together, against fp64 on the CPU."""
    heads = [2 * features.group_size, 2, 2]
    noise = _noise(1, sum(heads) + heads[0], _ATTENTION_LENGTH, features.head_size)
    noise = noise.to(DTYPES[precision])
    mask, results = trial_masks(features, 1, _ATTENTION_LENGTH)[-1], []
    for attend, values in ((ATTENTION[kind], noise.to(device)), (fused_attention, noise.double())):
        inputs = values[:, : sum(heads)].clone().requires_grad_()
        query, key, value = inputs.split(heads, 1)
        starts = None if mask.starts is None else mask.starts.to(values.device)
        output = attend(query, key, value, 0.0, mask._replace(starts=starts))
        (gradients,) = torch.autograd.grad(output, inputs, values[:, sum(heads) :])
        results.append(torch.cat([output.detach(), gradients], 1))
    return _relative_error(*results)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.cpu().double() - exact).norm() / exact.norm())


def check_flash_attn(trials: Trials, device: torch.device) -> list[Finding]:
    """Hygon's PyTorch has its fused attention from that package, on the cards that it supports."""
    card = card_of(device)
    is_lacking = card.architecture and not any("fused" in k for k in trials.attention.values())
    if not (is_lacking and card.has_flash_attention) or importlib.util.find_spec("flash_attn"):
        return []
    message = "flash_attn is not installed, and Hygon's PyTorch has no fused attention without it"
    remedy = "Install Hygon's flash_attn wheel for this PyTorch. Plain attention is slower."
    return [warning("packages", message, remedy)]


def describe_compiling(wanted: bool | None, device: torch.device) -> Finding:
    """The trial is left to training, since it may take minutes."""
    if wanted or (wanted is None and can_gain_by_compiling(device)):
        return ok("compiler", "training compiles its blocks, if its trial of the compiler passes")
    return ok("compiler", "training compiles nothing")


def describe_precisions(ranks: Sequence[RankResult], chosen: KernelChoice) -> list[Finding]:
    """A line for each precision that works on all ranks, with the median rank's rate."""
    findings = []
    for precision in ranks[0].gemm_flops:
        if all(precision in rank.gemm_flops for rank in ranks):
            flops = median_high(rank.gemm_flops[precision] for rank in ranks)
            kinds = [k for k in ATTENTION if all(k in rank.attention[precision] for rank in ranks)]
            line = f"{precision}: {_rate(flops)} a rank, {' and '.join(kinds) or 'no'} attention"
            if precision == chosen.precision:
                line += f". Training takes this, with {chosen.attention}"
            findings.append(ok("arithmetic", line))
    return findings


def find_slowest(ranks: Sequence[RankResult], precision: Precision) -> tuple[int, Finding]:
    """Uneven ranks are never a failure: the run would be slow, but right."""
    slowest = min(ranks, key=lambda rank: rank.gemm_flops[precision])
    flops = slowest.gemm_flops[precision]
    share = flops / median_high(rank.gemm_flops[precision] for rank in ranks)
    message = (
        f"the slowest is rank {slowest.rank} on {slowest.host}: "
        f"{_rate(flops)} in {precision}, {share:.0%} of the median"
    )
    if share >= _SLOW_SHARE:
        return slowest.rank, ok("balance", message)
    remedy = (
        f"All ranks wait for it at every step. Look for other processes or heat. {EXCLUDE_NODE}"
    )
    return slowest.rank, warning("balance", message, remedy)


def _rate(flops: float) -> str:
    return f"{flops / 1e12:.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"
