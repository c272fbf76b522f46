"""Two ranks of one thread against one such rank, under each kind of parallelism.

python benchmarks/scaling.py [--length 1024] [--batch 16] [--micro-batch 1] [--rounds 3] [--small]
"""

import os
import sys
from functools import partial
from unittest.mock import patch

import harness
from harness import Contender, Turns, judged
from training import CASES, check_step, our_turns, run_of

from snakelm.config import RunConfig

ALONE, APART = "one rank", "two that exchange nothing"
LAYOUTS = {ALONE: {}, "DP 2": {"data": 2}, "TP 2": {"tensor": 2}, "PP 2": {"pipeline": 2}}
GOALS = {"DP 2": 0.85, "TP 2": 0.7, "PP 2": 0.7}


def turns_apart(run: RunConfig) -> Turns:
    """What the machine gives two busy cores: each is a job of its own, on half the batch."""
    with patch.dict(os.environ):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            os.environ.pop(name, None)
        turns = our_turns(run)
        next(turns)
        yield None
        yield from turns


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, default=1)
    options = parser.parse_args()
    harness.print_machine(options)
    length = 8 if options.small else options.length
    alone = run_of(CASES["gpt2"], options.small).replace(
        model={"seq_length": length},
        train={"global_batch_size": options.batch, "micro_batch_size": options.micro_batch},
    )
    runs = {name: alone.replace(parallel=layout) for name, layout in LAYOUTS.items()}
    contenders = [
        Contender(name, partial(our_turns, run), {"OMP_NUM_THREADS": "1"}, run.parallel.ranks)
        for name, run in runs.items()
    ]
    half = alone.replace(train={"global_batch_size": options.batch // 2})
    contenders.append(Contender(APART, partial(turns_apart, half), {"OMP_NUM_THREADS": "1"}, 2))
    results, rows = harness.race(contenders, options.rounds, check_step), []
    for name, result in results.items():
        seconds = result.median("seconds")
        share = results[ALONE].median("seconds") / seconds / 2
        rows.append(
            [
                name,
                result.spread("seconds", ".2f"),
                f"{options.batch * length / seconds:,.0f}",
                judged(share, GOALS.get(name), form=".0%") if name != ALONE else "",
            ]
        )
    print(
        f"`gpt2` without dropout, {options.batch} samples of {length} tokens in micro-batches of "
        f"{options.micro_batch}. Each rank has one thread.\n"
    )
    harness.print_table(["Layout", "Step, s", "Tokens/s", "Of twice one rank"], rows)
    sys.exit(len(results) < len(contenders))


if __name__ == "__main__":
    main()
