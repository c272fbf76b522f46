"""Compiling a stage's blocks and its loss, on a device where a trial of the compiler passes."""

import importlib.util
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.models.layers import Stage
from snakelm.parallel.device import device_name
from snakelm.perf.devices import find_device


def can_gain_by_compiling(device: torch.device) -> bool:
    """A CPU's time goes to products and attention, which the compiler leaves as they are."""
    if device.type == "cpu" or not importlib.util.find_spec("triton"):
        return False
    known = find_device(device_name(device))
    return known is None or known.triton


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


def compile_stage(stage: Stage) -> None:
    """A block at a time: all share one compilation, and FSDP2's hooks stay outside it.

    Dropout's seeding and tensor parallelism's layers run as they are, between compiled parts.
    """
    for block in stage.blocks.values():
        block.forward = torch.compile(block.forward, dynamic=False)
    if stage.is_last:
        stage.output.compiles_loss = True
