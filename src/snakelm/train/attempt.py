"""How an attempt begins: from the newest sound checkpoint, with records of how it will go on."""

import os
import platform
import zlib
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from snakelm import __version__
from snakelm.checkpoint.convert import export_format, narrow_dtype
from snakelm.checkpoint.history import remove_leftovers, set_aside
from snakelm.checkpoint.identity import STARTING_KEYS, identify_weights
from snakelm.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    TrainingState,
    checkpoint_name,
    find_damage,
    list_checkpoints,
)
from snakelm.checkpoint.native import NativeCheckpoint
from snakelm.checkpoint.trained import describe_changes
from snakelm.config import RunFolder
from snakelm.core.errors import NewerFormat, UserError
from snakelm.data.sources.hub import recorded_commit
from snakelm.hardware.device import device_name, device_type
from snakelm.models import may_overflow_fp16
from snakelm.models.weights import InitialWeights, WeightSource
from snakelm.parallel.mesh import Mesh
from snakelm.train.job import Job, fixed_keys, has_finished, has_other_held_out
from snakelm.train.journal import Journal, open_journal
from snakelm.train.schedule import decay_steps, learning_rate
from snakelm.train.stages import plan_samples
from snakelm.train.starting import check_tunable, extension_notice, find_starting_weights
from snakelm.train.trainer import Trainer
from snakelm.train.used_config import (
    MODEL_SECTIONS,
    extend_ranges,
    ranges_in,
    used_config,
    write_used_config,
)

_PROVENANCE = {"image": "SNAKELM_IMAGE", "slurm_job": "SLURM_JOB_ID"}


def check_same_data(job: Job, mesh: Mesh) -> None:
    """Each node may have a copy of the token files of its own."""
    rows = mesh.table([zlib.crc32(job.data_fingerprint.encode())])
    if others := sum(row != rows[0] for row in rows):
        files = " or ".join(f"{prefix}.bin" for prefix in job.token_prefixes)
        raise UserError(
            f"{others} of the ranks have other tokens in {files} than the first rank. "
            "Copy the same .bin and .idx files to every node."
        )


def find_checkpoint(folder: RunFolder, mesh: Mesh) -> tuple[NativeCheckpoint | None, list[str]]:
    """The checkpoint to go on from, if any, and on rank 0 a notice for each one passed over."""
    found, damaged = None, {}
    # Rank 0 names each candidate, since nodes may not list a shared folder alike.
    steps = list(list_checkpoints(folder.checkpoints)) if mesh.rank == 0 else []
    while not found and (step := int(mesh.sum([steps.pop() if steps else 0])[0])):
        path = folder.checkpoints / checkpoint_name(step)
        if damage := _inspect(path, mesh):
            damaged[path] = damage
        else:
            found = NativeCheckpoint(path)

    if damaged and not found:
        raise UserError(
            f"no checkpoint is sound: {'; '.join(damaged.values())}. Restore one, or move "
            f"{folder.checkpoints} away to start again."
        )
    mesh.barrier()
    if mesh.rank > 0:
        return found, []
    remove_leftovers(folder.checkpoints)
    return found, [
        f"{damage}. Falling back to an earlier checkpoint; this one is now "
        f"{set_aside(path, 'damaged').name}."
        for path, damage in damaged.items()
    ]


def _inspect(path: Path, mesh: Mesh) -> str | None:
    """What is wrong with it. The ranks share the reading; damage that not all see is an error."""
    try:
        files = list(Manifest.read(path / MANIFEST).files.items())
    except NewerFormat:
        raise
    except UserError:
        files = []
    if unreadable := mesh.sum([not files])[0]:
        damage = f"{path / MANIFEST} is damaged or cannot be read" if not files else None
    else:
        own = range(mesh.rank, len(files), mesh.layout.ranks)
        first_bad = next((i for i in own if find_damage(path, [files[i]])), len(files))
        first_bad = int(min(mesh.gather(first_bad)))
        if first_bad == len(files):
            return None
        damage = find_damage(path, [files[first_bad]])
        unreadable = mesh.sum([damage is not None])[0]
    if unreadable < mesh.layout.ranks:
        raise UserError(f"{path} reads differently on different nodes. Check the file system.")
    return damage


