"""Decoding steps on given tokens, whose logits can be compared across devices and precisions."""

from collections.abc import Sequence

import numpy as np
import torch

from snakelm.infer.batch_inputs import Span
from snakelm.infer.forward import Runner
from snakelm.infer.loading import LoadedModel
from snakelm.kernels.attention import changing_lengths
from snakelm.models.prompting import Prefix


@torch.inference_mode()
@changing_lengths()
def forced_logits(
    model: LoadedModel, prefixes: Sequence[Prefix], tokens: Sequence[int], graphed: bool
) -> torch.Tensor | None:
    """[batch, 1 + tokens, vocabulary] in fp32: after each prefix, and then after each token.

    Only the last stage has any. The sequences' slots are interleaved.
    """
    lengths = [len(prefix.source) + len(prefix.ids) for prefix in prefixes]
    slots = np.arange((max(lengths) + len(tokens)) * len(prefixes)).reshape(-1, len(prefixes)).T
    runner, rows = Runner(model, slots.size, graphed), []
    for step in range(1 + len(tokens)):
        spans = [
            Span([tokens[step - 1]], own[: length + step].copy(), prefix, 1)
            if step
            else Span(prefix.ids, own[:length].copy(), prefix, 1, *[bool(prefix.source)] * 2)
            for prefix, own, length in zip(prefixes, slots, lengths, strict=True)
        ]
        if (logits := runner.logits(spans)) is not None:
            rows.append(logits.to(torch.float32, copy=True))
    return torch.stack(rows, 1) if rows else None
