"""Two ranks of one thread against one such rank, under each kind of parallelism.

python benchmarks/scaling.py [--length 256] [--batch 16] [--micro-batch 2] [--rounds 3] [--small]
"""

import sys
from functools import partial

import harness
from harness import Contender, judged
from training import CASES, check_step, our_turns, run_of

ALONE = "one rank"
LAYOUTS = {ALONE: {}, "DP 2": {"data": 2}, "TP 2": {"tensor": 2}, "PP 2": {"pipeline": 2}}
GOALS = {"DP 2": 0.85, "TP 2": 0.7, "PP 2": 0.7}


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, default=2)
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
    results, rows = harness.race(contenders, options.rounds, check_step), []
    for name, result in results.items():
        seconds = result.median("seconds")
        share = results[ALONE].median("seconds") / seconds / 2
        rows.append(
            [
                name,
                result.spread("seconds", ".2f"),
                f"{options.batch * length / seconds:,.0f}",
                judged(share, GOALS[name], form=".0%") if name in GOALS else "",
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
