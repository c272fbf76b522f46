"""What the ranks of test_llama_format.py run. They import this, so it leaves transformers out."""

import numpy as np
import torch
import torch.distributed as dist

from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import InferenceConfig, ParallelConfig, parse_run
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.models.sharding import slices_within
from snakelm.parallel.mesh import open_mesh
from snakelm.train.samples import stack_examples
from snakelm.train.trainer import Trainer

NEW_TOKENS, BEAMS = 8, 3


def differences(folders, tensor):
    """For each folder, how far this layout is from what `expect` left beside it."""
    with open_mesh(ParallelConfig(tensor=tensor), "cpu", folders[0].parent) as mesh:
        return [_compare(folder, mesh) for folder in folders]


def _compare(folder, mesh):
    stored, expected = find_model(folder).open(), torch.load(folder / "expected.pt")
    ids, prompts = expected["ids"], expected["prompts"]
    model = load_model(stored, Workload(1, 1, 1), mesh.device, "fp32", (), mesh.tensor)
    with torch.no_grad():
        logits = model.stage.logits(model.stage(ids[:, :-1]))[..., : stored.architecture.vocab_size]
    found = {"logits": _distance(logits, expected["logits"], expected["logits"])}
    for name, keys in (("greedy", {"greedy": True}), ("beams", {"beams": BEAMS})):
        settings = InferenceConfig(max_new_tokens=NEW_TOKENS, **keys)
        processors = LogitsProcessors.of(settings, stored.architecture.prompting(None))
        found[name] = float(
            Decoder(model, settings, processors).complete(prompts) != expected[name]
        )
    del model
    trainer, _ = _one_step(stored, ids, mesh)
    found["gradients"] = max(_gradient_distances(trainer, find_model(folder / "grad").open()))
    worst = torch.tensor(list(found.values())).nan_to_num(1.0)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return dict(zip(found, worst.tolist(), strict=True))


def training_differences(folders):
    """Those of the logits and gradients of the model that trains, and its step's figures."""
    with open_mesh(ParallelConfig(), "cpu", folders[0].parent) as mesh:
        return [_compare_training(folder, mesh) for folder in folders]


def _compare_training(folder, mesh):
    stored, expected = find_model(folder).open(), torch.load(folder / "expected.pt")
    ids, architecture = expected["ids"], stored.architecture
    model = architecture.build()
    weights = {name: stored.read(name, each.whole) for name, each in architecture.weights.items()}
    model.load_state_dict(weights, assign=True)
    with torch.no_grad():
        logits = model.logits(model(ids[:, :-1]))[..., : architecture.vocab_size]
    trainer, result = _one_step(stored, ids, mesh)
    return result.routing | {
        "logits": _distance(logits, expected["logits"], expected["logits"]),
        "gradients": max(_gradient_distances(trainer, find_model(folder / "grad").open())),
    }


def _one_step(stored, ids, mesh):
    model = stored.architecture.config.model_dump() | {"seq_length": ids.size(1) - 1}
    train = {"global_batch_size": len(ids), "clip_grad_norm": 0.0, "device": "cpu"}
    parallel = {"tensor": mesh.layout.tensor}
    run = parse_run({"model": model, "train": train, "parallel": parallel, "data": {"prefix": "-"}})
    architecture = type(stored.architecture)(run.model)
    trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
    trainer.model.load(stored)
    samples = np.asarray(ids)
    batches = trainer.batches(lambda at: stack_examples(architecture, samples[at], 0, at), 0)
    return trainer, trainer.step(batches)


def _gradient_distances(trainer, expected):
    for shard in trainer.model.shards:
        whole = expected.read(shard.name, shard.weight.whole)
        yield _distance(shard.gradient, whole[slices_within(shard.weight.whole, shard.box)], whole)


def _distance(ours, theirs, whole):
    return ((ours - theirs).abs().max() / whole.abs().max()).nan_to_num(1.0).item()
