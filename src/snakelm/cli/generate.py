"""`snakelm generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from snakelm.cli.convert import MODEL_HELP
from snakelm.core.errors import UserError

TokenizerOption = Annotated[
    Path | None,
    Option(help="A tokenizer.json, a .model file or their folder, in place of the model's."),
]
HeadsOption = Annotated[int | None, Option(min=1, help="For formats that do not record them.")]
TensorOption = Annotated[int | None, Option(min=1, help="Tensor-parallel ranks. Default 1.")]
PipelineOption = Annotated[int | None, Option(min=1, help="Pipeline stages. Default 1.")]
DtypeOption = Annotated[
    str | None, Option(metavar="auto|fp32|bf16|fp16", help="auto: fp32 on a CPU, else 16-bit.")
]
QuantizeOption = Annotated[
    str | None, Option(metavar="int8|int4", help="Hold the layers' weights in this form.")
]
DeviceOption = Annotated[str, Option(metavar="auto|cpu|cuda", help="cuda is also HIP.")]
GemmProfileOption = Annotated[
    Path | None, Option(help="A profile.json. By default, that of the model's run.")
]
GraphOption = Annotated[
    bool | None, Option(help="Record a step and replay it. By default, where that works.")
]
SpeculateOption = Annotated[
    bool, Option("--speculate", help="Draft from the text's own n-grams. The tokens stay.")
]


def _csv(help: str) -> Any:
    return Option(metavar="CSV", help=help)


def generate(
    model: Annotated[str | None, Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue, fill in or answer. Repeatable.")
    ] = None,
    prompts_file: Annotated[str | None, Option(metavar="FILE", help="One prompt a line.")] = None,
    start_ids: Annotated[str | None, _csv("Prompts as token ids, one prompt a line.")] = None,
    chat: Annotated[
        bool,
        Option(
            "--chat",
            help="Prompts are a user's messages. Without any, each line typed is a turn.",
        ),
    ] = False,
    system: Annotated[str | None, Option(help="With --chat, the system message.")] = None,
    samples: Annotated[
        int | None, Option(min=1, help="Independent samples of each prompt. Default 1.")
    ] = None,
    glm_config: Annotated[
        str | None, Option(metavar="INI", help="A glm_config.ini. Flags and MODEL override it.")
    ] = None,
    tp: TensorOption = None,
    pp: PipelineOption = None,
    batch_size: Annotated[int | None, Option(min=1, help="Prompts at a time. Default 16.")] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(
            min=1, help="The most for each prompt, or each blank. Default 32, or 512 with --chat."
        ),
    ] = None,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest token.")] = False,
    temperature: Annotated[float | None, Option(help="Below 1 is more predictable.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="Draw from this many; 0 for all.")] = None,
    top_p: Annotated[
        float | None, Option(help="Draw from the likeliest that add up to this.")
    ] = None,
    seed: Annotated[int | None, Option(help="Of the sampling. Default 1234.")] = None,
    beams: Annotated[int | None, Option(min=1, help="Above 1, search instead of sampling.")] = None,
    length_penalty: Annotated[
        float | None, Option(help="Higher favours longer beams. Default 1.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1 discourages tokens that have been seen.")
    ] = None,
    stop_word: Annotated[list[str] | None, Option(help="Stop after this text. Repeatable.")] = None,
    bad_word: Annotated[list[str] | None, Option(help="Never write this word. Repeatable.")] = None,
    stop_words_csv: Annotated[str | None, _csv("FasterTransformer's stop_words.csv.")] = None,
    bad_words_csv: Annotated[str | None, _csv("FasterTransformer's bad_words.csv.")] = None,
    end_id: Annotated[int | None, Option(min=0, help="Also stop at this id.")] = None,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    device: DeviceOption = "auto",
    tokenizer: TokenizerOption = None,
    heads: HeadsOption = None,
    gemm_profile: GemmProfileOption = None,
    stream: Annotated[
        bool | None, Option(help="Print text as it comes. By default, on a terminal.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Gets a line of ids for each sample: the prompt and what follows.")
    ] = None,
    graph: GraphOption = None,
    speculate: SpeculateOption = False,
) -> None:
    """Continue prompts with a model, fill their blanks, write their targets, or chat."""
    from snakelm.config import InferenceConfig, TrainConfig
    from snakelm.config.section import validate
    from snakelm.core.console import say
    from snakelm.core.ranks import current_rank
    from snakelm.infer.generate import converse, describe_speed
    from snakelm.infer.generate import generate as generate_text
    from snakelm.infer.id_files import write_out
    from snakelm.infer.streaming import SEPARATOR, print_now

    origins = sum(map(bool, (prompt, prompts_file, start_ids)))
    if origins > 1 or not (origins or chat):
        raise UserError("give one of --prompt, --prompts-file and --start-ids")
    if out and out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    values = {
        "prompts": prompt or None,
        "prompts_file": prompts_file,
        "start_ids": start_ids,
        "chat": chat or None,
        "system": system,
        "samples": samples,
        "glm_config": glm_config,
        "tensor": tp,
        "pipeline": pp,
        "batch_size": batch_size,
        "max_new_tokens": max_new_tokens,
        "greedy": greedy or None,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "beams": beams,
        "length_penalty": length_penalty,
        "repetition_penalty": repetition_penalty,
        "stop_words": stop_word or None,
        "bad_words": bad_word or None,
        "stop_words_csv": stop_words_csv,
        "bad_words_csv": bad_words_csv,
        "end_id": end_id,
        "dtype": dtype,
        "quantize": quantize,
        "graph": graph,
        "speculate": speculate or None,
    }
    given = {key: value for key, value in values.items() if value is not None}
    settings = validate(InferenceConfig, given, "snakelm generate")
    options: dict[str, Any] = {
        "tokenizer": tokenizer,
        "heads": heads,
        "gemm_profile": gemm_profile,
        "device": validate(TrainConfig, {"device": device}, "snakelm generate").device,
    }
    if not origins:
        turns = converse(model, settings, print_now, **options)
        if out and current_rank().index == 0:
            write_out(out, turns)
        return
    stream = sys.stdout.isatty() if stream is None else stream
    generated = generate_text(model, settings, stream=print_now if stream else None, **options)
    if current_rank().index > 0:
        return
    print("" if stream else SEPARATOR.join(sample.text for sample in generated.samples))
    if out:
        write_out(out, generated.samples)
    say(describe_speed(generated))
