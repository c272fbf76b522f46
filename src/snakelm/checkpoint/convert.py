"""Conversion: any format is read as the sharding table describes it, and written as any other."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snakelm import __version__
from snakelm.checkpoint.containers.plain import Container
from snakelm.checkpoint.containers.safetensors import SHARD_BYTES
from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.checkpoint.export import Export
from snakelm.checkpoint.formats.base import Layout, Writer
from snakelm.checkpoint.formats.fastertransformer import FasterTransformerWriter
from snakelm.checkpoint.formats.gguf.writer import GgufWriter
from snakelm.checkpoint.formats.huggingface.model import HuggingFaceWriter
from snakelm.checkpoint.formats.megatron.legacy import LegacyWriter
from snakelm.checkpoint.formats.megatron.torch_dist import TorchDistWriter
from snakelm.checkpoint.formats.native import NativeWriter
from snakelm.checkpoint.formats.sat import SatWriter
from snakelm.checkpoint.parts import Quantization
from snakelm.checkpoint.writing import bytes_in, check_result, staged, write_files
from snakelm.config import ModelConfig
from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.kernels.quantized import BITS
from snakelm.models import family_of
from snakelm.models.equalized import Equalized
from snakelm.models.weights import StoredModel
from snakelm.tokenizers.tokenizer import open_tokenizer

WRITERS: dict[str, type[Writer]] = {
    "hf": HuggingFaceWriter,
    "native": NativeWriter,
    "torch_dist": TorchDistWriter,
    "megatron": LegacyWriter,
    "sat": SatWriter,
    "ft": FasterTransformerWriter,
    "gguf": GgufWriter,
}
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Converted:
    source: Path  # the folder that was read
    tensors: int
    bytes: int
    resumed_bytes: int  # that an earlier attempt had written


def convert(
    source: str | Path,
    destination: Path,
    to: str,
    *,
    tp: int = 1,
    pp: int = 1,
    quantize: Quantization | None = None,
    dtype: str | None = None,
    replace: bool = False,
    assumed: Mapping[str, Any] = {},
    tokenizer: Path | None = None,
    first_copy: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> Converted:
    """Write the model that `find_model` finds. Only with `replace` may `destination` be in use.

    `tokenizer` names one that takes the place of the source's. With `first_copy`, ranks' copies
    of a weight may have drifted apart, and the first rank's is taken.
    """
    _check_choice("--to", to, WRITERS)
    _check_choice("--quantize", quantize, BITS)
    _check_choice("--dtype", dtype, _DTYPES)
    _check_destination(destination, WRITERS[to].only_file, replace)
    known = {"vocab_size": open_tokenizer(tokenizer).vocab_size} if tokenizer else {}
    model = find_model(source, known | {k: v for k, v in assumed.items() if v is not None})
    old, new = model.folder.resolve(), destination.resolve()
    if old.is_relative_to(new) or new.is_relative_to(old):
        raise UserError(f"{destination} would change the source, {old}. Give a place beside it.")

    companions = model.load_companions(tokenizer)
    layout = Layout(tp, pp, shard_bytes)
    config = model.read_config()
    to = _format_for(to, config)
    _check_fit(to, config, layout, quantize)
    checkpoint = model.open()
    if not dtype and (usual := model.source_dtype()) and WRITERS[to].dtype in (None, usual):
        dtype = usual
        say(
            f"rounding to {dtype}, as the weights were before tuning. That loses small updates, so "
            "the loss may be above training's. export_dtype: fp32, or --dtype fp32, keeps them"
        )
    writer = WRITERS[to](_export_of(checkpoint, WRITERS[to], quantize, dtype), layout, companions)
    export, files = writer.export, writer.files()
    if companions.tokenizer is None:
        warn(f"{model.folder} has no tokenizer, so {destination} gets none")
    checkpoint.check_weights(first_copy=first_copy)
    fingerprint = _fingerprint(old, export, files)

    try:
        with staged(new, fingerprint, bytes_in(files), replace, writer.only_file) as staging:
            folder, journal = staging
            if journal.crcs:
                say(f"going on with an earlier conversion to {destination}")
            resumed = write_files(export, files, folder, journal)
            writer.describe(folder, files, companions)
            check_result(export, files, folder, journal, writer.is_read)
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    except OSError as error:
        raise UserError(
            f"cannot convert to {destination}: {error}. Fix that, and run the same again to go on."
        ) from None
    return Converted(model.folder, len(checkpoint.architecture.weights), size, resumed)


def export_format(config: ModelConfig) -> tuple[str, str | None]:
    """That of a run's model/, and the reason if it is not the one of the model's family."""
    usual = family_of(config).export_format
    reason = WRITERS[usual].why_not(config)
    return "native" if reason else usual, reason


def narrow_dtype(found: FoundModel, stored: StoredModel) -> str | None:
    """What an export of a model that is tuned from this one is rounded to, if anything."""
    own = _embedding_dtype(stored)
    return found.source_dtype() or next((k for k in ("fp16", "bf16") if _DTYPES[k] == own), None)


def _embedding_dtype(stored: StoredModel) -> torch.dtype:
    return stored.read("tokens.weight", (range(1), range(1))).dtype


def _check_choice(flag: str, value: str | None, choices: Mapping[str, Any]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} {value}: snakelm does not write that. Choose {_either(choices)}.")


def _check_destination(destination: Path, only_file: Path | None, replace: bool) -> None:
    if only_file and destination.is_dir():
        raise UserError(f"{destination} is a folder. Name a file, as in {destination / only_file}.")
    vacant = not destination.exists() or (destination.is_dir() and not any(destination.iterdir()))
    if not (vacant or replace):
        wanted = "a new file's name" if only_file else "a new or empty folder"
        raise UserError(f"{destination} already exists. Give {wanted}.")
    if destination.resolve() == Path.cwd() or os.path.ismount(destination):
        raise UserError(f"{destination} cannot be replaced as a whole. Give a new folder in it.")


def _format_for(to: str, config: ModelConfig) -> str:
    if not (successor := WRITERS[to].successor):
        return to
    if WRITERS[to].why_not(config):
        return successor
    say(
        f"--to {to} writes {config.family} in the legacy format. For today's, use --to {successor}."
    )
    return to


def _check_fit(to: str, config: ModelConfig, layout: Layout, quantize: Quantization | None) -> None:
    writer = WRITERS[to]
    able = {name: other for name, other in WRITERS.items() if not other.why_not(config)}
    if to not in able:
        raise UserError(f"{writer.why_not(config)}. Use --to {_either(able)}.")
    for flag, asked, ability in (
        ("--tp", layout.tensor != 1, "tensor_parallel"),
        ("--pp", layout.pipeline != 1, "pipeline_parallel"),
        ("--quantize", quantize, "quantized"),
    ):
        if asked and ability not in writer.abilities:
            others = [name for name, other in able.items() if ability in other.abilities]
            raise UserError(
                f"{writer.title} has no form for {flag}. Leave it out, or use --to "
                f"{_either(others)}."
            )
    if layout.tensor < 1 or not 1 <= layout.pipeline <= config.depth:
        raise UserError(f"--tp must be at least 1, and --pp from 1 to the {config.depth} layers.")
    if problem := config.tensor_parallel_problem(layout.tensor, "--tp"):
        raise UserError(problem)


def _export_of(
    source: StoredModel, writer: type[Writer], quantize: Quantization | None, dtype: str | None
) -> Export:
    kept = (
        source.quantization if "quantized" in writer.abilities and writer.keeps_integers else None
    )
    quantization = quantize or kept
    if source.quantization and not quantization:
        say(f"{writer.title} has no form for {source.quantization}, so the weights are expanded")
    elif source.quantization and quantization != kept:
        warn(f"{source.quantization} weights are quantised a second time. Prefer the originals.")
    if writer.dtype and not dtype:
        stored = _embedding_dtype(source)
        dtype = writer.dtype if stored == _DTYPES[writer.dtype] else "fp32"  # which loses nothing
        if dtype != writer.dtype:
            warn(
                f"the weights are kept exact, in fp32, but {writer.title} itself loads only "
                f"{writer.dtype}. For that, add --dtype {writer.dtype}."
            )
    is_equalized = writer.equalizes and quantization != kept
    weights = Equalized(source) if is_equalized else source
    return Export(weights, _DTYPES[dtype] if dtype else None, quantization, bool(quantize))


def _fingerprint(source: Path, export: Export, files: Sequence[Container]) -> str:
    """Of everything that decides the bytes written."""
    found = ((path, path.stat()) for path in sorted(source.rglob("*")) if path.is_file())
    stamps = [(path, status.st_size, status.st_mtime_ns) for path, status in found]
    plan = (export.architecture.config, export.dtype, [file.parts for file in files])
    return hashlib.sha256(repr((__version__, stamps, plan)).encode()).hexdigest()


def _either(names: Sequence[str] | Mapping[str, Any]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
