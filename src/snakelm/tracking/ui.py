"""Serving MLflow's web pages."""

import os
import re
import secrets
import socket
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

from snakelm.config.tracking import UI_HOST, is_server, resolve_uri, sqlite_path, ui_link
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.core.network import listen
from snakelm.core.redaction import redact_addresses
from snakelm.tracking.store import Store, root_cause

if TYPE_CHECKING:
    from starlette.types import ASGIApp

TOKEN_VARIABLE = "SNAKELM_UI_TOKEN"
_ARTIFACT_ROOT = "mlflow-artifacts:/"  # this and its folder are the defaults of `mlflow server`
_ARTIFACT_FOLDER = "./mlartifacts"
_CLOSING_SECONDS = 3


def serve_ui(experiment: str, uri: str | None, port: int) -> None:
    """Be an MLflow server on loopback that asks for a token, unless the store is a server."""
    uri = resolve_uri(uri)
    if is_server(uri):
        say(f"Runs go to an MLflow server, which has its own UI: {redact_addresses(uri)}")
        return
    database = sqlite_path(uri)
    if database and not database.exists():
        raise UserError(f"there is no {database} yet. Start a run, or run `snakelm sync`.")
    token = _token()
    # The port is ours before the link is printed, so nobody else can be handed the token.
    with listen(UI_HOST, port) as listener, suppress(KeyboardInterrupt):
        try:
            store = Store(uri, experiment)
        except Exception as error:
            raise UserError(redact_addresses(f"cannot open {uri}: {root_cause(error)}")) from None
        say(f"MLflow UI: {ui_link(store.experiment_id, port, token)}")
        say("Whoever has this link can read and delete runs. Ctrl-C stops the UI.")
        _serve(uri, token, listener)


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise UserError(
            f"{TOKEN_VARIABLE} needs 16 or more letters, digits, '_' or '-'. "
            "Unset it to get a random token."
        )
    return token


def _serve(uri: str, token: str, listener: socket.socket) -> None:
    import uvicorn

    from snakelm.tracking.guard import TokenGuard

    config = uvicorn.Config(
        TokenGuard(_mlflow_app(uri), token),
        log_level="warning",
        access_log=False,  # it would show the token
        lifespan="off",  # MLflow's only tidies up after its GenAI assistant, in Docker too
        ws="none",
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def _mlflow_app(uri: str) -> "ASGIApp":
    """As `mlflow server` sets it up. That command would need the guard to be a plugin."""
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # more processes, all for GenAI
    from mlflow import server

    os.environ |= {
        server.BACKEND_STORE_URI_ENV_VAR: uri,
        server.REGISTRY_STORE_URI_ENV_VAR: uri,
        server.SERVE_ARTIFACTS_ENV_VAR: "true",
        server.ARTIFACT_ROOT_ENV_VAR: _ARTIFACT_ROOT,
        server.ARTIFACTS_DESTINATION_ENV_VAR: _ARTIFACT_FOLDER,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Starlette's, which are meant for MLflow's authors
        from mlflow.server.fastapi_app import app

    return app
