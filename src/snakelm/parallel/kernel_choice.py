"""Which precision and kernels a run trains with on a device."""

from dataclasses import dataclass

import torch

from snakelm.config import Precision, RunConfig
from snakelm.hardware.device import DTYPES, card_of
from snakelm.hardware.precision import training_precision
from snakelm.kernels import GROUPED_ALIGNMENT
from snakelm.kernels.attention import AttentionKind
from snakelm.kernels.attention_probe import probe_attention
from snakelm.kernels.grouped import has_grouped_matmul
from snakelm.models import experts_of, may_overflow_fp16, training_attention


@dataclass(frozen=True)
class KernelChoice:
    precision: Precision  # what really runs
    attention: AttentionKind
    grouped_matmul: bool = False  # for the experts, in place of a loop

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def choose_kernels(run: RunConfig, device: torch.device) -> KernelChoice:
    """Choose, and set PyTorch up to match."""
    precision = training_precision(run.train.precision, card_of(device), may_overflow_fp16(run))
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    attention = run.train.attention
    if attention == "auto":
        features, length = training_attention(run), run.model.seq_length
        attention = probe_attention(device, DTYPES[precision], features, length)
    dtype, tensor = DTYPES[precision], run.parallel.tensor
    widths = {w for e in experts_of(run.model) for w in (run.model.hidden_size, e.units // tensor)}
    is_aligned = bool(widths) and all(w * dtype.itemsize % GROUPED_ALIGNMENT == 0 for w in widths)
    return KernelChoice(precision, attention, is_aligned and has_grouped_matmul(device, dtype))
