"""Training a mixture of experts, beside a dense model of the same active FLOPs and transformers.

python benchmarks/experts.py [--peers [grouped_mm] [eager]] [--rounds 3] [--small]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import Contender, Turns, judged
from training import CASES, OURS, check_step, export_initial_weights, our_turns, peer_turns, run_of

from snakelm.config import RunConfig
from snakelm.models import architecture_of

EXPERTS, ACTIVE = 8, 2
DENSE = "snakelm, dense"
DENSE_GOAL, PEER_GOAL = 0.75, 1.5
IMPLEMENTATIONS = ["grouped_mm", "eager"]  # of transformers' experts. The first is its default


def dense_turns(run: RunConfig) -> Turns:
    """It is another model, so its answer is not the others'."""
    turns = our_turns(run)
    next(turns)
    yield None
    yield from turns


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    options = parser.parse_args()
    harness.print_machine(options)
    dense = run_of(CASES["smollm2-fifth"], options.small)
    units, samples = dense.model.ffn_size // ACTIVE, dense.train.global_batch_size
    run = dense.replace(model={"experts": EXPERTS, "experts_per_token": ACTIVE, "ffn_size": units})
    contenders = [
        Contender(OURS, partial(our_turns, run)),
        Contender(DENSE, partial(dense_turns, dense)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        if options.peers:
            export_initial_weights(run, Path(folder))
        for name in options.peers:
            turns = partial(peer_turns, run, Path(folder), False, experts_implementation=name)
            contenders.append(Contender(f"transformers, `{name}`", turns, harness.OUR_ALLOCATOR))
        results, rows = harness.race(contenders, options.rounds, check_step), []
    for name, result in results.items():
        seconds = result.median("seconds")
        goal = DENSE_GOAL if name == DENSE else PEER_GOAL
        rows.append(
            [
                name,
                result.spread("seconds", ".2f"),
                f"{samples * run.model.seq_length / seconds:,.0f}",
                f"{result.peak_gb:.1f}",
                judged(seconds / results[OURS].median("seconds"), goal) if name != OURS else "",
            ]
        )
    ours, theirs = (architecture_of(each.model).flops_per_sample for each in (run, dense))
    print(
        f"`smollm2-fifth` with {EXPERTS} experts of {units} units, {ACTIVE} active, on {samples} "
        f"x {run.model.seq_length} tokens. It has {ours / theirs:.3f} of the dense FLOPs.\n"
    )
    harness.print_table(["Trainer", "Step, s", "Tokens/s", "Peak, GB", "Our speed / its"], rows)
    sys.exit(len(results) < len(contenders))


if __name__ == "__main__":
    main()
