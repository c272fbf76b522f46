"""Conversion: any format is read as the sharding table describes it, and written as any other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.formats.huggingface.writer import write_huggingface
from snakelm.checkpoint.manifest import MANIFEST, Manifest, describe_file
from snakelm.checkpoint.native import write_pieces
from snakelm.checkpoint.shards import SHARD_BYTES, in_shards
from snakelm.console import warn
from snakelm.data.tokenizer import AnyTokenizer, load_tokenizer
from snakelm.errors import UserError
from snakelm.files import atomic_folder
from snakelm.models.weights import WeightSource


@dataclass(frozen=True)
class Converted:
    source: Path  # the folder that was read
    tensors: int
    bytes: int


def write_native(
    source: WeightSource, tokenizer: AnyTokenizer | None, folder: Path, shard_bytes: int
) -> None:
    """A checkpoint of weights alone."""
    table = source.architecture.weights
    tensors = ((name, source.read(name, weight.whole)) for name, weight in table.items())
    files = {}
    for number, shard in enumerate(in_shards(tensors, shard_bytes)):
        path = folder / f"model-{number:05d}.safetensors"
        files[path.name] = write_pieces(path, {n: (table[n].whole, shard[n]) for n in shard})
    if tokenizer:
        tokenizer.save(folder)
        files |= {name: describe_file(folder / name) for name in tokenizer.files}
    Manifest(model=source.architecture.config, files=files).write(folder / MANIFEST)


_WRITERS: dict[str, Callable[[WeightSource, AnyTokenizer | None, Path, int], None]] = {
    "hf": write_huggingface,
    "native": write_native,
}


def convert(
    source: str | Path,
    destination: Path,
    to: str,
    *,
    replace: bool = False,
    assumed: Mapping[str, Any] = {},
    tokenizer: Path | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Converted:
    """Write the model that `find_model` finds. Only with `replace` may `destination` be in use."""
    if to not in _WRITERS:
        raise UserError(f"--to {to}: snakelm does not write that. Choose {' or '.join(_WRITERS)}.")
    vacant = not destination.exists() or (destination.is_dir() and not any(destination.iterdir()))
    if not (vacant or replace):
        raise UserError(f"{destination} already exists. Give a new or empty folder.")

    model = find_model(source, assumed)
    checkpoint = model.open()
    checkpoint.check_weights()
    vocabulary = load_tokenizer(tokenizer) if tokenizer else model.load_tokenizer()
    if vocabulary is None:
        warn(f"{model.folder} has no tokenizer, so {destination} gets none")
    with atomic_folder(destination.resolve()) as scratch:
        _WRITERS[to](checkpoint, vocabulary, scratch, shard_bytes)
        written = sum(path.stat().st_size for path in scratch.iterdir())
    return Converted(model.folder, len(checkpoint.architecture.weights), written)
