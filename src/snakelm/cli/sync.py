"""`snakelm sync`."""

from pathlib import Path
from typing import Annotated

import typer

from snakelm.errors import UserError


def sync(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN_FOLDER]...", help="By default, every run under results/."),
    ] = None,
) -> None:
    """Send runs to MLflow. What is already there is not sent twice."""
    from snakelm.config import RunFolder
    from snakelm.config.project import load_project
    from snakelm.console import say
    from snakelm.tracking.forward import Forwarder, has_events

    for path in folders or ():
        if not has_events(RunFolder(path)):
            raise UserError(f"{path} has no events. Name a run's folder, such as results/demo.")
    runs = list(filter(has_events, map(RunFolder, folders or sorted(Path("results").glob("*")))))
    if not runs:
        raise UserError("there are no runs under results/. Name a run's folder, or start a run.")
    tracking = load_project().tracking
    Forwarder({run: {} for run in runs}, tracking.experiment, tracking.uri).sync()
    say(f"Up to date in MLflow: {', '.join(run.name for run in runs)}")
