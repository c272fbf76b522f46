"""`snakelm decode`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snakelm.cli.generate import HeadsOption, TokenizerOption


def decode(
    out: Annotated[Path, Argument(metavar="OUT", help="Ids, one sequence a line.")],
    model: Annotated[str | None, Option(help="The model that wrote them.")] = None,
    tokenizer: TokenizerOption = None,
    heads: HeadsOption = None,
    end_id: Annotated[
        int | None, Option(help="What FasterTransformer padded with, if not the model's end id.")
    ] = None,
) -> None:
    """Print the text of an `out` file."""
    from snakelm.infer.generate import decode_file
    from snakelm.infer.streaming import SEPARATOR

    print(SEPARATOR.join(decode_file(out, model, tokenizer=tokenizer, heads=heads, end_id=end_id)))
