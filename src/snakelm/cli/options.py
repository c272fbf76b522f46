"""Arguments that several subcommands take."""

from pathlib import Path
from typing import Annotated

import typer

RunFile = Annotated[Path, typer.Argument(metavar="RUN.yaml", help="A run file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in train.steps=20."),
]
DataDir = Annotated[
    Path, typer.Option(envvar="SNAKELM_DATA_DIR", help="Where downloads and token files are kept.")
]
