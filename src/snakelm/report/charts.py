"""The report's charts, as SVG to put inside the page."""

import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle, product

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator, StrMethodFormatter

from snakelm.evaluate.record import RunScore
from snakelm.report.history import History, Throughput
from snakelm.report.wording import metric_name, score_name

# Drawn in these, and then handed to the style sheet, which knows light from dark.
_COLOURS = {
    "#2563c9": "blue",
    "#d9640a": "orange",
    "#12886b": "green",
    "#8b52c9": "violet",
    "#66707c": "soft",
    "#e6e9ed": "line",
}
_BLUE, _ORANGE, _GREEN, _VIOLET, _GREY, _LINE = _COLOURS
_LOOKS = list(product(("solid", "dashed", "dotted"), (_BLUE, _ORANGE, _GREEN, _VIOLET, _GREY)))
MOST_CURVES = len(_LOOKS)
_INCHES = (5.2, 3.0)  # half of a wide page, or all of a phone's
_MOST_POINTS = 600
_MOST_MARKERS = 40
_LONGEST_NAME = 40
_STYLE = {
    "svg.fonttype": "none",  # real text: smaller, and it can be searched
    "text.parse_math": False,
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
    "axes.formatter.useoffset": False,
    "axes.spines.left": False,
    "ytick.left": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _LINE,
    "legend.frameon": False,
}


def loss_chart(history: History, unigram_loss: float | None, changed_at: Sequence[int]) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("loss, nats a token")
        _plot_steps(axes, {n: step.loss for n, step in history.steps.items()}, "training")
        if history.val_losses:
            _plot_steps(axes, history.val_losses, "validation", _ORANGE, marker="o")
        if unigram_loss is not None:
            axes.axhline(unigram_loss, color=_GREY, linestyle="--", lw=1, label="unigrams")
        for step in changed_at:
            label = "new settings" if step == changed_at[0] else None
            axes.axvline(step - 0.5, color=_VIOLET, linestyle=":", lw=1, label=label)
        return _svg(axes)


def overlay_chart(label: str, curves: Mapping[str, Mapping[int, float]]) -> str:
    """A run's place in `curves` gives its look, so that it is the same in each chart."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes(label)
        for (name, values), (dashes, colour) in zip(curves.items(), _LOOKS, strict=False):
            if values:  # matplotlib's legend leaves out a name that starts with "_"
                _plot_steps(axes, values, f" {name}", colour).set(linestyle=dashes)
        return _svg(axes, legend_columns=2 if max(map(len, curves)) > 12 else 3)


def scores_chart(history: History) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("score on validation pairs")
        names = dict.fromkeys(name for scores in history.scores.values() for name in scores)
        for name, colour in zip(names, cycle((_BLUE, _ORANGE, _GREEN, _VIOLET))):
            values = {step: each[name] for step, each in history.scores.items() if name in each}
            _plot_steps(axes, values, score_name(name), colour, marker="o")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return _svg(axes)


def routing_chart(history: History) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("times the even share")
        for name, label, colour in (
            ("max_expert_load", "busiest expert", _ORANGE),
            ("max_rank_load", "busiest rank", _VIOLET),
            ("balance_loss", "balancing loss", _BLUE),
        ):
            if values := history.routing(name):
                _plot_steps(axes, values, label, colour)
        axes.axhline(1, color=_GREY, linestyle="--", lw=1, label="even")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return _svg(axes, legend_columns=4 if len(history.steps) <= _MOST_POINTS else 2)


def evaluation_chart(curve: Sequence[RunScore]) -> str:
    """One score, by the steps of training."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        last = curve[-1]
        axes = _new_axes(metric_name(last.metric))
        steps, values = [each.step or 0 for each in curve], [each.value for each in curve]
        errors = [each.standard_error or 0 for each in curve]
        name = last.name if len(last.name) <= _LONGEST_NAME else f"{last.name[:_LONGEST_NAME]}…"
        _plot_steps(axes, dict(zip(steps, values, strict=True)), f" {name}", marker="o")
        axes.errorbar(steps, values, errors, fmt="none", ecolor=_BLUE, elinewidth=1, capsize=2)
        if last.metric.endswith("perplexity") and min(values) > 0:  # at step 0 it dwarfs the rest
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axes.yaxis.set_minor_formatter(LogFormatter())
        if last.chance is not None and (last.higher_is_better or last.chance < 1.5 * max(values)):
            axes.axhline(last.chance, color=_GREY, linestyle="--", lw=1, label="chance")
        return _svg(axes)


def throughput_chart(history: History, speed: Throughput) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("samples/s")
        rates = {
            number: step.setup.global_batch_size / (step.data_seconds + step.compute_seconds)
            for number, step in history.steps.items()
        }
        _plot_steps(axes, rates, "each step")
        axes.axhline(speed.p_train, color=_GREY, linestyle="--", lw=1, label="p_train")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return _svg(axes)


def _new_axes(label: str) -> Axes:
    axes = Figure(figsize=_INCHES, layout="constrained").subplots()
    axes.set(xlabel="step", ylabel=label)
    axes.xaxis.set_major_locator(
        MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10])
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return axes


def _plot_steps(
    axes: Axes, values: Mapping[int, float], label: str, colour: str = _BLUE, marker: str = "."
) -> Line2D:
    """Long runs are averaged over groups of steps, so that the page stays small."""
    steps = sorted(values)
    size = math.ceil(len(steps) / _MOST_POINTS)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    (line,) = axes.plot(
        [sum(group) / len(group) for group in groups],
        [_mean([values[step] for step in group]) for group in groups],
        color=colour,
        lw=1.3,
        markersize=4.5,
        marker=marker if len(groups) <= _MOST_MARKERS else None,
        label=label if size == 1 else f"{label}, mean of {size:,}",
    )
    return line


def _mean(values: list[float]) -> float:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else math.nan


def _svg(axes: Axes, legend_columns: int = 4) -> str:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.legend(
        loc="outside upper right",
        ncols=legend_columns,
        fontsize=9,
        handlelength=1.2,
        columnspacing=1,
    )
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = text.getvalue()[text.getvalue().index("<svg") :]
    return re.sub(rf"(?<=: )({'|'.join(_COLOURS)})", lambda c: f"var(--{_COLOURS[c[0]]})", svg)
