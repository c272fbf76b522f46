"""A run's plan: memory, time and disk together, with what they rest on."""

from pathlib import Path
from typing import Literal

from snakelm.checkpoint.sizing import architecture_of_run, known_context
from snakelm.config import RunConfig
from snakelm.data.store import DataStore
from snakelm.models import Architecture
from snakelm.plan.calibration import Calibration
from snakelm.plan.disk import disk_use
from snakelm.plan.holdings import stage_layers
from snakelm.plan.machine import Machine
from snakelm.plan.memory import Memory, inference_memory, prompt_bounds, training_memory
from snakelm.plan.routing import decoding_routing, training_routing
from snakelm.plan.schema import DiskPlan, Footprint, InferencePlan, Plan, TrainingPlan
from snakelm.plan.text import gib
from snakelm.plan.training import StepModel

_USUAL_PROMPT_TOKENS = 128
_NOTABLE_SHARE = 0.2  # of a step
_LEFT_OUT = (
    "Times leave out start-up, reading data, validation and checkpoints, and take the devices and "
    "the network to be the job's alone."
)
_CALIBRATED = (
    "The times from these rates are then corrected by how they held for the most similar real "
    "runs. `snakelm plan --uncalibrated` leaves that out."
)
_OVERLAP = (
    "Data-parallel traffic hides behind the pass beside it, except a pipeline's reduction. "
    "Tensor-parallel traffic hides behind nothing."
)


def plan_run(
    run: RunConfig,
    machine: Machine,
    store: DataStore | None = None,
    prompt_tokens: int | None = None,
) -> Plan:
    """`prompt_tokens` is the longest prompt's length. Otherwise a bound on it is taken."""
    architecture, machine = architecture_of_run(run, store), machine.holding(run)
    assumptions: list[str] = []
    if known_context(run, store or DataStore(Path("data"))) is None:
        assumptions.append(
            "The weights are not here yet, so their context is taken to be model.seq_length. "
            "If it is longer, set model.max_positions."
        )
    training = None
    if run.trains:
        calibration = Calibration(run, StepModel(run, architecture, machine))
        training = plan_training(run, calibration, assumptions)
        assumptions += [_CALIBRATED] if training.corrections else []
        assumptions += [*calibration.notes, _LEFT_OUT]
    inference = plan_inference(run, architecture, machine, prompt_tokens, assumptions)
    problems = _problems(run, machine, training, inference)
    memory, disk = (training or inference).memory, disk_use(run, architecture, store=store)
    if machine.device.memory_bytes is None:
        assumptions.append("Any size is taken to fit, since config/devices.yaml has no memory_gb.")
    return Plan(
        family=run.model.family,
        parameters=architecture.parameters,
        active_parameters=architecture.active_parameters if run.model.routed_experts else None,
        flops_per_sample=architecture.flops_per_sample,
        device=machine.device,
        peak_bytes_per_device=memory.peak_bytes + memory.allowance_bytes,
        fits=not problems,
        samples_per_second=training.samples_per_second if training else None,
        training=training,
        inference=inference,
        disk=DiskPlan(
            peak_bytes=disk.peak_bytes,
            kinds={item.name: item.peak_bytes for item in disk.items},
            unknown=disk.unknown,
        ),
        problems=problems,
        advice=_advice(run, training, machine) if training else [],
        assumptions=[*dict.fromkeys(assumptions), *machine.notes],
    )


def plan_training(
    run: RunConfig, calibration: Calibration, assumptions: list[str] | None = None
) -> TrainingPlan:
    model = calibration.model
    architecture, machine, layout = model.architecture, model.machine, run.parallel
    (parts, corrections), kind = calibration.parts(run), machine.device.type
    memory = training_memory(
        run, architecture, model.precision, model.attention, kind, model.is_grouped(run)
    )
    rate, peak = run.train.global_batch_size / parts.seconds, model.rates.peak_flops
    if not machine.has_peak(model.precision):  # the matmuls' rate, which faster steps disprove
        peak /= min([1, *(each.factor for each in corrections if each.part == "compute")])
    share_of_a_flop = rate / (layout.ranks * peak)
    steps = None if run.train.epochs else run.train.steps
    if assumptions is not None:
        overlap = [_OVERLAP] if layout.ranks > 1 and not machine.is_cpu else []
        assumptions += [*model.rates.assumptions, *overlap, memory.allowance]
        assumptions += training_routing(run, model, memory)
    return TrainingPlan(
        layout=str(layout),
        devices=layout.ranks,
        nodes=machine.nodes(layout.ranks, layout.tensor),
        precision=model.precision,
        attention=model.attention,
        micro_batch_size=run.micro_batch_size,
        micro_batches=run.micro_batches,
        stage_layers=[len(layers) for layers in stage_layers(architecture, layout.stages)],
        memory=_footprint(memory, machine, model.rates.sharers),
        step_seconds=parts.seconds,
        step_parts=parts,
        samples_per_second=rate,
        tokens_per_second=rate * architecture.tokens_per_sample,
        peak_flops=peak,
        mfu=architecture.flops_per_sample * share_of_a_flop,
        hfu=architecture.hardware_flops_per_sample(run.train.recompute) * share_of_a_flop,
        steps=steps,
        seconds_to_finish=steps and steps * parts.seconds,
        corrections=corrections,
        is_guess=machine.is_cpu
        and not (machine.has_peak(model.precision) or machine.diagnosis or corrections),
    )


