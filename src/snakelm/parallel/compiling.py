"""Compiling a stage's blocks and its loss, on a device where a trial of the compiler passes."""

import importlib.util
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.core.ranks import host_name
from snakelm.hardware.device import card_of
from snakelm.kernels.attention import takes_groups
from snakelm.models.experts import MixtureOfExperts
from snakelm.models.layers import Dropout, Stage
from snakelm.parallel.mesh import Mesh


def choose_compiling(wanted: bool | None, mesh: Mesh, dtype: torch.dtype) -> bool:
    """All ranks or none, since compiled code draws other masks for dropout."""
    if wanted is False:
        return False
    is_worth_a_trial = wanted or can_gain_by_compiling(mesh.device)
    fault = compiler_fault(mesh.device, dtype) if is_worth_a_trial else None
    if fault and wanted:
        raise UserError(f"train.compile is true, but {fault}. Leave the key out.")
    if fault:
        warn(f"nothing is compiled, since for rank {mesh.rank} on {host_name()} {fault}")
    return not mesh.sum([bool(fault) or not is_worth_a_trial])[0]


def can_gain_by_compiling(device: torch.device) -> bool:
    """A CPU's time goes to matmuls and attention, which the compiler leaves as they are."""
    if device.type == "cpu" or not importlib.util.find_spec("triton"):
        return False
    return card_of(device).has_triton


def compiler_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Some builds of Triton run on a device that they do not support, and give wrong numbers."""
    noise = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    results = []
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            for function in (_trial, torch.compile(_trial, dynamic=False)):
                output = function(x := noise.clone().requires_grad_())
                results.append(torch.cat([output, *torch.autograd.grad(output, x, noise)]).float())
    except Exception as error:  # a compiler fails in many ways
        return f"the compiler failed: {(str(error).strip() or repr(error)).splitlines()[0]}"
    eager, compiled = results
    return None if (compiled - eager).norm() <= 0.03 * eager.norm() else "compiled code was wrong"


def _trial(x: Tensor) -> Tensor:
    return F.gelu(F.layer_norm(x, x.shape[1:])) + x.softmax(1)


def compile_stage(stage: Stage, is_split: bool) -> None:
    """A block at a time: all share one compilation, and FSDP2's hooks stay outside it.

    Layers that tensor parallelism has split run as they are, between compiled parts. So do
    experts, whose shapes change in every pass.
    """
    torch.compiler.assume_constant_result(takes_groups)
    for module in stage.modules():
        if isinstance(module, MixtureOfExperts):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
    for block in stage.blocks.values():
        block.forward = _compiled_forward(block, is_split)
    if stage.is_last:
        stage.output.compiles_loss = True


def _compiled_forward(block: nn.Module, is_split: bool) -> Callable[..., Tensor]:
    """Seeding cuts compiled code in two, so a whole block is seeded once, beforehand.

    In a split one each dropout still seeds itself, since ranks share some masks and not others.
    """
    compiled = torch.compile(block.forward, dynamic=False)
    seed_at = list(inspect.signature(block.forward).parameters).index("seed")
    dropouts = [each for each in block.modules() if isinstance(each, Dropout) and each.probability]
    for dropout in dropouts:
        dropout.seeds_itself = is_split

    def forward(*arguments: Any) -> Tensor:
        given = list(arguments)
        if (seed := given[seed_at]) is not None:
            given[seed_at] = torch.tensor(seed)  # each new integer would be compiled for anew
            if dropouts and not is_split:
                dropouts[0].reseed(given[0].device, seed)
        return compiled(*given)

    return forward
