"""The report's charts, as SVG to put inside the page."""

import io
import math
from collections.abc import Mapping

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from snakelm.report.history import History, Throughput

_BLUE, _ORANGE, _GREY = "#2563c9", "#d9640a", "#66707c"
_MOST_POINTS = 600
_MOST_MARKERS = 40
_STYLE = {
    "svg.fonttype": "none",  # real text: smaller, and it can be searched
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}


def loss_chart(history: History, unigram_loss: float | None) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("loss, nats a token", height=3.4)
        _plot_steps(axes, {n: step.loss for n, step in history.steps.items()}, "training")
        if history.val_losses:
            steps, losses = zip(*sorted(history.val_losses.items()), strict=True)
            marker = "o" if len(steps) <= _MOST_MARKERS else None
            axes.plot(steps, losses, color=_ORANGE, marker=marker, label="validation")
        if unigram_loss is not None:
            axes.axhline(unigram_loss, color=_GREY, linestyle="--", lw=1, label="counting unigrams")
        return _svg(axes)


def throughput_chart(history: History, speed: Throughput) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _new_axes("samples/s", height=2.4)
        rates = {
            number: step.setup.global_batch_size / (step.data_seconds + step.compute_seconds)
            for number, step in history.steps.items()
        }
        _plot_steps(axes, rates, "each step")
        axes.axhline(speed.p_train, color=_GREY, linestyle="--", lw=1, label="p_train")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return _svg(axes)


def _new_axes(label: str, height: float) -> Axes:
    axes = Figure(figsize=(9.2, height), layout="constrained").subplots()
    axes.set(xlabel="step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return axes


def _plot_steps(axes: Axes, values: Mapping[int, float], label: str) -> None:
    """Long runs are averaged over groups of steps, so that the page stays small."""
    steps = sorted(values)
    size = math.ceil(len(steps) / _MOST_POINTS)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    axes.plot(
        [sum(group) / len(group) for group in groups],
        [_mean([values[step] for step in group]) for group in groups],
        color=_BLUE,
        lw=1.3,
        marker="." if len(groups) <= _MOST_MARKERS else None,
        label=label if size == 1 else f"{label}, mean of {size:,}",
    )


def _mean(values: list[float]) -> float:
    finite = list(filter(math.isfinite, values))
    return sum(finite) / len(finite) if finite else math.nan


def _svg(axes: Axes) -> str:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    figure = axes.figure
    assert isinstance(figure, Figure)
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]
