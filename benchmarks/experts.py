"""Training a mixture of experts, beside a dense model of the same active FLOPs and transformers.

python benchmarks/experts.py [CASE ...] [--peers PEER ...] [--rounds 3] [--small]
"""

import sys
import tempfile
from collections.abc import Sequence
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
PEERS = {  # a title, the implementation of its experts, and its environment
    "stock": ("transformers", "grouped_mm", {}),  # its default
    "allocator": ("transformers, our allocator settings", "grouped_mm", harness.OUR_ALLOCATOR),
    "eager": ("transformers, its loop, our allocator settings", "eager", harness.OUR_ALLOCATOR),
}
DEMO_SIZED = {"layers": 4, "hidden_size": 256, "heads": 8, "kv_heads": 2, "head_dim": 32}
# The dense models, as changes to `smollm2-fifth`. Two experts are as wide as their MLP.
MODELS = {
    "smollm2-fifth": {},
    "small": DEMO_SIZED | {"ffn_size": 1376, "seq_length": 512, "vocab_size": 50257},
}


def dense_turns(run: RunConfig) -> Turns:
    """It is another model, so its answer is not the others'."""
    turns = our_turns(run)
    next(turns)
    yield None
    yield from turns


def compare(case: str, dense: RunConfig, peers: Sequence[str], rounds: int) -> bool:
    """Returns whether all were right."""
    units, samples = dense.model.ffn_size // ACTIVE, dense.train.global_batch_size
    run = dense.replace(model={"experts": EXPERTS, "experts_per_token": ACTIVE, "ffn_size": units})
    contenders = [
        Contender(OURS, partial(our_turns, run)),
        Contender(DENSE, partial(dense_turns, dense)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        export_initial_weights(run, Path(folder))
        for title, kind, environment in (PEERS[name] for name in peers):
            turns = partial(peer_turns, run, Path(folder), False, experts_implementation=kind)
            contenders.append(Contender(title, turns, environment))
        results, rows = harness.race(contenders, rounds, check_step), []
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
        f"`{case}` with {EXPERTS} experts of {units} units, {ACTIVE} active, on {samples} "
        f"x {run.model.seq_length} tokens. It has {ours / theirs:.3f} of the dense FLOPs.\n"
    )
    harness.print_table(["Trainer", "Step, s", "Tokens/s", "Peak, GB", "Our speed / its"], rows)
    return len(results) == len(contenders)


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["stock", "allocator"])
    options = parser.parse_args()
    if unknown := set(options.cases) - set(MODELS):
        parser.error(f"there is no case {unknown.pop()}")
    harness.print_machine(options)
    all_right, base = True, run_of(CASES["smollm2-fifth"], options.small)
    for case in options.cases or MODELS:
        dense = base if options.small else base.replace(model=MODELS[case])
        all_right &= compare(case, dense, options.peers, options.rounds)
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
