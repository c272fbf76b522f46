"""A trial of the fused attention kernels, on inputs that are laid out as the models' are.

Some vendor builds raise an error instead of falling back, and a kernel may be right for dense
tensors, in one tile or going forwards, and wrong otherwise.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from snakelm.kernels import AttentionFeatures
from snakelm.kernels.attention import ATTENTION, BIASED_ATTENTION, AttentionKind, shared_bias
from snakelm.kernels.mask import AttentionMask

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
_LONGEST = 264  # more than one tile of any kernel, and a multiple of none
_BATCH = _HEADS = 2

# From a kind, the QKV matmul's output, a bias by offset and a dropout, to the output and values.
_Call = Callable[[AttentionKind, Tensor, Tensor, float], tuple[Tensor, Tensor]]


def probe_attention(
    device: torch.device, dtype: torch.dtype, features: AttentionFeatures, length: int = _LONGEST
) -> AttentionKind:
    """Choose the fused kernel if one runs here, and gives the right output and gradients."""
    length, group = min(length, _LONGEST), features.group_size
    masks = trial_masks(features, _BATCH, length)
    calls: list[_Call] = [partial(_causal, mask, features.rotary) for mask in masks]
    if features.biased:
        calls = [partial(_biased, place) for place in ("encoder", "decoder", "cross")]
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stream = torch.Generator().manual_seed(0)
        qkv = torch.randn(_BATCH, length, _HEADS, group + 2, features.head_size, generator=stream)
        by_offset = torch.randn(_HEADS, 2 * length - 1, generator=stream)
        inputs = [each.to(device, dtype) for each in (qkv, by_offset)]
        try:
            with sdpa_kernel(_KERNELS):
                if not features.biased:  # as in decoding, where a group's queries are rows
                    key, value = inputs[0][:, :, :, group:].transpose(1, 2).unbind(3)
                    F.scaled_dot_product_attention(inputs[0][:, 0, :, :group], key, value)
                works = all(_is_right(call, inputs, features.dropout) for call in calls)
        except (RuntimeError, ImportError, OSError):
            works = False
    return "fused" if works else "plain"


def trial_masks(features: AttentionFeatures, batch: int, length: int) -> list[AttentionMask]:
    """One of each kind that the layers have, on the host. No two samples have the same."""
    cuts = (torch.arange(batch) + 1) * length // (batch + 1)
    starts = cuts[:, None] * (torch.arange(length) >= cuts[:, None])
    mask = AttentionMask(
        True, cuts if features.prefix_lm else None, starts=starts if features.documents else None
    )
    return [mask, mask._replace(window=length // 3 + 1)] if features.window else [mask]


def _is_right(call: _Call, inputs: list[Tensor], dropout: float) -> bool:
    """Against the plain path in fp32 on the CPU. Rounding stays several times below the bound."""
    bound = 0.05 if inputs[0].dtype == torch.bfloat16 else 0.01
    found = _output_and_gradients(call, "fused", inputs)
    exact = _output_and_gradients(call, "plain", [each.cpu().float() for each in inputs])
    if not all((a - b).norm() <= bound * b.norm() for a, b in zip(found, exact, strict=True)):
        return False
    if not dropout:
        return True
    # The output is linear in the values, so these sums agree if both passes drop the same weights.
    qkv, by_offset = (each.detach().requires_grad_() for each in inputs)
    output, value = call("fused", qkv, by_offset, dropout)
    grad_qkv, grad_value = torch.autograd.grad((output * output.detach()).sum(), [qkv, value])
    forwards, backwards = output.float().square().sum(), (grad_value.float() * value).sum()
    return bool(grad_qkv.isfinite().all() and (forwards - backwards).abs() <= bound * forwards)


def _output_and_gradients(call: _Call, kind: AttentionKind, inputs: list[Tensor]) -> list[Tensor]:
    qkv, by_offset = leaves = [each.detach().requires_grad_() for each in inputs]
    output = call(kind, qkv, by_offset, 0.0)[0].transpose(1, 2).flatten(2)  # as heads are joined
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    loss = (output * noise.to(output)).sum()  # given a gradient, autograd would import SymPy
    grad_qkv, grad_bias = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [each.detach().cpu().float() for each in (output, *grad_qkv.unbind(3), grad_bias)]


def _causal(
    mask: AttentionMask, rotary: bool, kind: AttentionKind, qkv: Tensor, _: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    parts = qkv.split([qkv.size(3) - 2, 1, 1], 3)
    query, key, value = (
        (each.contiguous() if rotary else each).flatten(2, 3).transpose(1, 2) for each in parts
    )
    if mask.starts is not None:
        mask = mask._replace(starts=mask.starts.to(qkv.device))
    return ATTENTION[kind](query, key, value, dropout, mask), value


def _biased(
    place: str, kind: AttentionKind, qkv: Tensor, by_offset: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """T5's. Its bias is learned, and few kernels give that gradient."""
    length, attend = qkv.size(1), BIASED_ATTENTION[kind]
    queries = (length + 1) // 2 if place == "cross" else length
    query = (qkv[:, :queries, :, 0] * qkv.size(4) ** -0.5).transpose(1, 2)
    key, value = qkv[:, :, :, 1:].contiguous().transpose(1, 2).unbind(3)
    padding = torch.zeros(_BATCH, length)
    padding[0, length // 2 + 1 :] = -torch.inf
    mask = AttentionMask(
        causal=place == "decoder",
        by_offset=None if place == "cross" else by_offset,
        padding=None if place == "decoder" else padding.to(qkv),
    )
    bias = mask if place == "cross" else shared_bias(attend, mask, length)
    return attend(query, key, value, bias, dropout), value
