"""configure: the resolved run, which later steps read instead of a file that may be edited."""

from snakelm.config import RunConfig, RunFolder, dump_run
from snakelm.data.store import DataStore
from snakelm.files import write_text


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    write_text(folder.config, dump_run(run))
