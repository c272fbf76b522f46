"""The output layer and its cross-entropy, without ever holding all the logits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels import IGNORED_LABEL

# Not -inf: a rank whose rows are all padding must still get a finite log-sum-exp.
_PADDING_LOGIT = -1e30


def plain_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, vocab_size: int, scale: float = 1.0
) -> Tensor:
    """The reference for `linear_cross_entropy`."""
    logits = F.linear(hidden, weight)[:, :vocab_size].float()
    return scale * F.cross_entropy(logits, labels, reduction="sum", ignore_index=IGNORED_LABEL)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocab_size: int,
    scale: float = 1.0,
    *,
    first_row: int = 0,
    group: dist.ProcessGroup | None = None,
    chunk_tokens: int | None = None,
    exchange: AbstractContextManager[None] | None = None,
) -> Tensor:
    """`scale` times the summed cross-entropy of `hidden @ weight.T` against `labels`, in fp32.

    Rows of `weight` from `vocab_size` on are padding. With a `group`, each rank passes the rows
    from its `first_row`, gets the whole loss, and its own part of the gradient of `hidden`.
    `exchange` is entered around each collective, to time it.

    The loss scale belongs in `scale`: applied later, it would find fp16 gradients already lost.
    """
    chunk_tokens = chunk_tokens or (512 if hidden.is_cpu else 4096)
    with_gradients = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    sharing = first_row, group, exchange or nullcontext()
    return _LinearCrossEntropy.apply(
        hidden, weight, labels, vocab_size, scale, *sharing, chunk_tokens, with_gradients
    )


class _LinearCrossEntropy(torch.autograd.Function):
    """Makes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [tokens, hidden]
        weight: Tensor,  # [rows, hidden]
        labels: Tensor,  # [tokens]
        vocab_size: int,
        scale: float,
        first_row: int,
        group: dist.ProcessGroup | None,
        exchange: AbstractContextManager[None],
        chunk_tokens: int,
        with_gradients: bool,
    ) -> Tensor:
        rows = len(weight)
        counted = (labels != IGNORED_LABEL).float()[:, None]
        columns = labels[:, None] - first_row
        is_here = ((columns >= 0) & (columns < rows)).float()
        columns = columns.clamp(0, rows - 1)

        loss = hidden.new_zeros((), dtype=torch.float32)
        buffer = hidden.new_empty(min(chunk_tokens, len(hidden)), rows, dtype=torch.float32)
        if with_gradients:
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)

        for start in range(0, len(hidden), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            x = hidden[chunk]
            logits = buffer[: len(x)]
            if x.dtype == torch.float32:
                torch.mm(x, weight.T, out=logits)
            else:
                logits.copy_(x @ weight.T)
            logits[:, max(vocab_size - first_row, 0) :] = _PADDING_LOGIT

            log_p, label_log_p = _log_softmax_(
                logits, columns[chunk], is_here[chunk], group, exchange
            )
            loss -= (label_log_p * counted[chunk]).sum()
            if not with_gradients:
                continue

            grad_logits = log_p.exp_().scatter_add_(1, columns[chunk], -is_here[chunk])
            token_scale = counted[chunk] * scale
            if x.dtype == torch.float32:  # scaling the narrow matrices saves a pass over the wide
                torch.mm(grad_logits, weight, out=grad_hidden[chunk]).mul_(token_scale)
                grad_weight.addmm_(grad_logits.T, x * token_scale)
            else:
                grad_logits = grad_logits.mul_(token_scale).to(x.dtype)
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
                grad_weight += grad_logits.T @ x

        if with_gradients:
            ctx.save_for_backward(grad_hidden, grad_weight.to(weight.dtype))
        return loss * scale

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad_loss, grad_weight * grad_loss, *[None] * 8


def _log_softmax_(
    logits: Tensor,
    columns: Tensor,
    is_here: Tensor,
    group: dist.ProcessGroup | None,
    exchange: AbstractContextManager[None],
) -> tuple[Tensor, Tensor]:
    """Log-probabilities over the whole vocabulary, in place, and those of the labels."""
    if group is None:
        log_p = torch.log_softmax(logits, 1, out=logits)
        return log_p, log_p.gather(1, columns)

    # Only two numbers a token cross between ranks: the local log-sum-exp and the label's logit.
    label_logit, first_logit = logits.gather(1, columns) * is_here, logits[:, :1].clone()
    log_p = torch.log_softmax(logits, 1, out=logits)
    local_total = first_logit - log_p[:, :1]
    gathered = [logits.new_empty(len(logits), 2) for _ in range(group.size())]
    with exchange:
        dist.all_gather(gathered, torch.cat([local_total, label_logit], 1), group)
    totals, label_logits = torch.stack(gathered, 2).unbind(1)  # each [tokens, ranks]
    total = totals.logsumexp(1, keepdim=True)
    return log_p.add_(local_total - total), label_logits.sum(1, keepdim=True) - total
