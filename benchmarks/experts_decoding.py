"""Decoding a mixture of experts, beside a dense model of the same active weights and transformers.

python benchmarks/experts_decoding.py [--rounds 3] [--small]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import harness
import numpy as np
from decoding_jobs import measure
from engines import Job, Rows, Snakelm, Transformers
from experts import ACTIVE, EXPERTS
from harness import Contender, Result, Turns, judged
from training import CASES, export_initial_weights, run_of

LAYERS = 12  # so that even the dense model's integers outgrow the processor's cache
BATCH, PROMPT_TOKENS, NEW_TOKENS = 16, 128, 32
LEAST_SECONDS = {"one": 0.6, "batch": 0.2}  # of a job in each turn
OURS, DENSE = "snakelm", "snakelm, dense"
IMPLEMENTATIONS = ("grouped_mm", "eager")  # of transformers' experts
DENSE_GOAL, PEER_GOAL = 0.9, 1.5  # for one sequence


def jobs_of(vocabulary: int, small: bool) -> dict[str, Job]:
    """The timed ones sample. Greedily, a random model repeats a token, and so its experts."""
    length, new = (8, 8) if small else (PROMPT_TOKENS, NEW_TOKENS)
    prompts = np.random.default_rng(0).integers(2, vocabulary, (BATCH, length)).tolist()
    short = [prompt[:4] for prompt in prompts]
    return {
        "check": Job(short[:3], 8),
        "prefill": Job(prompts[:1], 1, greedy=False),
        "one": Job(short[:1], new, greedy=False),
        "batch": Job(short, new // 4, greedy=False),
    }


def turns(engine_of: partial, jobs: dict[str, Job], is_checked: bool) -> Turns:
    engine = engine_of(jobs["one"])
    tokens, *_ = [engine.complete(job, lambda _: None) for job in jobs.values()]
    yield tokens if is_checked else None
    while True:
        figures = {"prefill": measure(engine, jobs["prefill"])}
        for name, seconds in LEAST_SECONDS.items():
            rates, until = [], time.perf_counter() + seconds
            while time.perf_counter() < until:
                rates.append(measure(engine, jobs[name]))
            figures |= {name: median(rates), f"{name} bytes": engine.weight_bytes or 0}
        yield figures


def check(name: str, tokens: Rows, first: Rows) -> str | None:
    return None if tokens == first else "its greedy tokens are not those of transformers"


def row_of(name: str, result: Result) -> list[str]:
    read = [result.median(f"{job} bytes") / 1e6 for job in ("one", "batch")]
    speeds = (result.spread(job) for job in ("one", "batch", "prefill"))
    return [name, *speeds, "{:,.0f}; {:,.0f}".format(*read) if all(read) else ""]


def ratios(own: Result, other: Result, goal: float) -> list[str]:
    return [
        judged(own.median("one") / other.median("one"), goal),
        judged(own.median("batch") / other.median("batch")),
        judged(other.median("prefill") / own.median("prefill")),
    ]


def main() -> None:
    options = harness.common_parser(__doc__).parse_args()
    harness.print_machine(options)
    dense = run_of(CASES["smollm2-fifth"], options.small)
    dense = dense if options.small else dense.replace(model={"layers": LAYERS})
    units = dense.model.ffn_size // ACTIVE
    run = dense.replace(model={"experts": EXPERTS, "experts_per_token": ACTIVE, "ffn_size": units})
    jobs, contenders = jobs_of(run.model.vocab_size, options.small), []
    peers = {f"transformers, `{way}`": way for way in IMPLEMENTATIONS}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, str(n)) for n, name in enumerate((OURS, DENSE))}
        for folder, each in zip(folders.values(), (run, dense), strict=True):
            folder.mkdir()
            export_initial_weights(each, folder)
        for name, way in peers.items():
            engine = partial(Transformers, folders[OURS], None, "fp32", experts_implementation=way)
            own = partial(turns, engine, jobs, True)
            contenders.append(Contender(name, own, harness.OUR_ALLOCATOR))
        for weights in ("fp32", "int8"):
            for name, folder in folders.items():
                engine = partial(Snakelm, folder, None, weights)
                own = partial(turns, engine, jobs, (name, weights) == (OURS, "fp32"))
                contenders.append(Contender(f"{name}, {weights}", own))
        results = harness.race(contenders, options.rounds, check)
    print(
        f"{run.model.layers} layers of `smollm2-fifth` with {EXPERTS} experts of {units} units, "
        f"{ACTIVE} active. The weights are random.\n"
    )
    columns = ["One sequence, tokens/s", f"Batch {BATCH}, tokens/s", "Prefill, ms"]
    rows = (row_of(name, result) for name, result in results.items())
    harness.print_table(["Engine", *columns, "Weights read by a step of each, MB"], rows)
    if len(results) < len(contenders):
        sys.exit(1)
    pairs = [(weights, f"{DENSE}, {weights}", DENSE_GOAL) for weights in ("fp32", "int8")]
    pairs += [("fp32", name, PEER_GOAL) for name in peers]
    harness.print_table(
        ["Our speed, times that of", "One sequence", f"Batch {BATCH}", "Prefill"],
        ([name, *ratios(results[f"{OURS}, {w}"], results[name], goal)] for w, name, goal in pairs),
    )


if __name__ == "__main__":
    main()
