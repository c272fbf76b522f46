"""Why a training is slow, and what to change. docs/reference/measuring.md lists the rules."""

import math
from statistics import median
from typing import get_args

from snakelm.report.evidence import (
    BAND,
    CORE_WAIT_SHARE,
    MEASURE_ALONE,
    Evidence,
    milliseconds,
)
from snakelm.report.expert_findings import check_routers, check_waiting
from snakelm.report.experts import EXPERT_SLOWNESS
from snakelm.report.mfu_findings import check_band, check_peak
from snakelm.report.schema import Finding, Severity
from snakelm.report.wording import figure, memory, percent

LOADER_SHARE = 0.1
OPTIMIZER_SHARE = 0.3
WAITING_SHARE = 0.2  # for communication, and for the pipeline bubble
CHECKPOINT_SHARE = 0.1
PADDING_SHARE = 0.2
MEMORY_SHARE = 0.5
FEWEST_TOKENS = {"cpu": 128, "accelerator": 2048}  # in a micro-batch
_MOST_RANKS_NAMED = 8


def find_all(evidence: Evidence) -> list[Finding]:
    """The gravest first."""
    basis, straggler = check_peak(evidence), _slow_rank(evidence)
    uneven = check_waiting(evidence)
    # Waiting for a rank that lags looks like either of these.
    waiting = [_pipeline_bubble(evidence), _communication(evidence, beside_load=bool(uneven))]
    findings = [
        check_routers(evidence),
        basis or check_band(evidence),  # without a sound peak, the band means nothing
        _slow_loader(evidence),
        straggler,
        uneven,
        _tiny_batch(evidence),
        *([] if straggler or evidence.overloaded_ranks() else waiting),
        _shared_cores(evidence),
        _unsteady_steps(evidence),
        _slow_checkpoints(evidence),
        _padding(evidence),
        _memory_to_spare(evidence),
    ]
    return sorted(filter(None, findings), key=lambda f: get_args(Severity).index(f.severity))


def _spent(evidence: Evidence, part: str) -> str:
    return evidence.spent(evidence.share(part))


def _slow_loader(evidence: Evidence) -> Finding | None:
    if evidence.share("data") < LOADER_SHARE:
        return None
    data = evidence.run.data
    setting = "data.prefix" if data and data.prefix else "SNAKELM_DATA_DIR"
    return Finding(
        kind="slow_loader",
        title="Training waits for its data",
        evidence=f"Fetching samples takes {_spent(evidence, 'data')}. The MFU leaves that time "
        "out, and p_train has it.",
        remedy=f"Keep the token files on a local or faster disk, and point {setting} there.",
    )


def _slow_rank(evidence: Evidence) -> Finding | None:
    if not (slow := evidence.slow_ranks()):
        return None
    named = slow[:_MOST_RANKS_NAMED]
    facts = "; ".join(
        f"rank {each.rank} on {each.host} works {milliseconds(each.seconds)}, where others need "
        f"{milliseconds(each.usual_seconds)}"
        for each in named
    )
    hosts = ",".join(dict.fromkeys(each.host for each in named))
    others = f", and so are {len(slow) - 1} more" if len(slow) > 1 else ""
    return Finding(
        kind="slow_rank",
        title=f"Rank {slow[0].rank} is slow{others}",
        evidence=f"In a step, {facts}. All ranks wait for the slowest.",
        remedy=f"Run `snakelm doctor` on {hosts}, and look for another job or a throttled device. "
        "To avoid a node, list it under `exclude` in config/site.yaml.",
    )


