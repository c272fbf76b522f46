"""What a rank does in a run, through the product's own code, on a strict device."""

import math
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from accelerator.nccl import replay
from accelerator.strict_device import BrokenRule, strict_rank

from benchmarks.tensor_memory import random_examples
from snakelm.checkpoint import saving
from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import InferenceConfig, ParallelConfig
from snakelm.infer import decoding, experts, forward
from snakelm.infer.batch import complete_greedily
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.kernels import grouped
from snakelm.models import architecture_of
from snakelm.models.weights import InitialWeights
from snakelm.parallel.clock import WAITING_PARTS
from snakelm.parallel.expert import experts_in
from snakelm.parallel.kernel_choice import KernelChoice
from snakelm.train import profiling
from snakelm.train.samples import stack_examples
from snakelm.train.scoring import LiveWeights
from snakelm.train.trainer import Trainer

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
NEW_TOKENS = 3
FP32 = {"precision": "fp32", "attention": "fused"}
BF16 = {"precision": "bf16", "attention": "fused"}
Z100 = {"precision": "fp16", "attention": "plain", "recompute": True}
LLAMA = {  # two tensor-parallel ranks share its KV head
    "kv_heads": 1,
    "qk_norm": True,
    "sliding_window": 4,
    "rope_scaling": {"type": "yarn", "factor": 2.0, "original_positions": 8},
}


def run_of(tiny, family, layout, kernels, micro_batches=1, **sections):
    """With a layer for each stage."""
    stages = ParallelConfig(**layout).stages
    layers = math.ceil(stages / 2) if family == "t5" else stages
    model = {"family": family, "layers": layers, "vocab_size": 257, "dropout": 0.1}
    model |= LLAMA if family == "llama" else {}
    batch = {"global_batch_size": 2 * micro_batches * layout.get("data", 1), "compile": False}
    batch["document_masks"] = family == "llama"
    return tiny.run(model=model, parallel=layout, train=kernels | batch, **sections)


def on_every_rank(work, run, *arguments):
    """Each in turn. Then their communication is replayed together."""
    programs = []
    for rank in range(run.parallel.ranks):
        with strict_rank(run.parallel, rank) as (mesh, device):
            work(run, mesh, device, *arguments)
        programs.append(device.program)
    replay(programs)


def new_trainer(run, mesh, grouped_matmul=False):
    """The probes that choose a precision and kernels need values, so the run's are taken."""
    kernels = KernelChoice(run.train.precision, run.train.attention, grouped_matmul)
    with patch("snakelm.train.trainer.choose_kernels", lambda *_: kernels):
        state = TrainingState(data_fingerprint="", settings={})
        trainer = Trainer(architecture_of(run.model), run, mesh, state)
    trainer.model.load(InitialWeights(trainer.model.architecture, 0))
    return trainer, partial(_examples, run, trainer.model.architecture)


def _examples(run, architecture, positions):
    if not run.train.document_masks:
        return random_examples(architecture, positions)
    samples = np.tile(np.arange(architecture.text_length) % 5, (len(positions), 1))
    return stack_examples(architecture, samples, 0, positions, end_id=0)


def train(run, mesh, device, folder):
    """Validation, two steps, a checkpoint, the probe of the bare model, and scoring."""
    trainer, read = new_trainer(run, mesh)
    trainer.evaluate(read, 0)
    trainer.step(trainer.batches(read, 0))  # in which a pipeline's ranks agree on their shapes
    with device.in_step(), _timed(mesh.clock, device):
        trainer.enqueue(trainer.batches(read, 0))
    mesh.table([0.0])
    save(trainer, folder)
    with patch.object(profiling, "PASSES", 1):
        profiling.probe_model(trainer, trainer.batches(read, 0)[0], lambda: None)

    device.reads_as = NEW_TOKENS  # every token, and the length of the longest completion
    with _decoding(run, device):
        weights = LiveWeights(trainer.model)
        complete_greedily(weights, PROMPTS, mesh, NEW_TOKENS, dtype=run.train.precision)


