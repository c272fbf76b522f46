"""Findings about the MFU itself: whether its peak is sound, and whether it lies in the band."""

from snakelm.report.evidence import BAND, MEASURE_ALONE, SHARING, Evidence
from snakelm.report.schema import Finding, Severity
from snakelm.report.wording import percent, scaled

CEILING_OVER_PEAK = 1.1  # a boosted clock explains a few percent
PEAK_OVER_CEILING = 3.0


def check_peak(evidence: Evidence) -> Finding | None:
    device, mfu = evidence.device, evidence.train.mfu
    subject = f"{device.precision} peak of {device.name}"
    remedy = f"Set tflops.{device.precision} for this device in config/devices.yaml."
    peak, ceiling = device.peak_flops, device.ceiling_flops
    if peak is None or mfu is None:
        return Finding(
            kind="no_peak",
            title="There is no peak to measure against",
            evidence=f"The {subject} is neither in the device table nor in the GEMM profile.",
            remedy=remedy,
        )
    facts = f"The {subject} is taken as {scaled(peak, 'FLOP/s')}"
    if ceiling and not device.peak_measured:
        facts += f", and the GEMM profile measured {scaled(ceiling, 'FLOP/s')}"
    severity: Severity = "error"
    if mfu > 1:
        title = f"An MFU of {percent(mfu)} is impossible: the peak is too low"
        facts += f". Training itself did {scaled(mfu * peak, 'FLOP/s')} on each rank"
        if device.peak_measured:
            remedy += " Or delete gemm/profile.json, and run again on an idle machine."
    elif ceiling and ceiling > CEILING_OVER_PEAK * peak:
        title = "The peak is too low, so the MFU is too high"
    elif ceiling and peak > PEAK_OVER_CEILING * ceiling:
        severity, title = "warning", "The peak looks too high, and the MFU too low"
        remedy += (
            " Makers often quote the figure with sparsity, or for other arithmetic. If the peak "
            "is right, the device was throttled or shared while it was profiled."
        )
    else:
        return None
    return Finding(
        kind="wrong_peak", severity=severity, title=title, evidence=f"{facts}.", remedy=remedy
    )


def check_band(evidence: Evidence) -> Finding | None:
    """The band's top is for a maker's peak. Healthy training comes nearer to a measured ceiling."""
    mfu, band, caveat = evidence.train.mfu, evidence.band_words, evidence.band_caveat
    top = 1 if evidence.device.peak_measured else BAND[1]
    if mfu is None or BAND[0] <= mfu <= top:
        return None
    if mfu > top:
        causal = evidence.train.mfu_causal
        halved = f" With causal attention halved it is {percent(causal)}." if causal else ""
        return Finding(
            kind="outside_band",
            severity="note",
            title="The MFU is above the usual band",
            evidence=f"{percent(mfu)} is above {band}.{caveat}{halved}",
            remedy="Check the peak in config/devices.yaml before quoting this figure.",
        )
    culprit, proof = evidence.cause() or ("", evidence.why_no_probe)
    larger = ["train.micro_batch_size", "model.hidden_size", "less parallel.tensor"]
    if evidence.setup.parallel.context > 1:
        larger.append("less parallel.context")
    if evidence.run.model.routed_experts:
        larger.append("more parallel.expert, which gathers an expert's tokens from more ranks")
    for_model = (
        f"Give the device larger matmuls ({', '.join(larger)}), and use its fastest "
        "train.precision and flash attention (train.attention: fused)."
    )
    for_loop = (
        f"Raise train.global_batch_size{evidence.for_a_new_batch}, which spreads the costs of a "
        "step. Turn train.recompute off if memory allows. measure.trace_steps shows the rest."
    )
    remedies = {
        "": "Train some more steps with measure.probe on, to tell the model from the loop.",
        "the model": for_model,
        "the loop": for_loop,
        SHARING: MEASURE_ALONE,
    }
    if evidence.is_probe_left_out:  # probing again is no remedy
        del remedies[""]
    because = "probably because" if culprit == SHARING else "because"
    return Finding(
        kind="outside_band",
        title="The MFU is low" + (f", {because} of {culprit}" if culprit else ""),
        evidence=f"{percent(mfu)} is below {band}.{caveat} {proof}",
        remedy=remedies.get(culprit, f"{for_model} {for_loop}"),
    )