def restore(job: Job, mesh: Mesh, checkpoint: NativeCheckpoint | None) -> tuple[Trainer, list[str]]:
    """With notices about the steps to come."""
    train, notices = job.run.train, list[str]()
    state = checkpoint.manifest.state if checkpoint else None
    state = state or TrainingState(data_fingerprint=job.data_fingerprint, settings={})
    trainer = Trainer(job.architecture, job.run, mesh, state)
    trainer.model.load(checkpoint or _starting_weights(job, mesh, state, notices))
    if checkpoint:
        trainer.optimizer.load(checkpoint)

    if checkpoint and state.decay_steps != decay_steps(train) and train.decay != "constant":
        notices.append(
            f"New schedule: the {train.decay} decay now ends at step {decay_steps(train)} instead "
            f"of {state.decay_steps}, so step {state.step + 1} has a learning rate of "
            f"{learning_rate(train, state.step + 1):.3g}."
        )
    if train.precision not in ("auto", trainer.kernels.precision):
        notices.append(f"This device has no {train.precision}, so training runs in fp32.")
    if trainer.kernels.precision == "fp16" and may_overflow_fp16(job.run):
        notices.append(
            "Trained weights of this family can overflow fp16. If they do, remove train.precision "
            "or set it to fp32."
        )
    if not (checkpoint or job.timing_only) and (reason := export_format(job.model)[1]):
        notices.append(f"Only snakelm will load this model, since {reason}.")
    if checkpoint and has_other_held_out(state.settings, job):
        notices.append(
            f"{job.held_out_key} has changed: scores after step {state.step} are of other "
            f"{job.run.corpus.unit}."
        )
    if late := [s.from_step for s in job.run.corpus.stages or () if s.from_step > train.steps]:
        notices.append(f"The run ends before step {late[0]}, from which data.stages has a stage.")
    plan_samples(state, job.run)
    state.data_version = job.data_version
    state.step_ranges = ranges_in(state, job.folder.events("pretrain")) if mesh.rank == 0 else []
    state.decay_steps, state.settings = decay_steps(train), job.settings
    state.provenance = {
        **_began_with(state),
        "snakelm": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "token_files": ", ".join(map(str, job.token_prefixes)),
        "data_fingerprint": job.data_fingerprint,
        "data_version": job.data_version,
        **{key: os.environ[name] for key, name in _PROVENANCE.items() if name in os.environ},
    }
    return trainer, [] if has_finished(state, train) else notices


def _began_with(state: TrainingState) -> dict[str, str]:
    return {key: state.provenance[key] for key in STARTING_KEYS if key in state.provenance}


def _starting_weights(
    job: Job, mesh: Mesh, state: TrainingState, notices: list[str]
) -> WeightSource:
    """The state notes which they are, since they may be gone or replaced when the run resumes."""
    if commit := recorded_commit(job.tokenizer):
        state.provenance["tokenizer_commit"] = commit
    if job.run.weights is None:
        return InitialWeights(job.architecture, job.run.train.seed)
    folder = job.weights or Path(job.run.weights)
    found = find_starting_weights(folder, job.model, job.tokenizer, trains=True)
    check_tunable(found, job.model, job.tokenizer)
    stored = found.open()
    if notice := extension_notice(job.model, stored.architecture.config):
        notices.append(notice)
    stored.check_weights(mesh.rank, mesh.layout.ranks)
    state.source_dtype = narrow_dtype(found, stored)
    if mesh.rank == 0 and not job.timing_only:
        state.provenance |= identify_weights(found)
    return stored


def begin_record(job: Job, trainer: Trainer) -> AbstractContextManager[Journal]:
    folder, mesh, state = job.folder, trainer.mesh, trainer.state
    folder.trained.unlink(missing_ok=True)  # it would name a checkpoint that may be pruned
    chosen = {
        "device_name": device_name(mesh.device),
        "precision": trainer.kernels.precision,
        "attention": trainer.kernels.attention,
        "compiled": trainer.is_compiled,
        "micro_batch_size": job.run.micro_batch_size,
    }
    takes_steps = not has_finished(state, job.run.train)  # or else it only closes the record
    write_used_config(folder, job.run, MODEL_SECTIONS if takes_steps else (), state.step_ranges)
    if takes_steps:  # config.yaml gets them with the first checkpoint
        state.step_ranges = extend_ranges(state.step_ranges, state.step + 1, job.settings | chosen)
    run = used_config(folder, job.run, (), state.step_ranges)
    tags = chosen | state.step_ranges[-1].settings
    params = {key: tags.pop(key) for key in fixed_keys(job.model) if key in tags}
    params["parameters"] = job.architecture.parameters
    if trainer.balancer:
        params["active_parameters"] = job.architecture.active_parameters
        tags["grouped_matmul"] = trainer.kernels.grouped_matmul
    tags |= {
        "layout": str(run.parallel),
        "device_type": device_type(mesh.device),
        "ranks": run.parallel.ranks,
        "hosts": mesh.hosts,
        "global_batch_size": run.train.global_batch_size,
        "resumed_from": state.step,
        **_began_with(state),
        **{f"changed.{key}": text for key, text in describe_changes(state.step_ranges).items()},
    }
    return open_journal(folder.events("pretrain"), params, tags)
