"""Where the MLflow store is. Imports no MLflow."""

import os
from pathlib import Path

UI_HOST = "127.0.0.1"
UI_VIEW = "snakelm"  # the saved view whose columns compare runs
_SQLITE = "sqlite:///"


def resolve_uri(uri: str | None) -> str:
    """`uri`, else MLFLOW_TRACKING_URI, else mlflow.db in the working folder."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    path = sqlite_path(uri)
    return sqlite_uri(path.absolute()) if path else uri


def sqlite_uri(path: Path) -> str:
    return f"{_SQLITE}{path}"


def sqlite_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def ui_link(experiment_id: str, port: int, token: str) -> str:
    """The table of runs in `snakelm ui`."""
    # Recent UIs start in their GenAI mode, whatever the kind of the experiment.
    view = f"workflowType=machine_learning&viewStateShareKey={UI_VIEW}"
    return f"http://{UI_HOST}:{port}/?token={token}#/experiments/{experiment_id}/runs?{view}"
