import functools
import os
import shlex
import sys
from pathlib import Path

from snakelm.config.project import ProjectConfig
from snakelm.config.section import validate
from snakelm.console import TERMINAL_VARIABLE
from snakelm.data.store import DataStore
from snakelm.errors import UserError
from snakelm.report.summary import summarise
from snakelm.tracking.forward import Forwarder
from snakelm.workflow.runs import RESULTS, RUN_NAME, Runs, run_file, run_folder


def checked(function):
    """Let a user's mistake end Snakemake with our message. It would wrap even SystemExit."""

    @functools.wraps(function)
    def call(*arguments):
        try:
            return function(*arguments)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            os._exit(1)

    return call


DATA = Path(os.environ.get("SNAKELM_DATA_DIR", "data"))
RUN = RESULTS / "{run}"
ENVIRONMENT = "../../envs/worker.yaml"

project = checked(validate)(ProjectConfig, config, "config/config.yaml or --config")
store = DataStore(DATA)
runs = Runs(store)

shell.prefix(
    f'set -euo pipefail; snakelm() {{{{ {shlex.quote(sys.executable)} -m snakelm "$@"; }}}}; '
)
if sys.stderr.isatty():
    os.environ[TERMINAL_VARIABLE] = os.ttyname(sys.stderr.fileno())


wildcard_constraints:
    run=RUN_NAME,
    key="[^/]+",


@checked
def listed_runs(wildcards):
    for name in project.runs:
        runs[name]
    return [run_folder(name).metrics for name in project.runs]


@checked
def training_data(wildcards):
    return [*runs.token_files(wildcards.run), runs.tokenizer_file(wildcards.run)]


def settings_of(step):
    return checked(lambda wildcards: runs.settings(wildcards.run, step))


def sharing_run(wildcards):
    return runs[runs.sharing(wildcards.key)]


def sharing_run_file(wildcards):
    return str(run_file(runs.sharing(wildcards.key)))


@functools.cache
def forwarder():
    shared_events = {run_folder(name): store.events(run) for name, run in runs.asked_for.items()}
    return Forwarder(shared_events, project.tracking.experiment, project.tracking.uri)


onstart:
    for name in {job.wildcards.get("run") for job in workflow.dag.needrun_jobs()} - {None}:
        runs.write_config(name)
    forwarder().start()


onsuccess:
    forwarder().stop()
    for folder in map(run_folder, runs.asked_for):
        if folder.metrics.exists():
            print(f"\n{summarise(folder)}\n", flush=True)


onerror:
    forwarder().stop()
