"""Two context-parallel ranks of one thread against one such rank, in speed and activation memory.

python benchmarks/long_context.py [--length 4096] [--rounds 3] [--small]
"""

import sys
from collections.abc import Sequence
from functools import partial

import harness
import torch
from harness import Contender, Turns, judged
from training import CASES, check_step, opened_trainer, run_of

from snakelm.config import RunConfig
from snakelm.parallel.runners import MicroBatch
from snakelm.train.trainer import Trainer

ALONE, DIVIDED = "one rank", "CP 2"
SPEED_GOAL, MEMORY_GOAL = 0.75, 0.6
EVEN_HEADS = {"layers": 4, "hidden_size": 512, "heads": 8, "kv_heads": 2, "ffn_size": 1376}


def activation_bytes(trainer: Trainer, batches: Sequence[MicroBatch]) -> int:
    """Of all that a step's forward pass keeps for its backward pass, but for weights."""
    sizes: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.step(batches)
    return sum(sizes.values())


def turns(run: RunConfig) -> Turns:
    with opened_trainer(run) as (trainer, read):
        batches = trainer.batches(read, 0)
        result = trainer.step(batches)
        yield {"loss": result.loss, "gradient norm": result.grad_norm}
        kept = max(trainer.mesh.gather(activation_bytes(trainer, batches)))
        for figures in harness.timed(lambda: (trainer.step(batches), trainer.mesh.barrier())):
            yield figures | {"activation_bytes": kept}


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    harness.print_machine(options)
    alone = run_of(CASES["smollm2-fifth"], options.small).replace(
        model={} if options.small else EVEN_HEADS | {"seq_length": options.length},
        train={"global_batch_size": 1, "micro_batch_size": 1},
    )
    runs = {ALONE: alone, DIVIDED: alone.replace(parallel={"context": 2})}
    contenders = [
        Contender(name, partial(turns, run), {"OMP_NUM_THREADS": "1"}, run.parallel.ranks)
        for name, run in runs.items()
    ]
    results, rows = harness.race(contenders, options.rounds, check_step), []
    for name, result in results.items():
        seconds, kept = result.median("seconds"), result.median("activation_bytes")
        speed = judged(results[ALONE].median("seconds") / seconds / 2, SPEED_GOAL, form=".0%")
        memory = judged(kept / results[ALONE].median("activation_bytes"), most=MEMORY_GOAL)
        ratios = [speed, memory] if name == DIVIDED else ["", ""]
        rows.append([name, result.spread("seconds", ".2f"), f"{kept / 2**20:,.0f}", *ratios])
    print(
        f"A Llama of {alone.model.layers} layers, on a sample of {alone.model.seq_length} tokens.\n"
    )
    figures = ["Step, s", "Activations, MiB", "Of twice one rank's speed", "Of its activations"]
    harness.print_table(["Layout", *figures], rows)
    sys.exit(len(results) < len(contenders))


if __name__ == "__main__":
    main()