def train_experts(run, mesh, device, folder, grouped_matmul):
    """Routing is even. The host may read how many tokens the experts get, and nothing else."""
    layout, model, reads = run.parallel, run.model, []
    rows = run.micro_batch_size * model.seq_length // layout.context * model.experts_per_token

    def on_host(sizes):
        reads.extend([sizes] if sizes.is_meta else [])
        return torch.full(sizes.shape, rows // model.experts) if sizes.is_meta else sizes

    with patch.object(grouped, "on_host", on_host):
        trainer, read = new_trainer(run, mesh, grouped_matmul)
        trainer.evaluate(read, 0)
        trainer.step(trainer.batches(read, 0))
        reads.clear()
        with device.in_step(), _timed(mesh.clock, device):
            trainer.enqueue(trainer.batches(read, 0))
    layers = sum(len(experts_in(stage)) for stage in trainer.model.stages.values())
    passes = layers * run.micro_batches * (1 + run.train.recompute)
    assert len(reads) == (0 if grouped_matmul and layout.expert == 1 else passes)
    save(trainer, folder)


@contextmanager
def _timed(clock, device):
    """The report and the watchdog both take a device in any other part to be computing."""

    def wait(operation):
        if (part := clock._open[-1]) not in WAITING_PARTS:
            raise BrokenRule(f"a wait for other ranks is timed as {part}")
        untimed(operation)

    untimed = device.wait
    clock.start()
    with patch.object(device, "wait", wait):
        yield
    assert all(map(math.isfinite, clock.stop().values())), "a hook in PyTorch was not called"


def save(trainer, folder):
    """Ranks meet in the store, which the others have left or not yet reached."""
    config, store = trainer.model.architecture.config, trainer.mesh.store
    saver = saving.Saver(folder, config, Companions(), store)
    with patch.object(saving, "wait_for_ranks"), patch.object(saving.Saver, "_commit"):
        saver.save(trainer.optimizer.pieces(), trainer.state, then=lambda: None)
        saver.wait()


def generate(run, mesh, device):
    architecture = architecture_of(run.model)
    settings = InferenceConfig(**run.inference.model_dump() | {"max_new_tokens": NEW_TOKENS})
    processors = LogitsProcessors(architecture.prompting(None), bad_phrases=[[20], [3, 21]])
    prompts = [processors.prompting.prepare(prompt) for prompt in PROMPTS]
    device.reads_as = 3
    with _decoding(run, device):
        model = load_model(
            InitialWeights(architecture, 0),
            Workload.of(prompts, NEW_TOKENS, settings.beams),
            mesh.device,
            run.train.precision,
            (),
            mesh.tensor,
            mesh.pipeline,
            settings.quantize,
        )
        completions = decoding.Decoder(model, settings, processors).complete(prompts)
    assert all(completion.count(3) == NEW_TOKENS for completion in completions)


def generate_with_experts(run, mesh, device):
    """The host reads each layer's choices, and nothing else. So no graph may be tried."""
    passes, reads, feed = [], [], forward.feed

    def on_host(chosen):
        reads.append(chosen)
        return torch.arange(chosen.numel()).view(chosen.shape) % (run.model.experts - 1)

    def counted(model, *arguments):
        passes.append(len(experts_in(model.stage)))
        return feed(model, *arguments)

    with (
        patch.object(experts, "on_host", on_host),
        patch.object(forward, "feed", counted),
        patch.object(decoding, "FEWEST_STEPS", 1),
        patch.object(decoding, "probe_graph", side_effect=BrokenRule("a graph is tried")),
    ):
        generate(run, mesh, device)
    assert len(reads) == sum(passes) >= NEW_TOKENS


@contextmanager
def _decoding(run, device):
    """A pass through the model is a step, which a CUDA graph must be able to hold."""
    with (
        patch("snakelm.infer.loading.probe_attention", return_value=run.train.attention),
        patch("snakelm.kernels.paged_attention.takes_masks", return_value=True),
        patch.object(forward, "feed", device.in_step()(forward.feed)),
    ):
        yield
