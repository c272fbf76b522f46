"""Starting a workflow that outlives the login."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from snakelm.config.paths import RESULTS
from snakelm.config.site import load_site
from snakelm.workflow.presence import has_started
from snakelm.workflow.runs import link_results

LOG = RESULTS / "workflow.log"


def run_detached(command: Sequence[str]) -> int:
    """Stay until the workflow has passed its checks, so that a refusal is seen at once."""
    # A script that runs this in the background ignores SIGINT, and the workflow would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    link_results(load_site())
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("ab") as log, LOG.open("rb") as reader:
        reader.seek(log.tell())
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        while process.poll() is None and not has_started(process.pid):
            time.sleep(0.1)
        sys.stderr.buffer.write(reader.read())
    if process.poll() is None:
        print(
            f"The workflow goes on as process {process.pid}, and writes to {LOG}.\n"
            f"`snakelm status` shows where it stands. `kill -INT -- -{process.pid}` stops it "
            "and cancels its jobs."
        )
    return process.returncode or 0
