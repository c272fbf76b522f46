"""Numbers and verdicts in words, the same on the page and in the terminal."""

from collections.abc import Callable, Sequence

from snakelm.evaluate.record import RunScore
from snakelm.report.schema import EvaluationMetrics, Metrics, ModelMetrics, TrainMetrics

Rows = list[tuple[str, str]]  # for the terminal: a label, which may be empty, and its text

_COUNTS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_SIZES = ((40, "TiB"), (30, "GiB"))
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def figure(value: float | None) -> str:
    """Three significant digits, or the whole number if that has more."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def whole(value: int | None) -> str:
    return "n/a" if value is None else f"{value:,}"


def rounded(value: int) -> str:
    """As in `13.1B`."""
    size, suffix = next(((s, p) for s, p in _COUNTS if value >= s), (1, ""))
    return f"{figure(value / size)}{suffix}"


def parameters(model: ModelMetrics, words: Callable[[int], str] = whole) -> str:
    """As in `30.5B parameters (3.35B active)`."""
    total, active = model.parameters or 0, model.active_parameters
    sparse = f" ({words(active)} active)" if active and active < total else ""
    return f"{words(total)} parameters{sparse}"


def numbered(noun: str, numbers: Sequence[int], most: int = 8) -> str:
    """As in `layers 0, 2 and 5`."""
    *first, last = map(str, numbers)
    if len(numbers) > most:
        first, last = first[: most - 1], f"{len(numbers) - most + 1} more"
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"


def score(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def score_name(key: str) -> str:
    """ROUGE-1, of `rouge1`."""
    return f"ROUGE-{key.removeprefix('rouge')}" if key.startswith("rouge") else key


def scored(value: float | None) -> str:
    """A figure of evaluation, from an accuracy's error to a perplexity."""
    if value is None:
        return "n/a"
    if abs(value) >= 1e9 or 0 < abs(value) < 5e-4:
        return f"{value:.1e}"
    return f"{value:.3f}" if abs(value) < 10 else f"{value:,.{1 if abs(value) < 1000 else 0}f}"


def with_error(score: RunScore) -> str:
    error = "" if score.standard_error is None else f" ± {scored(score.standard_error)}"
    return scored(score.value) + error


def metric_name(key: str) -> str:
    """The harness's stay as they are, so that they can be looked up."""
    return "bits per byte" if key == "bits_per_byte" else key


def loss(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def signed(share: float | None) -> str:
    return "n/a" if share is None else f"{share:+.0%}"


def scaled(value: float, unit: str) -> str:
    """As in `20.48 TFLOP/s`."""
    size, prefix = next(((s, p) for s, p in _PREFIXES if value >= s), (1, ""))
    return f"{value / size:.4g} {prefix}{unit}"


def memory(size: int | None) -> str:
    if size is None:
        return "n/a"
    power, unit = next(((p, u) for p, u in _SIZES if size >= 2**p), (20, "MiB"))
    return f"{figure(size / 2**power)} {unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    if seconds < 1:
        return f"{figure(seconds * 1000) if seconds >= 5e-6 else 0} ms"
    if seconds < 10:
        return f"{seconds:.2f} s"
    if seconds >= 3 * 86400:
        return f"{figure(seconds / 86400)} days"
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


def learning_verdict(train: TrainMetrics) -> str:
    if train.val_loss is None:
        return f"Training loss {loss(train.final_loss)}; there is no validation loss."
    if train.unigram_val_loss is None:
        return f"Validation loss {loss(train.val_loss)}."
    beats = "beats" if train.val_loss < train.unigram_val_loss else "does not beat"
    return (
        f"Validation loss {loss(train.val_loss)} {beats} counting unigrams "
        f"({loss(train.unigram_val_loss)})."
    )


def held_out_verdict(evaluation: EvaluationMetrics | None) -> str | None:
    if evaluation is None or evaluation.test_loss is None:
        return None
    return f"Test loss {with_error(evaluation.scores[0])}."


def scores_verdict(train: TrainMetrics) -> str | None:
    if not train.scores:
        return None
    scores = ", ".join(f"{score_name(key)} {score(value)}" for key, value in train.scores.items())
    target = {None: "", True: " The target was reached.", False: " The target was not reached."}
    return f"{scores}.{target[train.reached_target]}"


def mfu_sum(metrics: Metrics) -> str | None:
    """The arithmetic behind the MFU, if there is one."""
    model, device, train = metrics.model, metrics.device, metrics.train
    if not (train and train.mfu and device and device.peak_flops and model.flops_per_sample):
        return None
    return (
        f"{percent(train.mfu)} = {scaled(model.flops_per_sample, 'FLOP')} a sample "
        f"x {figure(train.p_core)} samples/s "
        f"/ ({device.count} x {scaled(device.peak_flops, 'FLOP/s')} in {device.precision})"
    )
