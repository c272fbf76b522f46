"""The MFU of a throughput that was measured anywhere. Imports no torch."""

from pydantic import BaseModel

from snakelm.config import Precision, RunConfig
from snakelm.config.section import suggest
from snakelm.core.errors import UserError
from snakelm.hardware.card import Card
from snakelm.hardware.mfu import Hardware, Peak, find_peak, flop_rule, utilisation
from snakelm.hardware.precision import training_precision
from snakelm.hardware.table import DeviceSpec, find_device, read_devices
from snakelm.models import Architecture, may_overflow_fp16


class Divisor(BaseModel):
    device: str | None
    devices: int
    precision: Precision | None
    peak_flops: float  # of one device
    peak_source: str


class Utilisation(Divisor):
    """What `snakelm mfu --json` prints."""

    schema_version: int = 1
    mfu: float
    hfu: float
    mfu_causal: float
    mfu_6n: float
    samples_per_second: float
    tokens_per_second: float
    family: str
    parameters: int
    active_parameters: int
    flops_per_sample: int
    hardware_flops_per_sample: int
    flops_per_sample_causal: int
    flops_per_sample_6n: int
    flop_rule: str
    notes: list[str]
    mfu_problem: str | None


def choose_divisor(
    run: RunConfig,
    devices: int,
    name: str | None,
    precision: Precision | None,
    peak_tflops: float | None,
) -> Divisor:
    """The peak as given, or else the table's. The precision defaults to what the run would use."""
    known = find_device(name) if name else None
    if precision is None and run.train.precision != "auto":
        precision = run.train.precision
    if peak_tflops:
        peak = Peak(peak_tflops * 1e12, "given by --peak-tflops", measured=False)
    elif name is None:
        raise UserError("name the device with --device, or give its peak with --peak-tflops")
    elif known is None:
        names = [each for device in read_devices() for each in (device.name, *device.names)]
        raise UserError(
            f"--device: {name} is not in config/devices.yaml. {suggest(name, names)} "
            "For another device, add an entry or give --peak-tflops."
        )
    else:
        precision = precision or training_precision("auto", Card(name), may_overflow_fp16(run))
        if not (found := find_peak(Hardware(name, precision, devices))):
            lack = f"{known.name} has no {precision} peak in config/devices.yaml"
            if not known.tflops:
                raise UserError(f"{lack}. Give one with --peak-tflops.")
            raise UserError(
                f"{lack}, only {', '.join(known.tflops)}. Give the --precision that really ran, "
                "or --peak-tflops."
            )
        peak = found
    return Divisor(
        device=known.name if known else name,
        devices=devices,
        precision=precision,
        peak_flops=peak.flops_per_rank,
        peak_source=peak.source,
    )


def assess(
    model: Architecture, recompute: bool, samples_per_second: float, divisor: Divisor
) -> Utilisation:
    peak = Peak(divisor.peak_flops, divisor.peak_source, measured=False)
    hardware_flops = model.hardware_flops_per_sample(recompute)

    def share(flops_per_sample: int) -> float:
        return utilisation(flops_per_sample, samples_per_second, divisor.devices, peak)

    mfu, hfu = share(model.flops_per_sample), share(hardware_flops)
    problem = None
    if hfu > 1:
        problem = (
            f"an {'MFU' if mfu > 1 else 'HFU'} of {mfu if mfu > 1 else hfu:.1%} is impossible, so "
            "its basis is in error. Check the number of devices, the precision that really ran and "
            "its peak, the model's size, and the unit of the throughput."
        )
    return Utilisation(
        **divisor.model_dump(),
        mfu=mfu,
        hfu=hfu,
        mfu_causal=share(model.flops_per_sample_causal),
        mfu_6n=share(model.flops_per_sample_6n),
        samples_per_second=samples_per_second,
        tokens_per_second=samples_per_second * model.tokens_per_sample,
        family=model.config.family,
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        flops_per_sample=model.flops_per_sample,
        hardware_flops_per_sample=hardware_flops,
        flops_per_sample_causal=model.flops_per_sample_causal,
        flops_per_sample_6n=model.flops_per_sample_6n,
        flop_rule=flop_rule(bool(model.spec.experts)),
        notes=_tf32_note(find_device(divisor.device or ""), divisor, mfu),
        mfu_problem=problem,
    )


def _tf32_note(device: DeviceSpec | None, divisor: Divisor, mfu: float) -> list[str]:
    if not (device and divisor.precision == "fp32" and (tf32 := device.peak_flops("tf32"))):
        return []
    return [
        f"{device.name} multiplies fp32 tensors in tf32 where that is switched on, as it is in "
        f"some vendors' images. If it was, the MFU is {mfu * divisor.peak_flops / tf32:.2%}: "
        "give --precision tf32."
    ]


def describe(result: Utilisation) -> str:
    """For the terminal."""
    size, counted = f"{result.parameters:,} parameters", "parameters"
    if result.active_parameters < result.parameters:
        size, counted = f"{size} ({result.active_parameters:,} active)", "active parameters"
    figures = [
        ("MFU", result.mfu, result.flops_per_sample, "exact"),
        ("HFU", result.hfu, result.hardware_flops_per_sample, "with any activation checkpointing"),
        (
            "Causal-halved",
            result.mfu_causal,
            result.flops_per_sample_causal,
            "without masked scores",
        ),
        ("6N", result.mfu_6n, result.flops_per_sample_6n, f"6 x {counted} x input length"),
    ]
    width = max(len(f"{flops:,}") for _, _, flops, _ in figures)
    rows = {
        name: f"{share:7.2%}  {flops:{width},} FLOPs a sample, {rule}"
        for name, share, flops, rule in figures
    }
    arithmetic = f" in {result.precision}" if result.precision else ""
    basis = {
        "Model": f"{result.family}, {size}",
        "Throughput": f"{result.samples_per_second:,.6g} samples/s, "
        f"{result.tokens_per_second:,.0f} tokens/s with padding",
        "Peak": f"{result.devices} x {result.peak_flops / 1e12:g} TFLOP/s "
        f"({result.device or 'a device'}{arithmetic})",
        "Peak's source": result.peak_source,
        "FLOP rule": result.flop_rule,
    }
    blocks = ["\n".join(f"{k:15}{text}" for k, text in block.items()) for block in (rows, basis)]
    return "\n\n".join([*blocks, *result.notes])
