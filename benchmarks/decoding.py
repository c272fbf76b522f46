"""Decoding and prefill of released models, beside llama.cpp, CTranslate2 and transformers.

python benchmarks/decoding.py [CASE ...] [--only NAME ...] [--all] [--rounds 3] [--small]
"""

import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

import harness
from decoding_jobs import (
    BATCH,
    DECODES,
    ENTRIES,
    REFERENCE,
    SPECULATING,
    Entry,
    Task,
    check_tokens,
    make_task,
    turns,
)
from engines import SAMPLING, Snakelm
from harness import Contender, Result, Turns, judged
from quantization import GPT2

from snakelm.checkpoint.detect import find_model
from snakelm.data.store import DataStore
from snakelm.infer.gemm.ceilings import measure_bandwidth, measure_gemm_ceiling
from snakelm.models import architecture_of

CASES = {"gpt2": GPT2, "smollm2": "HuggingFaceTB/SmolLM2-135M"}
MOST_PERPLEXITY = 0.01  # above the reference's, for 8 bits or more to be right
COPIED_RUN = 4  # so many tokens in a row that are also in the prompt count as copied

Results = Mapping[str, Result]
Goals = Iterator[tuple[str, str, str]]  # the work, what it is held against, and the figure


def differences(own: Result, other: Result) -> list[float]:
    """Of the losses of the tokens that both have scored."""
    return [a - b for a, b in zip(own.answer.losses, other.answer.losses, strict=False)]


def perplexity_change(own: Result, other: Result) -> float:
    return math.expm1(fmean(differences(own, other)))


def perplexity_goal(own: Result, other: Result, most: float) -> str:
    each = differences(own, other)
    change, error = judged(math.expm1(fmean(each)), most=most, form="+.2%"), stdev(each)
    return f"{change}, standard error {error / math.sqrt(len(each)):.2%} on {len(each):,} tokens"


def is_right(name: str, results: Results) -> bool:
    """No engine is within the limit at 4 bits, where perplexity has a goal of its own."""
    if ENTRIES[name].bits == 32:  # it has given the reference's tokens
        return True
    change = perplexity_change(results[name], results[REFERENCE])
    return change <= MOST_PERPLEXITY or (ENTRIES[name].bits == 4 and math.isfinite(change))


def peers_in(results: Results, bits: int) -> list[str]:
    entries = ENTRIES.items()
    return [n for n, e in entries if n in results and e.engine is not Snakelm and e.bits == bits]


def quantized_goals(results: Results) -> Goals:
    if (own := results.get("int8")) and (peer := results.get("llama.cpp-q8_0")):
        speed = own.median("sampled") / peer.median("sampled")
        yield "Sampling, 8 bits: speed", ENTRIES["llama.cpp-q8_0"].title, judged(speed, 1.2)
        yield (
            "Sampling, 8 bits: perplexity",
            "fp32",
            perplexity_goal(own, results[REFERENCE], 0.005),
        )
    if (own := results.get("int4")) and (peers := peers_in(results, 4)):
        size = own.answer.weight_bytes
        name = min(peers, key=lambda name: abs(results[name].answer.weight_bytes - size))
        peer = results[name]
        sizes = f"{peer.answer.weight_bytes / 1e6:.0f} MB to our {size / 1e6:.0f}"
        against = f"{ENTRIES[name].title}, {sizes}"
        speed = own.median("sampled") / peer.median("sampled")
        yield "Sampling, 4 bits: speed", against, judged(speed, 1)
        yield "Sampling, 4 bits: perplexity", against, perplexity_goal(own, peer, 0)


def prefill_goals(results: Results) -> Goals:
    """Where no peer of that precision is right, a user would take one with more bits."""
    for name in ("fp32", "fp16", "int8", "int4"):
        if name not in results:
            continue
        widths = (bits for bits in (4, 8, 16, 32) if bits >= ENTRIES[name].bits)
        right = ([n for n in peers_in(results, bits) if is_right(n, results)] for bits in widths)
        peer = min(next(filter(None, right)), key=lambda n: results[n].median("prefill"))
        speed = judged(results[peer].median("prefill") / results[name].median("prefill"), 1)
        figure = speed if is_right(name, results) else "void, by its perplexity"
        yield f"Prefill, {name}: speed", ENTRIES[peer].title, figure


def batch_goal(task: Task, results: Results) -> Goals:
    if not (own := results.get("fp32-batch")):
        return
    architecture, job = architecture_of(find_model(task.model).read_config()), task.jobs["batch"]
    config, weights = architecture.config, architecture.weights.values()
    multiplied = sum(math.prod(weight.shape) for weight in weights if weight.quantizable)
    multiplied += architecture.vocab_size * config.hidden_size
    keys = len(job.prompts[0]) + job.new_tokens / 2
    flops = 2 * multiplied + 4 * keys * config.layers * config.heads * config.head_size
    step_bytes, ceilings = own.answer.weight_bytes + own.answer.cache_bytes, results["ceilings"]
    most = BATCH * ceilings.median("bandwidth") / step_bytes, ceilings.median("flops") / flops
    against = "the lower ceiling: {:,.0f} tokens/s by bandwidth, {:,.0f} by GEMM".format(*most)
    share = judged(own.median("batch") / min(most), 0.7, form=".0%")
    yield f"Batch {BATCH}, fp32: {own.spread('batch')} tokens/s", against, share


