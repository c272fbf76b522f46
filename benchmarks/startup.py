"""How long `snakelm --help` takes, a 1-step run through the whole workflow, and one with no work.

    python benchmarks/startup.py [--rounds 3] [--data-dir data] [--small]

Each run has a new working folder, with a small compressed corpus and a copy of GPT-2's vocabulary
files. Nothing else is there: no tokens, no ceilings and no MLflow store.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import harness
from harness import judged

from snakelm.config import RunFolder, dump_run, load_run
from snakelm.config.paths import STEPS, shipped_project
from snakelm.core.events import read_events
from snakelm.data.store import DataStore
from snakelm.data.vocabulary import gpt2_files
from snakelm.kernels.native import library

RUN = RunFolder(Path("results/brief"))
HELP, WORKFLOW = "snakelm --help", f"snakemake {RUN.metrics}"
# Each case's command, what it must print, and its goal in seconds.
CASES = {
    f"`{HELP}`": (HELP, "Usage", 0.5),
    "a 1-step run through all nine steps": (WORKFLOW, "Trained 1 step", 25.0),
    "that workflow again, with nothing to do": (WORKFLOW, "Nothing to be done", 3.0),
}


def output_of(command: str, folder: Path) -> str:
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": programs}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the source
    done = subprocess.run(
        command.split(), cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"`{command}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def set_up(folder: Path, data_dir: Path) -> None:
    """The demo, with a model so small that only what lies around it counts."""
    output_of("snakelm init .", folder)
    store = DataStore(data_dir)
    for path in gpt2_files(store):
        (copy := folder / "data" / path.relative_to(store.root)).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, copy)
    pages = sorted((shipped_project() / "docs").rglob("*.md"))
    with gzip.open(folder / "manual.jsonl.gz", "wt") as corpus:
        corpus.writelines(json.dumps({"text": page.read_text("utf-8")}) + "\n" for page in pages)
    brief = load_run(folder / "config/runs/demo.yaml", ["data.source=manual.jsonl.gz"]).replace(
        model={"hidden_size": 16, "ffn_size": 32, "seq_length": 64},
        train={"steps": 1, "warmup_steps": 0, "global_batch_size": 2, "eval_batches": 1},
        inference={"tensor": 1, "max_new_tokens": 4},
        evaluate={"test_tokens": 256},
    )
    (folder / "config/runs/brief.yaml").write_text(dump_run(brief), encoding="utf-8")


def seconds_of(command: str, wanted: str, folder: Path) -> float:
    started = time.perf_counter()
    if wanted not in (output := output_of(command, folder)):
        sys.exit(f"`{command}` does not say `{wanted}`:\n{output}")
    return time.perf_counter() - started


def check_steps(folder: RunFolder) -> None:
    for step in (*STEPS, "evaluate"):
        events = read_events(folder.events(step))
        if not events or events[-1].get("status") != "finished":
            sys.exit(f"the step {step} has not run to its end")


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    harness.print_machine(options)
    output_of(HELP, Path())  # compiling is done once on a machine, for Python and for the kernels
    if not options.small:
        library.why_unavailable()
    times = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if not options.small:
                set_up(folder, options.data_dir)
            for name, (command, wanted, _) in list(CASES.items())[: 1 if options.small else None]:
                times[name].append(seconds_of(command, wanted, folder))
            if not options.small:
                check_steps(RunFolder(folder / RUN.root))
    rows = [
        (name, f"{min(each):.2f}-{max(each):.2f}", judged(median(each), most=CASES[name][2]))
        for name, each in times.items()
    ]
    harness.print_table(["Case", "Seconds", "Against the goal"], rows)


if __name__ == "__main__":
    main()
