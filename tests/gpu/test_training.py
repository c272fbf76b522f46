from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest.mock import patch

import faults
import numpy as np
import torch
from gpu.on_device import DEVICE, FAMILIES, KIND, OWN_KEYS, Case
from tiny import assert_equivalent, curve, events
from torch.overrides import TorchFunctionMode

from benchmarks.tensor_memory import peak_tensor_bytes, random_examples
from snakelm.checkpoint.manifest import TrainingState
from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import parse_run
from snakelm.parallel.compiling import can_gain_by_compiling, compiler_fault
from snakelm.parallel.mesh import open_mesh
from snakelm.plan.memory import training_memory
from snakelm.train import loop
from snakelm.train.trainer import Trainer

# How far the losses may be from those of a CPU in fp32.
BOUNDS = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1e-2}
EXPERTS = {"family": "llama", "hidden_size": 64, "experts": 4, "shared_experts": 1}


@contextmanager
def trainer_of(model, **train):
    """With a step's batches. It is not loaded, and its weights mean nothing."""
    train = {"global_batch_size": 4, "micro_batch_size": 2, "compile": False} | train
    model = {"layers": 2, "heads": 4, "vocab_size": 1000, "dropout": 0.1} | model
    model = OWN_KEYS.get(model["family"], {}) | model
    run = parse_run({"model": model, "train": train, "data": {"prefix": "unread"}})
    architecture = architecture_of_run(run)
    with open_mesh(run.parallel, KIND) as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        for shard in trainer.model.shards:
            shard.values.normal_(0, 0.02)
        yield trainer, partial(trainer.batches, partial(random_examples, architecture), 0)


