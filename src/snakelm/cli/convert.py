"""`snakelm convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

MODEL_HELP = (
    "A run, a checkpoint of ours, a Hugging Face, Megatron, SAT or FasterTransformer folder, or "
    "a hub name."
)


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=MODEL_HELP)],
    destination: Annotated[
        Path, typer.Argument(metavar="DST", help="A new or empty folder. For `gguf`, a new file.")
    ],
    to: Annotated[
        str,
        typer.Option(
            metavar="hf|native|torch_dist|megatron|sat|ft|gguf",
            help="The format to write. `megatron` is `torch_dist`, but for GPT-2 the legacy one.",
        ),
    ],
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks to write for.")] = 1,
    pp: Annotated[int, typer.Option(min=1, help="Pipeline stages to write for.")] = 1,
    heads: Annotated[
        int | None, typer.Option(min=1, help="Attention heads, if SRC does not record them.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="int8|int4", help="Quantise the layers' linear weights.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="fp16|bf16|fp32",
            help="By default SRC's own, or that of the weights it was tuned from.",
        ),
    ] = None,
    tokenizer: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A tokenizer to use instead of SRC's.")
    ] = None,
    first_copy: Annotated[
        bool, typer.Option("--first-copy", help="If ranks' copies have drifted, take the first.")
    ] = False,
) -> None:
    """Convert a model, with its tokenizer, to another format or layout. Run it again to resume."""
    from snakelm.checkpoint.convert import convert as convert_model
    from snakelm.checkpoint.detect import find_model
    from snakelm.core.console import say
    from snakelm.core.errors import UserError

    assumed = {"heads": heads}
    if heads and (recorded := find_model(source, assumed).read_config().heads) != heads:
        raise UserError(f"{source} records {recorded} heads, not {heads}. Leave out --heads.")
    options: dict[str, Any] = {"tp": tp, "pp": pp, "quantize": quantize, "dtype": dtype}
    options |= {"assumed": assumed, "tokenizer": tokenizer, "first_copy": first_copy}
    done = convert_model(source, destination, to, **options)
    say(f"converted {done.source} to {destination} ({done.bytes / 1e6:,.1f} MB)")