def speculation_goals(task: Task, results: Results) -> Goals:
    """Each turn times both, one after the other, so the ratio is of a turn."""
    for name, result in results.items():
        for job, least in (("copied", 1.8), ("sampled", 0.97)):
            if job + SPECULATING not in result.rounds[0]:
                continue
            gain = median(turn[job + SPECULATING] / turn[job] for turn in result.rounds)
            (prompt,), (text,) = task.jobs[job].prompts, result.answer.completions[job]
            given = set(runs_of(prompt))
            copied = fmean(run in given for run in runs_of(text))
            against = f"none, on a text whose {COPIED_RUN}-grams are {copied:.0%} the prompt's"
            yield f"Speculation, {name}: {job} text", against, judged(gain, least)


def runs_of(ids: list[int]) -> list[tuple[int, ...]]:
    return list(zip(*(ids[start:] for start in range(COPIED_RUN)), strict=False))


def row_of(name: str, results: Results) -> list[str]:
    result, reference = results[name], results[REFERENCE]
    answer, rate, share, perplexity = result.answer, "", "", "the same tokens"
    if "sampled" in result.rounds[0]:
        rate = result.spread("sampled", ",.1f")
        if answer.cache_bytes:
            most = results["ceilings"].median("bandwidth") / (
                answer.weight_bytes + answer.cache_bytes
            )
            share = f"{result.median('sampled') / most:.0%}"
    if losses := answer.losses[: len(reference.answer.losses)]:
        change = f"{perplexity_change(result, reference):+.2%}"
        verdict = change if is_right(name, results) else f"{change}, not right"
        perplexity = f"{math.exp(fmean(losses)):.2f} ({verdict})"
    return [
        ENTRIES[name].title,
        f"{answer.weight_bytes / 1e6:,.0f}" if answer.weight_bytes else "",
        rate,
        share,
        result.spread("prefill"),
        perplexity,
    ]


def print_results(case: str, task: Task, results: Results) -> None:
    job, ceilings = task.jobs["sampled"], results["ceilings"]
    sampling = ", ".join(f"{key} {value}" for key, value in SAMPLING.items())
    print(
        f"`{case}`, {len(job.prompts[0])} + {job.new_tokens} tokens with {sampling}. Copying is "
        f"greedy, as is the batch, which adds {task.jobs['batch'].new_tokens}. The ceilings are "
        f"{ceilings.median('bandwidth') / 1e9:.1f} GB/s and {ceilings.median('flops') / 1e9:.0f} "
        f"GFLOP/s. Weights are those that a step of ours reads, or all of llama.cpp's. Perplexity "
        f"is of {len(results[REFERENCE].answer.losses):,} tokens.\n"
    )
    harness.print_table(
        ["Engine", "Weights, MB", "Tokens/s", "Of bandwidth", "Prefill, ms", "Perplexity"],
        (row_of(name, results) for name, each in results.items() if "prefill" in each.rounds[0]),
    )
    goals = [*quantized_goals(results), *prefill_goals(results), *batch_goal(task, results)]
    harness.print_table(["Work", "Against", "Figure"], [*goals, *speculation_goals(task, results)])


def ceiling_turns() -> Turns:
    yield None
    while True:
        flops = measure_gemm_ceiling(harness.CPU, "fp32")
        yield {"bandwidth": measure_bandwidth(harness.CPU), "flops": flops}


def compare(case: str, task: Task, entries: Mapping[str, Entry], rounds: int) -> bool:
    """Returns whether all gave the right tokens, and ours the right perplexity."""
    contenders = [
        Contender(
            name, partial(turns, task, e), {} if e.engine is Snakelm else harness.OUR_ALLOCATOR
        )
        for name, e in entries.items()
    ]
    contenders.append(Contender("ceilings", ceiling_turns))
    results = harness.race(contenders, rounds, partial(check_tokens, task))
    print_results(case, task, results)
    ours = (name for name, entry in entries.items() if entry.engine is Snakelm)
    return len(results) == len(contenders) and all(is_right(name, results) for name in ours)


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--only", nargs="+", choices=ENTRIES, help=f"beside {REFERENCE}")
    parser.add_argument("--all", action="store_true", help="also decode where no goal needs that")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    harness.print_machine(options)
    entries = {
        name: entry._replace(jobs=DECODES) if options.all and entry.jobs == ("prefill",) else entry
        for name, entry in ENTRIES.items()
        if name in (REFERENCE, *(options.only or ENTRIES))
    }
    all_right, store = True, DataStore(options.data_dir)
    for case in map(CASES.get, options.cases or CASES):
        with tempfile.TemporaryDirectory() as scratch:
            task = make_task(case, Path(scratch), store, options.new_tokens, options.small)
            all_right &= compare(case, task, entries, options.rounds)
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
