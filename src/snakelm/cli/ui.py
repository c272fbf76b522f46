"""`snakelm ui`."""

from typing import Annotated

import typer


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
) -> None:
    """Serve the MLflow UI, on this machine, to whoever has the link that it prints."""
    from snakelm.config.project import load_project
    from snakelm.tracking.ui import serve_ui

    tracking = load_project().tracking
    serve_ui(tracking.experiment, tracking.uri, port)
