"""Certifying a layout with a small twin of the run. Imports no torch; `twin.py` does the work."""

from dataclasses import dataclass
from functools import partial

from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import Precision, RunConfig
from snakelm.core.errors import UserError
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import architecture_of
from snakelm.parallel.stages import split_for_training

STEPS = 10
# Rounding alone stays well below these. A wrong factor or a missing sum is of order 1.
BOUNDS: dict[Precision, float] = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
_USUAL_VOCAB_SIZE = 50257


@dataclass(frozen=True)
class Comparison:
    precision: Precision
    differences: dict[str, float]  # the largest relative one, over all steps, ranks and tensors

    @property
    def passed(self) -> bool:
        return all(value <= BOUNDS[self.precision] for value in self.differences.values())

    def __str__(self) -> str:
        bound = BOUNDS[self.precision]
        rows = [
            f"  {name:<16} {value:8.1e}  {'ok' if value <= bound else 'FAILED'}"
            for name, value in self.differences.items()
        ]
        return "\n".join([f"{self.precision}, {STEPS} steps, bound {bound:.0e}", *rows])


def twin_of(run: RunConfig) -> RunConfig:
    """The same layout and switches on a tiny model, with sizes chosen to divide badly.

    Its output layer has the last stage to itself if, and only if, the run's has.
    """
    twin, is_alone = _shrunk(run), _head_is_alone(run)
    size = "vocab_size" if is_alone else "ffn_size"
    while _head_is_alone(twin) != is_alone:
        twin = twin.replace(model={size: 3 * getattr(twin.model, size)})
    return twin


def _head_is_alone(run: RunConfig) -> bool:
    try:
        architecture = architecture_of_run(run)
    except UserError:  # a layout can be verified before its tokenizer is here
        architecture = architecture_of(run.replace(model={"vocab_size": _USUAL_VOCAB_SIZE}).model)
    return not split_for_training(architecture, run.parallel.stages)[-1]


def _shrunk(run: RunConfig) -> RunConfig:
    layout = run.parallel
    micro_batches = min(run.micro_batches, 2 * layout.pipeline)
    return run.replace(
        model={
            **run.model.smallest_sizes(layout.stages, layout.tensor * layout.context),
            **run.model.fewest_experts(layout.expert),
            "init_std": 0.1,
            **{f"{site}_dropout": 0.0 for site in ("embedding", "attention", "residual")},
        },
        train={
            "steps": STEPS,
            "micro_batch_size": 2,
            "global_batch_size": 2 * micro_batches * layout.data,
            "lr": 1e-2,
            "min_lr": 0.0,
            "warmup_steps": 0,
            "decay": "constant",
            "cooldown_steps": None,
            "z_loss": 0.1 if run.train.z_loss else 0.0,  # large enough to be missed
            "balance_loss": 1.0 if run.train.balance_loss and run.model.routed_experts else 0.0,
            "weight_decay": 0.1,
            # Large, so that an update follows its gradient's size, and not the sign of its noise.
            "adam_epsilon": 1e-3,
            "clip_grad_norm": 0.25,
            "initial_loss_scale": 256.0,
        },
        inference={"tensor": 1},
    )


def verify_layout(run: RunConfig) -> list[Comparison]:
    """Compare in fp32, and again in the run's precision if that is another."""
    return run_on_ranks(partial(_work, twin_of(run)), run.parallel.ranks, ["snakelm.train.twin"])


def _work(twin: RunConfig) -> list[Comparison]:
    from snakelm.train.twin import compare_on_this_rank

    return [Comparison(*result) for result in compare_on_this_rank(twin)]
