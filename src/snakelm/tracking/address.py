"""Where the MLflow store is. Imports no MLflow."""

import os
import re
from contextlib import closing
from pathlib import Path

UI_HOST = "127.0.0.1"
UI_PORT = 5000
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


def ui_address(experiment_id: str | None, port: int = UI_PORT) -> str:
    """The table of runs in `snakelm ui`, or its front page if the experiment is unknown."""
    front_page = f"http://{UI_HOST}:{port}/"
    if experiment_id is None:
        return front_page
    # Recent UIs start in their GenAI mode, whatever the kind of the experiment.
    query = f"workflowType=machine_learning&viewStateShareKey={UI_VIEW}"
    return f"{front_page}#/experiments/{experiment_id}/runs?{query}"


def peek_experiment_id(uri: str, experiment: str) -> str | None:
    """Read from a SQLite store directly, to spare seconds of imports for the sake of a link."""
    import sqlite3  # not at the top: a worker's Python may be built without it

    database = sqlite_path(uri)
    if database is None:
        return None
    query = "SELECT experiment_id FROM experiments WHERE name = ?"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            row = connection.execute(query, [experiment]).fetchone()
    except sqlite3.Error:
        return None
    return str(row[0]) if row else None


def hide_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]+@", "://", text)
