"""A plan and a search, for the terminal."""

import textwrap
from collections.abc import Sequence
from itertools import chain, repeat

from snakelm.plan.schema import (
    Choice,
    Footprint,
    InferencePlan,
    Plan,
    Search,
    TrainingPlan,
    as_yaml,
)

_WIDTH, _LABEL = 100, 13
_COLUMNS = {
    "data": "DP",
    "expert": "EP",
    "context": "CP",
    "tensor": "TP",
    "pipeline": "PP",
    "zero": "ZeRO",
}
_GUESSED = "Times are a guess until `snakelm doctor` or a run has measured this CPU."
_PART_NAMES = {"pipeline_idle": "pipeline bubble"}


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 / 10 else f"{size / 2**20:,.1f} MiB"


def gigabytes(size: float) -> str:
    return f"{_figure(size / 1e9)} GB" if size >= 1e9 else f"{_figure(size / 1e6)} MB"


def describe_plan(plan: Plan) -> str:
    device, disk = plan.device, plan.disk
    verdict = "fits" if plan.fits else "DOES NOT FIT"
    memory = f" ({gib(device.memory_bytes)})" if device.memory_bytes else ""
    active = f" ({plan.active_parameters:,} active)" if plan.active_parameters else ""
    model = f"{plan.family}, {plan.parameters:,} parameters{active}"
    heading = f"{model}: {verdict} on {device.name}{memory}"
    sizes = [f"{name} {gigabytes(size)}" for name, size in disk.kinds.items()]
    sizes += [f"{name} of unknown size" for name in disk.unknown]
    blocks = [
        "\n".join([f"{heading}. Every figure is a prediction.", *_bullets(plan.problems)]),
        _training(plan.training) if plan.training else "",
        _inference(plan.inference),
        _rows(("Disk", f"{gigabytes(disk.peak_bytes)} at the most: {', '.join(sizes)}")),
        "\n".join(["Advice", *_bullets(plan.advice)]) if plan.advice else "",
        "\n".join(["Assumptions", *_bullets(plan.assumptions)]),
    ]
    return "\n\n".join(filter(None, blocks))


def _training(plan: TrainingPlan) -> str:
    layers = plan.stage_layers
    stages = f"; stages of {', '.join(map(str, layers))} layers" if len(layers) > 1 else ""
    parts = [
        (_PART_NAMES.get(name, name), _duration(seconds), f"{seconds / plan.step_seconds:.0%}")
        for name, seconds in plan.step_parts
        if seconds
    ]
    finish = "when its epochs end, which depends on the corpus"
    if plan.seconds_to_finish:
        finish = f"in {_duration(plan.seconds_to_finish)}, after {plan.steps:,} steps"
    return _rows(
        (
            "Training",
            f"{plan.layout}, on {_place(plan)}; {plan.precision}, {plan.attention} attention; "
            f"{plan.micro_batches} micro-batch(es) of {plan.micro_batch_size}{stages}",
        ),
        *_memory(plan.memory, has_stages=len(layers) > 1),
        ("  Step", _duration(plan.step_seconds)),
        *(("", line) for line in _table(parts, indent=2)),
        *zip(chain(["  Calibrated"], repeat("")), describe_corrections(plan), strict=False),
        *([("", _GUESSED)] if plan.is_guess else []),
        (
            "  Speed",
            f"{_figure(plan.samples_per_second)} samples/s, {plan.tokens_per_second:,.0f} "
            f"tokens/s, MFU {plan.mfu:.1%}" + f", HFU {plan.hfu:.1%}" * (plan.hfu > plan.mfu),
        ),
        ("  Finishes", finish),
    )


def describe_corrections(plan: TrainingPlan) -> list[str]:
    """A line for each, as in `compute x 1.21, from results/a (80%) and results/b (15%)`."""
    return [
        f"{_PART_NAMES.get(each.part, each.part)} x {_figure(each.factor)}, from "
        + " and ".join(f"{run.name} ({run.weight:.0%})" for run in each.runs)
        for each in plan.corrections
    ]


def _inference(plan: InferencePlan) -> str:
    weights = f" with {plan.quantize} weights" if plan.quantize else ""
    return _rows(
        (
            "Generation",
            f"{plan.layout}, on {_place(plan)}; {plan.dtype}{weights}; {plan.prompts} prompt(s) "
            f"of up to {plan.prompt_tokens:,} tokens, and {plan.new_tokens:,} new ones",
        ),
        *_memory(plan.memory, has_stages=not plan.layout.endswith("PP 1")),
    )


