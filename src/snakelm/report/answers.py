"""The six questions that a reviewer asks of an MFU, each answered whatever the outcome."""

from snakelm.report.evidence import BAND_WORDS, SHARING, STEP_SPREAD, Evidence
from snakelm.report.history import FEWEST_STEPS_FOR_SPREAD
from snakelm.report.schema import Answer, Finding, FindingKind, Status, Topic
from snakelm.report.sweep import SweepMetrics, SweepRow
from snakelm.report.wording import figure, memory, percent, scaled

QUESTIONS: dict[Topic, str] = {
    "band": "Is the MFU between 20% and 60%?",
    "peak": "Is the peak that of the arithmetic that really ran?",
    "cause": "If it is low, is the model slow, or the loop around it?",
    "memory": "Is memory mostly unused, so that a larger batch would help?",
    "sharing": "Was the machine shared?",
    "scaling": "How does it scale?",
}
SCALING_EFFICIENCY = 0.8

_Reply = tuple[Status, str]
_Found = dict[FindingKind, Finding]


def answer_questions(
    evidence: Evidence | None, findings: list[Finding], sweep: SweepMetrics | None
) -> list[Answer]:
    """Without `evidence`, no step was timed."""
    found = {finding.kind: finding for finding in findings}
    untimed: _Reply = "not_measured", "No training step was timed."
    replies = [
        reply(evidence, found) if evidence else untimed
        for reply in (_band, _peak, _cause, _memory, _sharing)
    ]
    return [
        Answer(topic=topic, question=QUESTIONS[topic], status=status, answer=answer)
        for topic, (status, answer) in zip(QUESTIONS, [*replies, _scaling(sweep)], strict=True)
    ]


def _band(evidence: Evidence, found: _Found) -> _Reply:
    mfu, caveat = percent(evidence.train.mfu), evidence.band_caveat
    if "no_peak" in found:
        return "not_measured", "There is no MFU without a peak."
    if "wrong_peak" in found:
        return "attention", f"It reads {mfu}, but cannot be judged until the peak is right."
    if "outside_band" in found:
        side = "below" if evidence.is_below_band else "above"
        return "attention", f"No: {mfu} is {side} {evidence.band_words}.{caveat}"
    if evidence.device.peak_measured:
        return "fine", (
            f"That band is for a maker's peak. This is {mfu} of a measured ceiling, which is not "
            "low."
        )
    return "fine", f"Yes: {mfu} is within {BAND_WORDS}.{caveat}"


def _peak(evidence: Evidence, found: _Found) -> _Reply:
    device = evidence.device
    ran = f"Training ran in {device.precision}"
    if device.peak_flops is None:
        return "not_measured", f"{ran}. {found['no_peak'].evidence}"
    if wrong := found.get("wrong_peak"):
        return "attention", f"{wrong.title}. {wrong.evidence}"
    basis = f"Yes. {ran}, and {scaled(device.peak_flops, 'FLOP/s')} is"
    if device.peak_measured:
        return "fine", f"{basis} the fastest {device.precision} matmul timed on this device."
    check = "No GEMM profile of this device confirms it."
    if device.ceiling_flops:
        check = (
            f"The GEMM profile reached {percent(device.ceiling_flops / device.peak_flops)} of it."
        )
    return "fine", f"{basis} the device table's {device.precision} peak. {check}"


def _cause(evidence: Evidence, found: _Found) -> _Reply:
    loader = f" {found['slow_loader'].evidence}" if "slow_loader" in found else ""
    if evidence.train.probe is None:
        return "not_measured", evidence.why_no_probe + loader
    cause, words = evidence.cause(), evidence.probe_words() + loader
    if cause is None or "wrong_peak" in found:
        return "not_measured", f"Without a sound peak, neither can be called slow. {words}"
    if evidence.is_below_band:
        culprit = f"Probably neither, but {SHARING}" if cause[0] == SHARING else cause[0]
        return "attention", f"{culprit.capitalize()}. {words}"
    if loader:
        return "attention", f"The MFU is not low, but the loop waits for its data. {words}"
    return "fine", f"It is not low. {words}"


def _memory(evidence: Evidence, found: _Found) -> _Reply:
    used, tiny = evidence.train.memory, found.get("tiny_batch")
    if used is None:
        return "not_measured", "This run's events hold no memory figures."
    if spare := found.get("memory_to_spare"):
        return "attention", f"Yes. {spare.evidence} {(tiny or spare).remedy}"
    held = f"{memory(used.peak_bytes)} of its {memory(used.total_bytes)}"
    held = f"The fullest {used.basis} held {held} ({percent(used.share)})."
    if tiny:
        return "attention", f"{held} {tiny.title}. {tiny.remedy}"
    if evidence.on_cpu:
        return "fine", f"{held} On a CPU, spare memory is no reason for a larger batch."
    return "fine", f"No. {held}"


def _sharing(evidence: Evidence, found: _Found) -> _Reply:
    kinds = ("shared_cores", "unsteady_steps", "slow_rank")
    signs = [finding.evidence for finding in found.values() if finding.kind in kinds]
    if signs:
        return "attention", " ".join(["It may have been.", *signs])
    train = evidence.train
    if train.step_spread is None:
        return "not_measured", (
            f"That takes {FEWEST_STEPS_FOR_SPREAD} timed steps, and there were {train.timed_steps}."
        )
    ranks = ", and no rank lagged" if len(train.rank_seconds or []) > 1 else ""
    if train.step_spread >= STEP_SPREAD or evidence.overloaded_ranks():
        ranks = ", and the experts' load accounts for the slow steps and ranks"
    return "fine", (
        f"There is no sign of it: step times spread by {percent(train.step_spread)}{ranks}. "
        "A constant load on the same accelerator, memory or network would not show."
    )


def _scaling(sweep: SweepMetrics | None) -> _Reply:
    if sweep is None:
        return "not_measured", "This run has no sweep. List layouts in its `sweep` section."
    rows = [row for row in sweep.rows if row.scaling_efficiency and row.baseline != row.name]
    if not rows:
        return "not_measured", "The sweep measured no two layouts at the same batch size."
    words = "; ".join(
        f"{row.name} gives {figure(row.speedup)} times the throughput of {row.baseline}, an "
        f"efficiency of {percent(row.scaling_efficiency)}"
        for row in rows
    )
    hardware = {row.name: _hardware(row) for row in sweep.rows}
    scales = all(
        (row.speedup or 0) >= SCALING_EFFICIENCY * _hardware(row) / hardware[row.baseline or ""]
        for row in rows
    )
    return "fine" if scales else "attention", " ".join([f"{words}.", *sweep.notes])


def _hardware(row: SweepRow) -> int:
    """On CPUs, more ranks on a host bring no more of it."""
    return row.cpu_hosts or row.devices
