"""The jobs of decoding.py: who does which, and how each is checked and timed."""

import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from engines import CTranslate2, Engine, Job, Rows, Snakelm, Transformers
from harness import Turns
from llama_cpp_engine import LlamaCpp
from quantization import demo_corpus, windows_of

from snakelm.checkpoint.detect import find_model
from snakelm.data.store import DataStore

REFERENCE, BATCH = "transformers", 16
WINDOWS, WINDOWS_AT_4_BITS = 4, 12  # the errors of 4 bits vary far more from token to token
PREFILLS = 2  # in a turn
SPECULATING = ", speculating"


class Entry(NamedTuple):
    engine: type[Engine]
    weights: str
    bits: int
    jobs: tuple[str, ...] = ("prefill",)  # that are timed

    @property
    def title(self) -> str:
        return f"{self.engine.title} {self.weights}"


DECODES = ("prefill", "sampled")
SPECULATES = (*DECODES, "sampled" + SPECULATING, "copied", "copied" + SPECULATING)
ENTRIES = {
    REFERENCE: Entry(Transformers, "fp32", 32),
    "fp32": Entry(Snakelm, "fp32", 32, SPECULATES),
    "fp32-batch": Entry(Snakelm, "fp32", 32, ("batch",)),
    "llama.cpp-f32": Entry(LlamaCpp, "f32", 32),
    "ctranslate2": Entry(CTranslate2, "fp32", 32),
    "fp16": Entry(Snakelm, "fp16", 16),
    "llama.cpp-f16": Entry(LlamaCpp, "f16", 16),
    "int8": Entry(Snakelm, "int8", 8, SPECULATES),
    "llama.cpp-q8_0": Entry(LlamaCpp, "Q8_0", 8, DECODES),
    "ctranslate2-int8": Entry(CTranslate2, "int8", 8),
    "int4": Entry(Snakelm, "int4", 4, DECODES),
    "llama.cpp-q4_0": Entry(LlamaCpp, "Q4_0", 4, DECODES),
    "llama.cpp-q4_k_m": Entry(LlamaCpp, "Q4_K_M", 4, DECODES),
}


@dataclass(frozen=True)
class Task:
    model: Path
    scratch: Path
    jobs: dict[str, Job]
    windows: Rows  # whose perplexity is measured. The first few are spread over the whole corpus


class Answer(NamedTuple):
    completions: dict[str, Rows]  # by job
    losses: list[float]  # of each token of the windows. In fp32 the greedy tokens are the check
    weight_bytes: float | None
    cache_bytes: float


def make_task(name: str, scratch: Path, store: DataStore, new_tokens: int, small: bool) -> Task:
    found, corpus = find_model(name), demo_corpus(store, name)
    length, new_tokens, window = (8, 8, 8) if small else (128, new_tokens, 256)
    prompts, tokenizer = windows_of(corpus, BATCH, length).tolist(), found.load_tokenizer()
    # A model that was never tuned on instructions copies when the text's own form asks for that.
    passage, start = (tokenizer.decode(prompts[BATCH // 2][:n]) for n in (length, length // 8))
    copying = tokenizer.encode(f"Draft:\n{passage}\n\nThe same text, proofread:\n{start}")
    jobs = {
        "greedy": Job(prompts[:1], new_tokens),
        "prefill": Job(prompts[:1], 1, greedy=False),
        "sampled": Job(prompts[:1], new_tokens, greedy=False),
        "copied": Job([copying], new_tokens),
        "batch": Job(prompts, new_tokens // 2),
    }
    jobs |= {key + SPECULATING: job._replace(speculate=True) for key, job in jobs.items()}
    windows, step = windows_of(corpus, WINDOWS_AT_4_BITS, window), WINDOWS_AT_4_BITS // WINDOWS
    spread = [ids for first in range(step) for ids in windows[first::step].tolist()]
    return Task(found.folder, scratch, jobs, spread)


def turns(task: Task, entry: Entry) -> Turns:
    main = "batch" if "batch" in entry.jobs else "sampled"
    engine = entry.engine(task.model, task.scratch, entry.weights, task.jobs[main])
    yield answer_of(engine, task, entry, main)
    names = list(entry.jobs)
    while True:
        yield {name: measure(engine, task.jobs[name]) for name in names}
        names.reverse()


def answer_of(engine: Engine, task: Task, entry: Entry, main: str) -> Answer:
    """It also warms up each job that will be timed."""
    names, windows = list(entry.jobs), []
    if entry.bits == 32 and main != "batch":
        names += ["greedy", "greedy" + SPECULATING] if "copied" in names else ["greedy"]
    if entry.bits < 32 or entry.engine is Transformers:
        windows = task.windows if entry.bits == 4 else task.windows[:WINDOWS]
    jobs = {name: task.jobs[name] for name in names}
    if entry.engine is Transformers:  # it is slow, so of the batch it gives only the start
        batch = task.jobs["batch"]
        jobs["batch"] = batch._replace(new_tokens=max(2, batch.new_tokens // 4))
    completions, sizes = {}, (engine.weight_bytes, engine.cache_bytes)
    for name, job in jobs.items():
        completions[name] = engine.complete(job, lambda _: None)
        if name == main:
            sizes = engine.weight_bytes, engine.cache_bytes
    return Answer(completions, [loss for ids in windows for loss in engine.losses(ids)], *sizes)


def check_tokens(task: Task, name: str, answer: Answer, reference: Answer) -> str | None:
    """Fewer bits may change the tokens. Their perplexity is judged beside their speed."""
    for key, rows in answer.completions.items() if name != REFERENCE else ():
        job, plain = task.jobs[key], key.removesuffix(SPECULATING)
        if [*map(len, rows)] != [job.new_tokens] * len(job.prompts):
            return f"its {key} text does not have {job.new_tokens} tokens"
        if not job.greedy:
            continue
        if rows != answer.completions[plain]:
            return f"speculation changes its {plain} text"
        pairs = zip(rows, reference.completions.get(key, rows), strict=True)
        if other := sum(own[: len(wanted)] != wanted for own, wanted in pairs):
            return f"{other} of its {len(rows)} {key} texts differ from those of {REFERENCE}"
    return None


def measure(engine: Engine, job: Job) -> float:
    """Of a prefill, the milliseconds. Of any other job, the tokens a second after that."""
    if job.new_tokens == 1:
        return 1000 * fmean(_timed(engine, job)[0] for _ in range(PREFILLS))
    return _timed(engine, job)[1]


def _timed(engine: Engine, job: Job) -> tuple[float, float]:
    marks, started = [], time.perf_counter()
    rows = engine.complete(job, lambda count: marks.append((time.perf_counter(), count)))
    (first, count), ended = marks[0], time.perf_counter()
    return first - started, (sum(map(len, rows)) - count) / (ended - first)
