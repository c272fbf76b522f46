"""`snakelm evaluate`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from snakelm.cli.convert import MODEL_HELP
from snakelm.cli.generate import HeadsOption, TokenizerOption
from snakelm.cli.options import DataDir
from snakelm.core.errors import UserError

if TYPE_CHECKING:
    from snakelm.evaluate.scores import Evaluation

_VARIADIC = ("--text", "--task")
_JOINT = "\0"  # which no argument can hold


class Command(TyperCommand):
    """Click gives an option one value, and a shell turns `--text *.txt` into many."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.params if each.param_type_name == "option")
        valued = {name for o in options if not getattr(o, "is_flag", False) for name in o.opts}
        further, option, has_model = [], "", False
        for at, word in enumerate(args):
            if at and args[at - 1] == option and option in valued:
                continue
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in _VARIADIC:
                further.append(at)
            else:
                has_model = True
        args = list(args)
        for at in reversed(further if has_model else further[:-1]):
            args[at - 1 : at + 1] = [_JOINT.join(args[at - 1 : at + 1])]
        return super().parse_args(ctx, args)


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    text: Annotated[
        list[str] | None,
        Option(
            metavar="FILES",
            help="One text: files, folders, globs, addresses, a data set's name or token files. "
            "Repeatable.",
        ),
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Tasks of lm-evaluation-harness, or their YAML files."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    window: Annotated[
        int | None, Option(min=1, help="Tokens of a text at a time. Default: the trained length.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="Take only this many from the start of each text.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, help="Take only this many examples of each task, or documents of a text."),
    ] = None,
    few_shot: Annotated[
        int | None,
        Option(min=0, help="Solved examples before each question. Default: the task's own."),
    ] = None,
    tp: Annotated[int, Option(min=1, help="Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, Option(min=1, help="Pipeline stages.")] = 1,
    dp: Annotated[
        int | None,
        Option(min=1, help="Replicas that share the work. Default 1, or all a launcher started."),
    ] = None,
    dtype: Annotated[
        str, Option(metavar="auto|fp32|bf16|fp16", help="auto: fp32 on a CPU, else 16-bit.")
    ] = "auto",
    quantize: Annotated[
        str | None, Option(metavar="int8|int4", help="Hold the layers' weights in this form.")
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="cuda is also HIP.")] = "auto",
    tokenizer: TokenizerOption = None,
    heads: HeadsOption = None,
    text_key: Annotated[
        str | None,
        Option("--text-key", "--json-keys", metavar="KEY", help="The column. Default: text."),
    ] = None,
    file_format: Annotated[
        str | None,
        Option("--format", metavar="text|jsonl|json|csv|tsv", help="Default: detected."),
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Such as gb18030. Default: UTF-8.")
    ] = None,
    quoting: Annotated[
        str | None, Option(metavar="csv|none", help="Whether quotes enclose a table's fields.")
    ] = None,
    members: Annotated[
        str | None, Option(metavar="GLOB", help="The files to read in an archive. Default: all.")
    ] = None,
    skip_bad_records: Annotated[
        bool, Option("--skip-bad-records", help="Count and leave out, instead of stopping.")
    ] = False,
    chat: Annotated[
        bool, Option("--chat", help="Texts are conversations, and tasks use the chat template.")
    ] = False,
    data_dir: DataDir = Path("data"),
) -> None:
    """Score a model: its loss, perplexity and bits per byte on texts, and its results on tasks."""
    from snakelm.config import InferenceConfig, TrainConfig
    from snakelm.config.section import validate
    from snakelm.core.ranks import current_rank
    from snakelm.data.markers import sole_writer
    from snakelm.data.store import DataStore
    from snakelm.evaluate.harness import prepare_task, score_task
    from snakelm.evaluate.job import evaluate as evaluate_models
    from snakelm.evaluate.sources import name_of, open_text
    from snakelm.evaluate.tasks import Task

    if not (text or task):
        raise UserError("give --text FILES, or --task NAME")
    layout = {"tensor": tp, "pipeline": pp, "dtype": dtype, "quantize": quantize}
    settings = validate(InferenceConfig, layout, "snakelm evaluate")
    device = validate(TrainConfig, {"device": device}, "snakelm evaluate").device
    keys = {
        "text_key": text_key,
        "format": file_format,
        "encoding": encoding,
        "quoting": quoting,
        "members": members,
        "bad_records": "skip" if skip_bad_records else None,
        "chat": chat or None,
    }
    reading = {key: value for key, value in keys.items() if value is not None}
    names = (name for each in task or () for name in each.split(_JOINT))
    tasks = {name: Task(name, few_shot, limit, chat) for name in names}
    for each in tasks.values():
        each.check()
    store, texts, prepared = DataStore(data_dir), {}, {}
    with tempfile.TemporaryDirectory(prefix="snakelm-files-") as scratch:
        for number, sources in enumerate((each.split(_JOINT) for each in text or ()), 1):
            name = name_of(sources)
            name += f" ({number})" if name in texts else ""
            whole = open_text(sources, reading, store, Path(scratch, str(number)))
            texts[name] = replace(whole, max_tokens=max_tokens, max_documents=limit)
        for name, each in tasks.items():
            with sole_writer(each.folder(data_dir)):  # under torchrun, every rank comes here
                prepared[name] = prepare_task(each, data_dir)
        (found,) = evaluate_models(
            [model],
            texts,
            prepared,
            settings,
            replicas=dp,
            window=window,
            tokenizer=tokenizer,
            heads=heads,
            device=device,
        )
    if current_rank().index > 0:
        return
    for name, answers in found.answers.items():
        found.tasks += score_task(tasks[name], data_dir, answers)
    print(_as_json(found) if as_json else _as_text(found))


def _as_json(found: "Evaluation") -> str:
    values = found.model_dump()
    only = next(iter(values["texts"].values())) if len(found.texts) == 1 else {}
    return json.dumps({"version": 1, **only, **values}, indent=2, allow_nan=False)


def _as_text(found: "Evaluation") -> str:
    rows = [["", "metric", "value", "standard error", "chance", "examples"]]
    for score in found.scores:
        figures = (score.value, score.standard_error, score.chance)
        written = ("-" if each is None else _figure(each) for each in figures)
        name = score.name + (f" ({score.prompting})" if score.prompting else "")
        rows.append([name, score.metric, *written, f"{score.examples:,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if at < 2 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    lines += [""] if found.texts else []
    for name, text in found.texts.items():
        part = "" if text.is_whole else " from its start"
        lines.append(
            f"{name}: {text.tokens:,} tokens{part}, in windows of up to {text.window:,}. "
            f"Scored: {text.scored}."
        )
    return "\n".join(lines)


def _figure(value: float) -> str:
    return (
        f"{value:,.4f}" if abs(value) < 1e3 else f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
    )