def _memory(memory: Footprint, has_stages: bool) -> list[tuple[str, str]]:
    kinds = {**memory.kinds, "allowance": memory.allowance_bytes}
    rows = [(name.replace("_", " "), gib(size)) for name, size in kinds.items() if size]
    where = f" at the fullest place in the pipeline, {memory.stage}" if has_stages else ""
    total = f"{gib(sum(kinds.values()))} on a device{where}"
    return [("  Memory", total), *(("", line) for line in _table(rows, indent=2))]


def describe_search(found: Search) -> str:
    if not found.tried:
        return (
            f"No layout uses exactly {found.devices} device(s): DP must divide the global batch, "
            "CP x TP the heads, PP needs a layer for each stage, and each layout of a sweep must "
            "hold whole replicas. Try another number."
        )
    if not found.choices:
        return (
            f"None of the {found.tried:,} settings tried for {found.devices} device(s) fits. It "
            "takes more devices, larger ones or a smaller model."
        )
    rows = [{"": str(n)} | _cells(choice) for n, choice in enumerate(found.choices, 1)]
    best = found.choices[0]
    pasted = [
        f"  {section}: {{{', '.join(f'{k}: {as_yaml(v)}' for k, v in values.items())}}}"
        for section, values in best.settings.items()
    ]
    order = "fastest that fits, for each layout and schedule" if best.training else "ones that fit"
    runs = (name for each in found.choices if each.training for name in each.training.timed_runs)
    timed = ", ".join(dict.fromkeys(runs))
    return "\n".join(
        [
            f"Of {found.tried:,} settings tried for {found.devices} device(s), the {order}:",
            "",
            *_table([list(rows[0]), *(list(row.values()) for row in rows)]),
            *_bullets([f"Calibrated on {timed}.", *found.notes] if timed else found.notes),
            "",
            "For the first, change these keys in the run file:",
            *pasted,
            "or give them on the command line:",
            f"  --set {' '.join(best.overrides)}",
        ]
    )


def _cells(choice: Choice) -> dict[str, str]:
    plan = choice.training or choice.inference
    assert plan is not None
    memory = gib(plan.memory.peak_bytes + plan.memory.allowance_bytes)
    if isinstance(plan, InferencePlan):
        return {
            "layout": plan.layout,
            "weights": plan.quantize or plan.dtype,
            "memory": memory,
        }
    layout, train = choice.settings["parallel"], choice.settings["train"]
    schedule = f"{layout['schedule']} {layout.get('interleave', '')}".strip()
    return {name: str(layout[key]) for key, name in _COLUMNS.items() if key in layout} | {
        "micro": str(plan.micro_batch_size),
        "schedule": "-" if layout["pipeline"] == 1 else schedule,
        "sequence": "yes" if layout["sequence"] else "-",
        "recompute": "yes" if train["recompute"] else "-",
        "memory": memory,
        "bubble": f"{plan.step_parts.pipeline_idle / plan.step_seconds:.0%}",
        "samples/s": _figure(plan.samples_per_second),
        "MFU": f"{plan.mfu:.1%}",
    }


def _place(plan: TrainingPlan | InferencePlan) -> str:
    return f"{plan.devices} device(s)" + f" in {plan.nodes} nodes" * (plan.nodes > 1)


def _rows(*rows: tuple[str, str]) -> str:
    return "\n".join(_wrapped(text, label.ljust(_LABEL)) for label, text in rows)


def _bullets(sentences: Sequence[str]) -> list[str]:
    return [_wrapped(sentence, "  - ") for sentence in sentences]


def _wrapped(text: str, start: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _table(rows: Sequence[Sequence[str]], indent: int = 0) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([" " * indent + name.ljust(first), *map(str.rjust, cells, widths)])
        for name, *cells in rows
    ]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    for unit, size, start in (("days", 86400, 2), ("hours", 3600, 2), ("minutes", 60, 2)):
        if seconds >= start * size:
            return f"{_figure(seconds / size)} {unit}"
    return f"{_figure(seconds)} s" if seconds >= 1 else f"{_figure(1000 * seconds)} ms"
