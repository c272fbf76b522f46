"""`snakelm generate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snakelm.cli.convert import MODEL_HELP
from snakelm.errors import UserError


def generate(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    start_ids: Annotated[
        Path | None, Option(metavar="CSV", help="Prompts as token ids, one prompt a line.")
    ] = None,
    tp: Annotated[int, Option(min=1, help="Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, Option(min=1, help="Pipeline stages. Only 1 is supported.")] = 1,
    max_new_tokens: Annotated[int, Option(min=1, help="The most to add to each prompt.")] = 32,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest token.")] = False,
    temperature: Annotated[float, Option(help="Below 1 is more predictable.")] = 1.0,
    top_k: Annotated[int, Option(min=0, help="Draw from this many tokens; 0 for all.")] = 0,
    top_p: Annotated[float, Option(help="Draw from the likeliest that add up to this.")] = 1.0,
    seed: Annotated[int, Option(help="Of the sampling.")] = 1234,
    dtype: Annotated[
        str, Option(metavar="auto|fp32|bf16|fp16", help="auto is fp32 on a CPU, else 16-bit.")
    ] = "auto",
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="cuda is also HIP.")] = "auto",
    gemm_profile: Annotated[
        Path | None, Option(help="A profile.json. By default, that of the model's run.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Gets a line of ids for each prompt and its continuation.")
    ] = None,
) -> None:
    """Continue prompts with a model."""
    from snakelm.config import InferenceConfig, TrainConfig
    from snakelm.config.section import validate
    from snakelm.console import say
    from snakelm.files import write_text
    from snakelm.infer.generate import describe_speed
    from snakelm.infer.generate import generate as generate_text
    from snakelm.infer.prompts import read_start_ids
    from snakelm.launch.ranks import current_rank

    if bool(prompt) == (start_ids is not None):
        raise UserError("give either --prompt or --start-ids")
    if pp > 1:
        raise UserError(f"--pp {pp}: generation has no pipeline. Split the model with --tp.")
    if out and out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    values = {
        "tensor": tp,
        "prompts": prompt or [""],
        "max_new_tokens": max_new_tokens,
        "greedy": greedy,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "dtype": dtype,
    }
    generated = generate_text(
        model,
        validate(InferenceConfig, values, "snakelm generate"),
        start_ids=read_start_ids(start_ids) if start_ids else None,
        gemm_profile=gemm_profile,
        device=validate(TrainConfig, {"device": device}, "snakelm generate").device,
    )
    if current_rank().index > 0:
        return
    print("\n\n".join(sample.prompt + sample.completion for sample in generated.samples))
    if out:
        lines = (sample.prompt_ids + sample.completion_ids for sample in generated.samples)
        write_text(out, "".join(" ".join(map(str, ids)) + "\n" for ids in lines))
    say(describe_speed(generated))