class ReadingNothingBack(TorchFunctionMode):
    """What would make a host wait for an accelerator. GLM's contexts never leave the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")
        if getattr(function, "__name__", "") in reads:
            assert args[0].shape == (2,), function
        return function(*args, **kwargs or {})


@contextmanager
def never_waiting():
    if KIND == "cpu":
        with ReadingNothingBack():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def graphs_compiled(model, attention, layers, steps):
    graphs = []
    torch.compiler.reset()
    model = model | {"layers": layers, "hidden_size": 64, "seq_length": 32}
    with (
        torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph),
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
        trainer_of(model, precision="fp16", attention=attention, compile=True) as (trainer, _),
    ):
        read = partial(random_examples, trainer.model.architecture)
        for step in range(steps):
            trainer.step(trainer.batches(read, 4 * step))
    torch.compiler.reset()
    return len(graphs)


class Steps(Case):
    def test_the_host_never_waits_inside_a_step(self):
        for family, attention in product(FAMILIES, ("auto", "plain")):
            model = {"family": family, "hidden_size": 64, "seq_length": 32}
            with (
                self.subTest(family=family, attention=attention),
                trainer_of(model, precision="fp16", attention=attention) as (trainer, batches),
            ):
                expected = trainer.step(batches()).loss
                with never_waiting():
                    totals = trainer.enqueue(batches())
                self.assertAlmostEqual(totals[0].item(), expected, delta=0.1)

    def test_glms_contexts_are_not_among_what_fsdp_moves_to_the_device(self):
        with trainer_of({"family": "glm", "hidden_size": 64, "seq_length": 32}) as (_, batches):
            keywords = batches()[0].keywords(1.0)
        _, (moved,) = torch.distributed.utils._to_kwargs((), keywords, torch.device("meta"), False)
        assert moved["positions"].is_meta
        assert not torch.as_tensor(moved["context"]).is_meta

    def test_prefetching_changes_no_sample(self):
        with patch.object(loop, "PREFETCHING_DEVICES", ()):
            expected = self.train("waiting", "t5", steps=12)
        with patch.object(loop, "PREFETCHING_DEVICES", (KIND,)):
            prefetched = self.train("prefetched", "t5", steps=12)
        np.testing.assert_allclose(curve(prefetched), curve(expected), rtol=1e-3 * (KIND != "cpu"))


class Runs(Case):
    is_slow = True

    def needs_a_compiler(self):
        if KIND == "cuda" and not can_gain_by_compiling(DEVICE):
            self.skipTest("this device has no Triton")
        if KIND == "cuda" and (fault := compiler_fault(DEVICE, torch.float32)):
            self.skipTest(f"training would not compile here either: {fault}")

    def test_each_precision_follows_the_losses_of_a_cpu(self):
        for family in FAMILIES:
            expected = curve(self.train(family, family, device="cpu"))
            for (precision, bound), attention in product(BOUNDS.items(), ("auto", "plain")):
                with self.subTest(name := f"{family}-{precision}-{attention}"):
                    settings = {"precision": precision, "attention": attention}
                    out = self.train(name, family, initial_loss_scale=256, **settings)
                    assert (events(out, "start")[0]["tags"]["device_type"] == "cpu") == (
                        KIND == "cpu"
                    )
                    np.testing.assert_allclose(curve(out), expected, rtol=bound)

    def test_experts_follow_the_losses_of_a_cpu_in_each_precision(self):
        def losses(name, **train):
            train = {"device": KIND, "steps": 6, "initial_loss_scale": 256} | train
            self.tiny.train(self.folder / name, model=EXPERTS, train=train)
            return curve(self.folder / name)

        expected = losses("cpu", device="cpu")
        for precision, bound in BOUNDS.items():
            with self.subTest(precision):
                found = losses(precision, precision=precision)
                np.testing.assert_allclose(found, expected, rtol=bound)

    def test_a_resumed_run_with_dropout_is_the_unbroken_one(self):
        """An accelerator's sums have no fixed order, so this is not to the last bit."""
        for family, attention in product(FAMILIES, ("auto", "plain")):
            with self.subTest(name := f"{family}-{attention}"):
                train = partial(self.train, family=family, dropout=0.1, attention=attention)
                unbroken = train(name, precision="fp32")
                with faults.planted(faults.ask_to_stop, [3]):
                    assert len(curve(train(f"{name}-resumed", precision="fp32"))) == 3
                resumed = train(f"{name}-resumed", precision="fp32", recompute=True)
                assert_equivalent(resumed, unbroken)

    def test_compiled_blocks_and_loss_follow_the_eager_ones(self):
        self.needs_a_compiler()
        for family in FAMILIES if KIND == "cuda" else FAMILIES[:1]:  # a CPU compiles slowly
            with self.subTest(family):
                eager = self.train(family, family)
                compiled = self.train(f"{family}-compiled", family, compile=True, recompute=True)
                tags = events(compiled, "start")[0]["tags"]
                assert tags["compiled"]
                np.testing.assert_allclose(
                    curve(compiled), curve(eager), rtol=BOUNDS[tags["precision"]]
                )

    def test_compiled_dropout_repeats_its_masks_when_resumed_or_recomputed(self):
        self.needs_a_compiler()
        train = partial(self.train, family="gpt2", dropout=0.1, precision="fp32", compile=True)
        unbroken = train("unbroken")
        with faults.planted(faults.ask_to_stop, [3]):
            assert len(curve(train("resumed"))) == 3
        assert_equivalent(train("resumed", recompute=True), unbroken)

    def test_neither_more_layers_nor_more_steps_compile_anything_again(self):
        """PyTorch would go back to eager code after eight times, without failing."""
        models = [{"family": family} for family in FAMILIES]
        for model, attention in [*product(models, ("auto", "plain")), (EXPERTS, "auto")]:
            with self.subTest(**model, attention=attention):
                count = partial(graphs_compiled, model, attention)
                assert 0 < count(layers=2, steps=1) == count(layers=5, steps=3)

    def test_the_planner_has_the_allocators_peak_within_a_tenth(self):
        hidden, length = (1024, 2048) if KIND == "cuda" else (128, 256)
        for family, attention in product(FAMILIES, ("auto", "plain")):
            model = {"family": family, "hidden_size": hidden, "seq_length": length, "heads": 8}
            with (
                self.subTest(family=family, attention=attention),
                trainer_of(model, attention=attention) as (trainer, batches),
            ):
                held, chosen = peak_tensor_bytes(trainer, batches), trainer.kernels
                planned = training_memory(
                    trainer.run,
                    trainer.model.architecture,
                    chosen.precision,
                    chosen.attention,
                    KIND,
                )
                self.assertAlmostEqual(planned.tensor_bytes / held, 1, delta=0.1)
