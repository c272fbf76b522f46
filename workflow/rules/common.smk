import os
import shlex
import sys
from pathlib import Path

from snakelm.config import dump_run
from snakelm.config.project import ProjectConfig
from snakelm.config.section import validate
from snakelm.console import TERMINAL_VARIABLE
from snakelm.data.store import DataStore
from snakelm.errors import UserError
from snakelm.workflow.runs import RUN_NAME, Runs, wanted_runs

RESULTS = Path("results")
DATA = Path(os.environ.get("SNAKELM_DATA_DIR", "data"))
RUN = RESULTS / "{run}"
ENVIRONMENT = "../../envs/worker.yaml"
STEP = shlex.join([sys.executable, "-m", "snakelm", "step", "--data-dir", str(DATA)])

store = DataStore(DATA)
try:
    project = validate(ProjectConfig, config, "config/config.yaml or --config")
    targets = workflow.dag_settings.targets if workflow.dag_settings else []
    runs = Runs(wanted_runs(targets, RESULTS, project.runs), RESULTS, store)
except UserError as error:
    sys.exit(f"error: {error}")

if sys.stderr.isatty():
    os.environ[TERMINAL_VARIABLE] = os.ttyname(sys.stderr.fileno())


wildcard_constraints:
    run=RUN_NAME,
    key="[^/]+",


def settings_of(step):
    return lambda wildcards: runs.settings(wildcards.run, step)


def sharing_run(wildcards):
    return runs[runs.sharing(wildcards.key)]


def sharing_run_file(wildcards):
    """A resource and not a parameter: that another run asks for the files is no reason to redo them."""
    return str(runs.file(runs.sharing(wildcards.key)))
