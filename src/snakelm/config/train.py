"""The `train` section."""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from snakelm.config.limits import Batch, Steps
from snakelm.config.model import Probability
from snakelm.config.section import Section, Seed

Precision = Literal["fp32", "tf32", "bf16", "fp16"]

SET_BY_EPOCHS = ("steps", "eval_every")

_BatchCount = Annotated[
    Annotated[NonNegativeInt, Tag("<count>")] | Annotated[Literal["all"], Tag("<all>")],
    Discriminator(lambda value: "<all>" if isinstance(value, str) else "<count>"),
]


class TrainConfig(Section):
    steps: Steps = 1000
    """Optimiser steps. Raising it continues a finished run."""
    epochs: Steps | None = None
    """Passes over the training split, in place of `steps` and `eval_every`. Validation follows
    each."""
    target_rouge1: Annotated[float, Field(gt=0, le=100)] | None = None
    """End at the first validation after a step whose ROUGE-1 reaches this. It needs
    `data.pairs`."""
    global_batch_size: Batch = 8
    """Samples in a step, over all ranks. Gradient accumulation follows from it."""
    micro_batch_size: Batch | None = None
    """Samples in one pass of a rank. Unset: the largest, up to 8, that gives every pipeline stage
    work."""
    seed: Seed = 1234
    """Of the initial weights, the sample order and dropout."""
    document_masks: bool = False
    """A token sees only its own document, whose positions count from 0, in validation too. The
    tokenizer's end token ends a document. Not for GLM and T5."""
    z_loss: NonNegativeFloat = 0.0
    """Also minimise this times the square of the logits' log-sum-exp, which keeps them from
    drifting. PaLM has 1e-4. Reported losses are without it."""
    balance_loss: NonNegativeFloat = 0.04
    """With `model.experts`, also minimise this times the load-balancing loss, which is 1 when all
    experts get as many tokens. Reported losses are without it."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` updates the matrices inside the layers, and leaves the other weights to AdamW. It
    cannot change when a run resumes."""
    lr: PositiveFloat = 1.5e-4
    """The peak learning rate. Muon's updates are scaled to the size of AdamW's, so it serves
    both."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which the decay ends."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up. More than `steps` draws a warning."""
    decay: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The learning rate's schedule after the warm-up. `wsd` (warm-up, stable, decay) stays at `lr`,
    and falls linearly over the last `cooldown_steps`."""
    decay_steps: PositiveInt | None = None
    """The step at which the decay ends. Unset: `steps`."""
    cooldown_steps: PositiveInt | None = None
    """How long the decay of `wsd` lasts. Unset: a fifth of the steps until it ends."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, as in AdamW. Biases and norms do not decay. Llama's default is 0.1."""
    adam_beta1: Probability = 0.9
    """The decay of Adam's first moment."""
    adam_beta2: Probability = 0.999
    """The decay of Adam's second moment. Llama's default is 0.95."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    muon_momentum: Probability = 0.95
    """The decay of Muon's Nesterov momentum."""
    muon_epsilon: PositiveFloat = 1e-7
    """The least that Muon divides a matrix by, in place of its norm."""
    clip_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient's norm over the whole model to this. 0 turns clipping off."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cuda` also means HIP, and so a DCU. `auto` takes accelerators if there are enough, and else
    the CPU. The workflow's inference follows it."""
    precision: Literal["auto", Precision] = "auto"
    """Of the matmuls, in mixed precision. `auto` follows `config/devices.yaml`: fp16 on a Z100, and
    fp32 on a CPU."""
    attention: Literal["auto", "fused", "plain"] = "auto"
    """`fused` is flash attention. `plain` works in tiles of matmuls, on any device. `auto` tries
    the first at start-up, and checks its result."""
    compile: bool | None = None
    """Use `torch.compile` on the blocks and the loss. Unset: on accelerators where Triton works."""
    recompute: bool = False
    """Activation (gradient) checkpointing: keep only each layer's input, and compute the rest again
    in the backward pass."""
    initial_loss_scale: Annotated[float, Field(ge=1)] = 65536.0
    """Of fp16's dynamic loss scaling. An overflow on any rank skips the step on all, and halves
    it."""
    loss_scale_window: PositiveInt = 1000
    """The loss scale doubles after this many steps without an overflow."""
    divergence_steps: PositiveInt = 25
    """End the run after this many steps in a row whose loss is NaN, infinite or above 4 times a
    blind guess's."""

    eval_every: PositiveInt = 1000
    """Steps between validations. One also follows the last step, always on the same samples."""
    eval_batches: _BatchCount = 10
    """Global batches in a validation."""
    save_every: PositiveInt = 1000
    """Steps between checkpoints. The last step is always saved."""
    save_every_minutes: PositiveFloat | None = None
    """Also save after this long."""
    keep_checkpoints: PositiveInt = 3
    """Keep this many newest, and besides them the last that a later step has shown to be sound."""
    max_minutes: PositiveFloat | None = None
    """Save and stop within this time of starting, with exit status 75."""

    @model_validator(mode="after")
    def _check_schedule(self) -> "TrainConfig":
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        if self.cooldown_steps and self.decay != "wsd":
            raise ValueError(f"cooldown_steps is for decay wsd, and this is {self.decay}")
        for key in ("muon_momentum", "muon_epsilon") if self.optimizer != "muon" else ():
            if getattr(self, key) != TrainConfig.model_fields[key].default:
                raise ValueError(f"{key} is for optimizer muon, and this is {self.optimizer}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _check_one_length(cls, values: Any) -> Any:
        for key in SET_BY_EPOCHS if isinstance(values, dict) and values.get("epochs") else ():
            if key in values:
                raise ValueError(f"{key} follows from epochs. Give only one of the two.")
        return values

    @model_serializer(mode="wrap")
    def _leave_out_what_epochs_set(self, dump: SerializerFunctionWrapHandler) -> Any:
        return {k: v for k, v in dump(self).items() if not (self.epochs and k in SET_BY_EPOCHS)}

    def in_epochs_of(self, samples: int) -> "TrainConfig":
        """With the `steps` and `eval_every` that `epochs` means for a corpus of this size."""
        if not self.epochs:
            return self
        each = math.ceil(samples / self.global_batch_size)
        return self.model_copy(update={"steps": self.epochs * each, "eval_every": each})
