"""`snakelm serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from snakelm.cli.convert import MODEL_HELP
from snakelm.cli.generate import (
    DeviceOption,
    DtypeOption,
    GemmProfileOption,
    GraphOption,
    HeadsOption,
    PipelineOption,
    QuantizeOption,
    SpeculateOption,
    TensorOption,
    TokenizerOption,
)
from snakelm.core.errors import UserError

_FOR_SUBMITTING = ("model", "profile", "minutes")


def serve(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="0 takes a free one. Default 8000, or 0 with --profile."),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    no_key: Annotated[bool, Option("--no-key", help="Answer whoever reaches the port.")] = False,
    name: Annotated[str | None, Option(help="What clients call it. Default: MODEL.")] = None,
    tp: TensorOption = None,
    pp: PipelineOption = None,
    batch_size: Annotated[int, Option(min=1, help="Choices that run at a time.")] = 32,
    queue: Annotated[int, Option(min=0, help="Further choices that may wait.")] = 256,
    max_new_tokens: Annotated[int, Option(min=1, help="The most for one choice.")] = 2048,
    kv_cache_tokens: Annotated[
        int | None, Option(min=16, help="The KV cache's size. By default, from the free memory.")
    ] = None,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    speculate: SpeculateOption = False,
    device: DeviceOption = "auto",
    tokenizer: TokenizerOption = None,
    heads: HeadsOption = None,
    gemm_profile: GemmProfileOption = None,
    graph: GraphOption = None,
    profile: Annotated[
        Path | None, Option(help="Queue it as a job of this Slurm profile, such as slurm-dcu.")
    ] = None,
    minutes: Annotated[
        int | None, Option(min=1, help="With --profile, the time limit. Default 240 at most.")
    ] = None,
) -> None:
    """Serve a model through OpenAI's API. The key is SNAKELM_API_KEY, or else a new one."""
    from snakelm.config import InferenceConfig, TrainConfig
    from snakelm.config.section import validate
    from snakelm.serve.served import Options, Served, api_key, check_extra

    if minutes and not profile:
        raise UserError("--minutes is a Slurm job's time limit, so it needs --profile")
    if not profile:
        check_extra()
    values = {
        "tensor": tp,
        "pipeline": pp,
        "batch_size": batch_size,
        "max_new_tokens": max_new_tokens,
        "dtype": dtype,
        "quantize": quantize,
        "speculate": speculate,
        "graph": graph,
    }
    given = {key: value for key, value in values.items() if value is not None}
    settings = validate(InferenceConfig, given, "snakelm serve")
    key, is_new = (None, False) if no_key else api_key()
    options = Options(
        host=host,
        port=(0 if profile else 8000) if port is None else port,
        key=key,
        name=name,
        queue=queue,
        kv_cache_tokens=kv_cache_tokens,
        device=validate(TrainConfig, {"device": device}, "snakelm serve").device,
        tokenizer=tokenizer,
        heads=heads,
        gemm_profile=gemm_profile,
    )
    served = Served(model, settings, options)
    if profile:
        from snakelm.workflow.serving import submit_server

        flags = _flags(context.params | {"port": options.port, "name": served.name})
        submit_server(served, model, flags, profile, minutes)
    else:
        from snakelm.serve.server import serve as run_server

        run_server(served, is_new)


def _flags(values: dict[str, object]) -> list[str]:
    """That give the job's own `snakelm serve` these values."""
    flags = ["--no-graph"] if values["graph"] is False else []
    for name, value in values.items():
        if name not in _FOR_SUBMITTING and value is not None and value is not False:
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return flags


def serve_job(note: Path) -> None:
    """Run, on the tasks of this Slurm job, the server that a note describes."""
    from snakelm.workflow.serving import run_in_job

    raise Exit(run_in_job(note))
