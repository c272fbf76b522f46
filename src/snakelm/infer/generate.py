"""Text from a stored model. This process needs no torch until it is, or starts, a rank."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig
from snakelm.data.tokenizer import Tokenizer
from snakelm.errors import UserError
from snakelm.infer.prompts import check_prompts, encode_prompts, warn_if_cramped
from snakelm.launch.ranks import current_rank
from snakelm.launch.torchrun import run_on_ranks
from snakelm.tracking.records import GemmProfile, Generated, GeneratedText

_PRELOAD = ("snakelm.infer.rank", "snakelm.parallel.tensor")


def generate(
    model: str | Path,
    settings: InferenceConfig,
    *,
    start_ids: Sequence[Sequence[int]] | None = None,
    gemm_profile: Path | None = None,
    device: str = "auto",
    shared_folder: Path = Path(),
) -> Generated:
    """Continue `start_ids`, or else `settings.prompts`, as one batch on `settings.tensor` ranks.

    `model` is what `find_model` takes. Without `gemm_profile`, that of the model's run is used.
    """
    found = find_model(model)
    config, tokenizer = found.read_config(), found.load_tokenizer()
    if problem := config.tensor_parallel_problem(settings.tensor, "--tp"):
        raise UserError(problem)
    if start_ids is not None:
        prompts = [list(ids) for ids in start_ids]
    elif tokenizer:
        prompts = encode_prompts(settings.prompts, tokenizer)
    else:
        raise UserError(
            f"{found.folder} has no tokenizer. Put its tokenizer.json there, or give --start-ids."
        )
    check_prompts(prompts, config)
    if current_rank().index == 0:
        warn_if_cramped(prompts, config, settings.max_new_tokens)
    if gemm_profile is None and (run := found.run_folder) and run.gemm_profile.exists():
        gemm_profile = run.gemm_profile
    profile = GemmProfile.read(gemm_profile) if gemm_profile else None

    end_id = tokenizer.end_id if tokenizer else None
    job = partial(_on_rank, found, prompts, settings, end_id, profile, device, shared_folder)
    generated = run_on_ranks(job, settings.tensor, _PRELOAD)
    for sample in generated.samples:
        _spell_out(sample, tokenizer)
    return generated


def describe_speed(generated: Generated) -> str:
    rate = generated.decode_tokens_per_second
    return (
        f"prefill {generated.prefill_ms:,.1f} ms"
        + (f", then {rate:,.1f} tokens/s" if rate else "")
        + f" ({generated.dtype}, TP {generated.tensor}, {generated.device_name})"
    )


def _on_rank(*arguments: Any) -> Generated:
    from snakelm.infer.rank import generate_ids

    return generate_ids(*arguments)


def _spell_out(sample: GeneratedText, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        sample.prompt = " ".join(map(str, sample.prompt_ids))
        sample.completion = "".join(f" {token}" for token in sample.completion_ids)
        return
    empty = sample.prompt_ids == [tokenizer.end_id]
    prompt = [] if empty else sample.prompt_ids
    completion = [token for token in sample.completion_ids if token != tokenizer.end_id]
    sample.prompt = tokenizer.decode(prompt)
    # Some tokenizers drop the space before a first word, so the two are decoded together.
    whole = tokenizer.decode(prompt + completion)
    joined = whole.startswith(sample.prompt)
    sample.completion = whole[len(sample.prompt) :] if joined else tokenizer.decode(completion)
