"""Serving MLflow's web pages."""

import os
import socket
import sys

from snakelm.console import say
from snakelm.errors import UserError
from snakelm.tracking.address import (
    UI_HOST,
    hide_passwords,
    is_server,
    resolve_uri,
    sqlite_path,
    ui_address,
)
from snakelm.tracking.store import Store, root_cause


def serve_ui(experiment: str, uri: str | None, port: int) -> None:
    """Become an MLflow server on loopback, unless the store is a server already."""
    uri = resolve_uri(uri)
    if is_server(uri):
        say(f"Runs go to an MLflow server, which has its own UI: {hide_passwords(uri)}")
        return
    database = sqlite_path(uri)
    if database and not database.exists():
        raise UserError(f"there is no {database} yet. Start a run, or run `snakelm sync`.")
    _check_free(port)
    try:
        store = Store(uri, experiment)
    except Exception as error:
        raise UserError(hide_passwords(f"cannot open {uri}: {root_cause(error)}")) from None
    say(f"MLflow UI: {ui_address(store.experiment_id, port)}")
    say("It takes a few seconds to start. Ctrl-C stops it.")
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": uri,  # not an argument, where `ps` would show its password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several more processes, all for GenAI
    }
    options = ["--host", UI_HOST, "--port", str(port), "--workers", "1"]
    quiet = ["--uvicorn-opts", "--log-level warning"]
    command = [sys.executable, "-m", "mlflow", "server", *options, *quiet]
    os.execve(sys.executable, command, environment)


def _check_free(port: int) -> None:
    try:
        socket.create_server((UI_HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"cannot use port {port}: {reason}. Choose another with --port.") from None
