"""How long `snakelm --help` takes, and a workflow that has nothing to do.

python benchmarks/startup.py [--folder DIR] [--rounds 3] [--small]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import Contender, Turns, judged

from snakelm.config import dump_run, load_run

TARGET = "results/brief/metrics.json"
# Each command, what it must print, and its goal in seconds.
COMMANDS = {
    "snakelm --help": ("Usage", 0.5),
    f"snakemake {TARGET}": ("Nothing to be done", 3.0),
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


def finish_a_run(folder: Path) -> None:
    """The demo's whole chain, with next to no training."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "Snakefile").exists():
        output_of("snakelm init .", folder)
    brief = load_run(folder / "config/runs/demo.yaml").replace(
        model={"hidden_size": 16, "ffn_size": 32, "seq_length": 64},
        train={"steps": 4, "warmup_steps": 1, "global_batch_size": 2, "eval_batches": 1},
        inference={"tensor": 1, "max_new_tokens": 4},
    )
    if not (file := folder / "config/runs/brief.yaml").exists():
        file.write_text(dump_run(brief), encoding="utf-8")
    output_of(f"snakemake {TARGET}", folder)


def command_turns(command: str, folder: Path) -> Turns:
    yield output_of(command, folder)
    yield from harness.timed(partial(output_of, command, folder))


def check_output(command: str, output: str, _: str) -> str | None:
    wanted = COMMANDS[command][0]
    return None if wanted in output else f"it does not say `{wanted}`"


def main() -> None:
    parser = harness.common_parser(__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the finished run, to reuse it")
    options = parser.parse_args()
    harness.print_machine(options)
    commands = list(COMMANDS)[: 1 if options.small else None]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if options.small else options.folder or Path(scratch)
        if not options.small:
            finish_a_run(folder)
        contenders = [Contender(each, partial(command_turns, each, folder)) for each in commands]
        results = harness.race(contenders, options.rounds, check_output)
    rows = [
        (
            f"`{command}`",
            result.spread("seconds", ".2f"),
            judged(result.median("seconds"), most=COMMANDS[command][1]),
        )
        for command, result in results.items()
    ]
    harness.print_table(["Command", "Seconds", "Against the goal"], rows)
    sys.exit(len(results) < len(contenders))


if __name__ == "__main__":
    main()