def _tiny_batch(evidence: Evidence) -> Finding | None:
    setup, context = evidence.setup, evidence.setup.parallel.context
    length = math.ceil((evidence.model.tokens_per_sample or 1) / context)
    tokens = setup.micro_batch_size * length
    fewest = FEWEST_TOKENS["cpu" if evidence.on_cpu else "accelerator"]
    mfu = evidence.train.mfu
    if tokens < fewest and not (mfu and BAND[0] <= mfu <= 1):
        where = f" on each of {context} context-parallel ranks" if context > 1 else ""
        facts = (
            f"A micro-batch holds {setup.micro_batch_size} x {length} = {tokens} tokens{where}. "
            f"Below about {fewest}, starting each operation costs as much as doing it."
        )
        size = 2 ** math.ceil(math.log2(2 * fewest / length))
        remedy = f"Raise train.micro_batch_size to {size} or more, as far as memory allows"
        if setup.global_batch_size % (size * setup.parallel.data):
            remedy += f", and train.global_batch_size to a multiple of {size * setup.parallel.data}"
            remedy += evidence.for_a_new_batch
        remedy += ". Or lower parallel.context" if context > 1 else ""
    elif evidence.share("optimizer") > OPTIMIZER_SHARE:
        facts = (
            f"The optimiser, whose cost does not depend on the batch, takes "
            f"{_spent(evidence, 'optimizer')}."
        )
        remedy = f"Raise train.global_batch_size from {setup.global_batch_size}"
        remedy += evidence.for_a_new_batch
    else:
        return None
    return Finding(
        kind="tiny_batch",
        title="The batch is too small to keep the device busy",
        evidence=facts,
        remedy=f"{remedy}.",
    )


def _pipeline_bubble(evidence: Evidence) -> Finding | None:
    if evidence.share("pipeline_idle") < WAITING_SHARE:
        return None
    setup, layout = evidence.setup, evidence.setup.parallel
    batches = setup.micro_batches
    rounds = batches * layout.stages // layout.pipeline
    least = (layout.pipeline - 1) / (rounds + layout.pipeline - 1)
    interleave = ", or set parallel.schedule to interleaved" if layout.schedule == "1f1b" else ""
    return Finding(
        kind="pipeline_idle",
        title="The pipeline bubble is large",
        evidence=f"A stage waits for {_spent(evidence, 'pipeline_idle')}. With {batches} "
        f"micro-batches on {layout.pipeline} ranks, even equal stages have a bubble of "
        f"{percent(least)}.",
        remedy=f"Make {max(4 * layout.pipeline, 2 * batches)} or more micro-batches, through a "
        f"larger train.global_batch_size{evidence.for_a_new_batch} or a smaller "
        f"train.micro_batch_size. Or lower parallel.pipeline{interleave}.",
    )


def _communication(evidence: Evidence, beside_load: bool) -> Finding | None:
    """`beside_load` is whether another finding has the wait for busy experts."""
    share, experts = evidence.share("communication"), evidence.experts
    if beside_load and experts:
        share -= EXPERT_SLOWNESS * (experts.estimated_wait_share or 0)
    if share < WAITING_SHARE:
        return None
    layout, per_node = evidence.setup.parallel, evidence.device.count // evidence.device.hosts
    # Its groups are of neighbouring ranks.
    crosses_nodes = per_node % (layout.expert * layout.context * layout.tensor) > 0
    crosses_nodes &= layout.expert * layout.context > 1 and evidence.device.hosts > 1
    changes = {
        "An all-to-all crosses nodes: make parallel.expert x parallel.context x parallel.tensor "
        f"divide a node's {per_node} ranks, if memory allows.": crosses_nodes,
        "Lower parallel.expert, which sends tokens to their experts and back.": layout.expert > 1,
        "Lower parallel.context, which exchanges heads around every attention.": layout.context > 1,
        "Lower parallel.tensor, which exchanges activations in every layer.": layout.tensor > 1,
        "Set parallel.zero to 1, which exchanges once a step.": layout.divides("gradients"),
        f"Raise train.global_batch_size{evidence.for_a_new_batch}, for more work between "
        "exchanges of gradients.": layout.shards("tokens") * layout.pipeline > 1,
        "`snakelm doctor` measures the links.": True,
    }
    return Finding(
        kind="communication",
        title="Ranks spend much of a step communicating",
        evidence=f"Communication that compute does not hide takes "
        f"{_spent(evidence, 'communication')}, at {evidence.setup.layout}.",
        remedy=" ".join(change for change, applies in changes.items() if applies),
    )


