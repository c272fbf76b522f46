"""`snakelm step`: what `snakelm launch` starts, inside the site's runtime."""

from importlib import import_module
from pathlib import Path

from snakelm.cli.options import DataDir


def step(
    name: str, run_file: Path, out: Path | None = None, data_dir: DataDir = Path("data")
) -> None:
    """Run one step of the workflow. Its results go to --out, or else beside RUN_FILE."""
    from snakelm.config import RunFolder, load_run
    from snakelm.data.store import DataStore

    module = import_module(f"snakelm.steps.{name}")
    module.run_step(load_run(run_file), RunFolder(out or run_file.parent), DataStore(data_dir))