def plan_inference(
    run: RunConfig,
    architecture: Architecture,
    machine: Machine,
    prompt_tokens: int | None = None,
    assumptions: list[str] | None = None,
) -> InferencePlan:
    """Its memory alone: no model of generation's speed has come near to what was measured."""
    settings, positions = run.inference, architecture.config.context_length
    precision = machine.inference_precision(run)
    sharers = machine.ranks_per_node(settings.ranks, settings.tensor) if machine.is_cpu else 1
    notes = []
    prompts, longest = prompt_bounds(settings, positions)
    file = settings.start_ids or settings.prompts_file
    if file and not Path(file).expanduser().is_file():
        prompts, longest = 1, min(_USUAL_PROMPT_TOKENS, positions // 2 + 1)
        notes.append(f"{file} is not there yet, so one prompt stands in for it.")
    length, new = min(prompt_tokens or longest, positions), settings.max_new_tokens
    if not run.model.has_encoder:
        new = max(1, min(new, positions - length))
    prompts = min(prompts, settings.batch_size)
    has_mask = architecture.spec.attention_features(positions).has_mask
    is_fused = machine.has_fused_attention(precision, has_mask)
    attention: Literal["fused", "plain"] = "fused" if is_fused else "plain"
    memory = inference_memory(
        run, architecture, precision, attention, machine.device.type, length, prompts
    )
    if assumptions is not None:
        notes += decoding_routing(architecture, prompts * settings.beams)
        own = [each for each in (*notes, memory.allowance) if each not in assumptions]
        assumptions += [f"For generation: {each}" if run.trains else each for each in own]
    return InferencePlan(
        layout=f"TP {settings.tensor} x PP {settings.pipeline}",
        devices=settings.ranks,
        nodes=machine.nodes(settings.ranks, settings.tensor),
        dtype=precision,
        quantize=settings.quantize,
        prompts=prompts,
        prompt_tokens=length,
        new_tokens=new,
        memory=_footprint(memory, machine, sharers),
    )


def _footprint(memory: Memory, machine: Machine, sharers: int) -> Footprint:
    """`sharers` ranks have the same memory, as those on a CPU host do."""
    total = machine.device.memory_bytes
    usable = None if total is None else max(0, total // sharers - memory.allowance_bytes)
    return Footprint(
        peak_bytes=memory.tensor_bytes,
        kinds=memory.kinds,
        allowance_bytes=memory.allowance_bytes,
        stage=memory.pipeline_rank,
        usable_bytes=usable,
        fits=usable is None or memory.tensor_bytes <= usable,
    )


def _problems(
    run: RunConfig, machine: Machine, training: TrainingPlan | None, inference: InferencePlan
) -> list[str]:
    device, problems = machine.device, []
    for what, key, part, tensor in (
        ("Training", "parallel", training, run.parallel.tensor),
        ("Generation", "inference", inference, run.inference.tensor),
    ):
        if part and tensor > (device.per_node or tensor):
            problems.append(
                f"{key}.tensor ({tensor}) must lie within one node, which has {device.per_node} "
                f"{device.name}."
            )
        if part and not part.memory.fits:
            needed = gib(part.memory.peak_bytes + part.memory.allowance_bytes)
            has = gib(device.memory_bytes or 0)
            room = (
                f"for each of {part.devices // part.nodes} rank(s), and their host has {has}"
                if machine.is_cpu
                else f"on a device, and one {device.name} has {has}"
            )
            problems.append(f"{what} with {part.layout} needs {needed} {room}.")
    return problems


def _advice(run: RunConfig, training: TrainingPlan, machine: Machine) -> list[str]:
    parts, advice = training.step_parts, []
    if (share := parts.pipeline_idle / training.step_seconds) > _NOTABLE_SHARE:
        advice.append(
            f"The pipeline bubble is {share:.0%} of a step, with {training.micro_batches} "
            f"micro-batch(es) for {len(training.stage_layers)} stages. A smaller "
            "train.micro_batch_size or parallel.schedule: interleaved would shorten that."
        )
    if (share := parts.communication / training.step_seconds) > _NOTABLE_SHARE:
        advice.append(
            f"Communication takes {share:.0%} of a step. Another layout, or a larger "
            "train.global_batch_size, may need less."
        )
    is_plain_unasked = training.attention == "plain" and run.train.attention == "auto"
    if is_plain_unasked and machine.has_fused_attention(training.precision, has_mask=False):
        advice.append(
            "This device's flash attention takes no mask, so attention is the slower plain kind. "
            "Sliding windows, data.chat, train.document_masks, GLM and T5 all need one."
        )
    return advice
