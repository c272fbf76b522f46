"""`snakelm convert`."""

from pathlib import Path
from typing import Annotated

import typer

MODEL_HELP = "A run, its checkpoints/, one checkpoint, a Hugging Face folder or a hub name."


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=MODEL_HELP)],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    to: Annotated[str, typer.Option(metavar="hf|native", help="The format to write.")],
) -> None:
    """Convert a model, with its tokenizer, to another format."""
    from snakelm.checkpoint.convert import convert as convert_model
    from snakelm.console import say

    converted = convert_model(source, destination, to)
    say(f"converted {converted.source} to {destination} ({converted.bytes / 1e6:,.1f} MB)")
