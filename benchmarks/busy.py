"""Training and decoding beside one busy process, against their speed alone.

python benchmarks/busy.py [CASE ...] [--rounds 3] [--small]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import harness
import training
from decoding import CASES
from engines import Job, Snakelm
from harness import Contender, Turns, judged

from snakelm.checkpoint.detect import find_model
from snakelm.hardware.device import seconds_per_call

GOAL = 0.45
PROMPT = "The Congress shall have power to"
TRAINED_TOKENS, NEW_TOKENS = 512, 64  # in a step; in a completion
WINDOW_SECONDS = 2.0  # Linux moves threads between cores a few times a second


@contextmanager
def busy_process() -> Iterator[None]:
    # It ends with its parent, however that ends.
    code = (
        "import os\nparent = os.getppid()\nprint()\nwhile os.getppid() == parent: sum(range(9999))"
    )
    with subprocess.Popen([sys.executable, "-Iuc", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def alone_and_beside(work: Callable[[], object], tokens: int, window: float) -> Turns:
    """The time alone is taken before and after, since the machine's speed drifts."""
    seconds = partial(seconds_per_call, work, harness.CPU)
    while True:
        before = seconds(window / 4)
        with busy_process():
            beside = seconds(window)
        time.sleep(harness.SETTLING_SECONDS)
        alone = (before + seconds(window / 4)) / 2
        yield {"alone": tokens / alone, "beside": tokens / beside}


def training_turns(case: str, small: bool, window: float) -> Turns:
    run = training.run_of(replace(training.CASES[case], batch=1), small)
    run = run if small else run.replace(model={"seq_length": TRAINED_TOKENS})
    with training.opened_trainer(run) as (trainer, read):
        batches = trainer.batches(read, 0)
        alone, _ = trainer.evaluate(read, 0)
        with busy_process():
            beside, _ = trainer.evaluate(read, 0)
        trainer.step(batches)
        yield alone, beside
        yield from alone_and_beside(partial(trainer.step, batches), run.model.seq_length, window)


def decoding_turns(case: str, small: bool, window: float) -> Turns:
    found = find_model(CASES[case])
    job = Job([found.load_tokenizer().encode(PROMPT)], 8 if small else NEW_TOKENS, greedy=False)
    with tempfile.TemporaryDirectory() as scratch:
        engine = Snakelm(found.folder, Path(scratch), "int8", job)
        greedy = partial(engine.complete, job._replace(greedy=True), lambda _: None)
        sample, alone = partial(engine.complete, job, lambda _: None), greedy()
        with busy_process():
            beside = greedy()
        sample()
        yield alone, beside
        yield from alone_and_beside(sample, job.new_tokens, window)


WORKS = {"Training in fp32": training_turns, "Sampling at int8": decoding_turns}


def check_same(name: str, answers: tuple[object, object], first: object) -> str | None:
    return None if answers[0] == answers[1] else "the busy process changes its result"


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    harness.print_machine(options)
    window = WINDOW_SECONDS / (10 if options.small else 1)
    contenders = [
        Contender(f"{work}, `{case}`", partial(turns, case, options.small, window))
        for case in options.cases or CASES
        for work, turns in WORKS.items()
    ]
    results, rows = harness.race(contenders, options.rounds, check_same), []
    for name, result in results.items():
        kept = judged(
            median(turn["beside"] / turn["alone"] for turn in result.rounds), GOAL, form=".0%"
        )
        rows.append([name, result.spread("alone"), result.spread("beside"), kept])
    harness.print_table(["Work", "Tokens/s alone", "Beside a busy process", "Kept"], rows)
    sys.exit(len(results) < len(contenders))


if __name__ == "__main__":
    main()
