"""The Python interface. This process needs no torch until it is, or starts, a rank."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import InferenceConfig, ModelConfig
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.core.ranks import current_rank
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.generated import Generated, GeneratedText
from snakelm.infer.id_files import read_ids
from snakelm.infer.prompts import check_ids
from snakelm.infer.request import make_request, prompting_of
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import architecture_of, family_of
from snakelm.tokenizers.tokenizer import open_tokenizer

__all__ = ["converse", "decode_file", "describe_speed", "generate"]

_PRELOAD = ("snakelm.infer.rank", "snakelm.parallel.tensor")

# Only the vocabulary matters to decoding. A line without GLM's markers reads as plain text.
_ANY_GLM = ModelConfig(family="glm", layers=1, hidden_size=2, heads=1, ffn_size=1)


def generate(
    model: str | Path | None,
    settings: InferenceConfig,
    *,
    start_ids: Sequence[Sequence[int]] | None = None,
    tokenizer: Path | None = None,
    heads: int | None = None,
    stream: Callable[[str], None] | None = None,
    gemm_profile: Path | None = None,
    device: str = "auto",
    shared_folder: Path = Path(),
) -> Generated:
    """Continue, or fill the blanks of, `start_ids` or else the prompts of `settings`.

    `model` is what `find_model` takes, or None for the `model_dir` of `settings.glm_config`.
    `tokenizer` and `heads` are for checkpoints that lack them. The first rank calls `stream` with
    each new piece of text. Without `gemm_profile`, that of the model's run is used.
    """
    request = make_request(model, settings, start_ids, tokenizer, heads)
    profile = profile_for(request.found, gemm_profile)
    if current_rank().index == 0:
        for warning in request.warnings:
            warn(warning)
    job = partial(_on_rank, request, stream, profile, device, shared_folder)
    return run_on_ranks(job, request.settings.ranks, _PRELOAD)


def converse(
    model: str | Path | None,
    settings: InferenceConfig,
    stream: Callable[[str], None],
    *,
    tokenizer: Path | None = None,
    heads: int | None = None,
    gemm_profile: Path | None = None,
    device: str = "auto",
) -> list[GeneratedText]:
    """Answer each line of standard input, as the turns of one chat, until the input ends."""
    if settings.samples > 1:
        raise UserError("a conversation goes on from one answer. For --samples, give --prompt.")
    request = make_request(
        model, settings.model_copy(update={"chat": True}), None, tokenizer, heads
    )
    profile = profile_for(request.found, gemm_profile)
    # Ranks that are started here have no standard input, but can be sent a Connection.
    with Connection(os.dup(0), writable=False) as lines:
        job = partial(_converse_on_rank, request, lines, stream, profile, device)
        return run_on_ranks(job, request.settings.ranks, _PRELOAD)


def profile_for(found: FoundModel, path: Path | None) -> GemmProfile | None:
    if path is None and (run := found.run_folder) and run.gemm_profile.exists():
        path = run.gemm_profile
    return GemmProfile.read(path) if path else None


def decode_file(
    out: Path,
    model: str | Path | None = None,
    *,
    tokenizer: Path | None = None,
    heads: int | None = None,
    end_id: int | None = None,
) -> list[str]:
    """The text of each line of an `out` file. `end_id` is a further id that may pad or end one."""
    if model is not None:
        found = find_model(model, assumed={"heads": heads})
        prompting = prompting_of(found.read_config(), found.load_companions(tokenizer))
    elif tokenizer is not None:
        named = open_tokenizer(tokenizer)
        size = family_of(_ANY_GLM).vocab_size_for(named.vocab_size)
        prompting = architecture_of(_ANY_GLM.model_copy(update={"vocab_size": size})).prompting(
            named
        )
    else:
        raise UserError("name the model with --model, or its tokenizer with --tokenizer")
    if prompting.tokenizer is None:
        raise UserError(f"{model} has no tokenizer. Name one with --tokenizer.")
    if end_id is not None:
        prompting.end_ids.add(end_id)
    lines = read_ids(out)
    for number, line in enumerate(lines, 1):
        ids = [token for token in line if token != end_id]
        check_ids(ids, prompting.vocab_size, f"sequence {number} of {out}")
    return [prompting.read_line(line) for line in lines]


def describe_speed(generated: Generated) -> str:
    rate, share = generated.decode_tokens_per_second, generated.bandwidth_share
    precision = generated.dtype + (f" with {generated.quantize}" if generated.quantize else "")
    layout = f"TP {generated.tensor}"
    if generated.pipeline > 1:
        layout += f" x PP {generated.pipeline}"
    traffic = generated.decode_bytes_per_second
    return (
        f"prefill {generated.prefill_ms:,.1f} ms"
        + (f", then {rate:,.1f} tokens/s" if rate else "")
        + f" ({precision}, {layout}, {generated.device_name})"
        + (f"\ndecoding read {traffic / 1e9:,.2f} GB/s" if traffic else "")
        + (f": {share:.1%} of {generated.bandwidth_basis}" if share else "")
    )


def _on_rank(*arguments: Any) -> Generated:
    from snakelm.infer.rank import generate_on_rank

    return generate_on_rank(*arguments)


def _converse_on_rank(*arguments: Any) -> list[GeneratedText]:
    from snakelm.infer.conversation import converse_on_rank

    return converse_on_rank(*arguments)