def _shared_cores(evidence: Evidence) -> Finding | None:
    share = evidence.train.core_wait_share
    if share is None or share < CORE_WAIT_SHARE:
        return None
    return Finding(
        kind="shared_cores",
        title="Ranks wait for a CPU core",
        evidence=f"For {percent(share)} of a step, a rank was ready to run and its cores were "
        "taken: by other programs, or by more ranks and threads than there are cores.",
        remedy=f"{MEASURE_ALONE} Give each rank a core of its own.",
    )


def _unsteady_steps(evidence: Evidence) -> Finding | None:
    if not evidence.is_unsteady:
        return None
    spread = evidence.train.step_spread
    seconds = sorted(step.seconds for step in evidence.history.timed_steps())
    fast = seconds[len(seconds) // 10]
    return Finding(
        kind="unsteady_steps",
        title="Steps are unsteady, as on a shared machine",
        evidence=f"Every step does the same work, but their times spread by {percent(spread)} "
        f"around {milliseconds(median(seconds))}. At the pace of the fastest tenth, training "
        f"would be {figure(evidence.step_seconds / fast)} times as fast.",
        remedy=MEASURE_ALONE,
    )


def _slow_checkpoints(evidence: Evidence) -> Finding | None:
    """A run that saved only at its end has nothing to change."""
    parts, train = evidence.train.step_parts, evidence.run.train
    saved_midway = train.save_every < evidence.train.steps or train.save_every_minutes
    if not (parts and saved_midway and evidence.share("checkpoint") > CHECKPOINT_SHARE):
        return None
    return Finding(
        kind="slow_checkpoints",
        title="Checkpoints hold training up",
        evidence=f"They add {milliseconds(parts.checkpoint)} to each step of "
        f"{milliseconds(evidence.step_seconds)}.",
        remedy=f"Raise train.save_every from {train.save_every}"
        + (", and train.save_every_minutes." if train.save_every_minutes else "."),
    )


def _padding(evidence: Evidence) -> Finding | None:
    share, mfu, model = evidence.train.padding_share, evidence.train.mfu, evidence.run.model
    if share is None or share < PADDING_SHARE:
        return None
    useful = f" Counting real tokens alone, the MFU is {percent(mfu * (1 - share))}." if mfu else ""
    lengths = " or ".join(f"model.{key} ({length})" for key, length in model.lengths.items())
    remedy = f"Lower {lengths} towards the lengths of the texts"
    if evidence.run.data and evidence.run.data.chat:
        remedy = (
            "Whole conversations leave gaps in a sample, and a small corpus in a step. Raise "
            f"{lengths} for the one, or lower train.global_batch_size for the other"
        )
    return Finding(
        kind="padding",
        title="Much of the work is on padding",
        evidence=f"Padding takes {percent(share)} of the FLOPs, which the MFU counts.{useful}",
        remedy=f"{remedy}, in a new run.",
    )


def _memory_to_spare(evidence: Evidence) -> Finding | None:
    """A host's spare memory is no reason for a larger batch."""
    used, setup = evidence.train.memory, evidence.setup
    if used is None or evidence.on_cpu or used.share >= MEMORY_SHARE:
        return None
    # The weights do not grow with the batch, so twice the batch takes less than twice the memory.
    remedy = f"Try train.micro_batch_size {2 * setup.micro_batch_size}"
    if setup.global_batch_size % (2 * setup.micro_batch_size * setup.parallel.data):
        remedy += f" with train.global_batch_size {2 * setup.global_batch_size}"
        remedy += evidence.for_a_new_batch
    return Finding(
        kind="memory_to_spare",
        severity="warning" if evidence.is_below_band else "note",
        title="Device memory is mostly unused",
        evidence=f"The fullest device held {memory(used.peak_bytes)} of its "
        f"{memory(used.total_bytes)} ({percent(used.share)}).",
        remedy=remedy + (", or turn train.recompute off." if evidence.run.train.recompute else "."),
    )
