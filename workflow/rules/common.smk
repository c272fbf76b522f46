import atexit
import gc
import os

from snakemake.settings.types import DeploymentMethod

# Snakemake's modules stay to the end. Collecting among them takes a sixth of a call that does nothing.
gc.freeze()
atexit.register(gc.freeze)

from snakelm.config.paths import RESULTS, RUN_NAME, TWIN, own_or_shipped
from snakelm.config.points import POINT_NAME
from snakelm.data.tokens.shards import SHARD_NAME
from snakelm.workflow.rules import COMPARISON, Rules
from snakelm.workflow.runtime.worker import CONDA_VARIABLE

shipped = Rules(workflow)
project, steps = shipped.project, shipped.steps

# A working folder's Snakefile may use these names, so later releases keep them.
DATA, RUN = project.store.root, RESULTS / "{run}"
ENVIRONMENT = str(own_or_shipped("envs/worker.yaml"))
listed_runs, comparison_if_due = shipped.listed_runs, shipped.comparison_if_due

shell.prefix(shipped.shell_prefix)
if DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method:
    os.environ[CONDA_VARIABLE] = "1"


wildcard_constraints:
    run=f"{RUN_NAME}(?:/{TWIN})?",
    key="[^/]+",


def shown(paths, category, labels):
    """`snakemake --report` gets those whose names have a label."""
    flagged = []
    for path in paths:
        if label := labels.get(os.path.basename(path)):
            path = report(path, category=category, labels={"shows": label})
        flagged.append(path)
    return flagged
