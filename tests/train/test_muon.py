"""Muon against PyTorch's, and on every layout against one process."""

import shutil

import faults
import pytest
import torch
from tiny import LAYOUT_3D, assert_equivalent, assert_identical, curve, newest, tensors

from benchmarks.tensor_memory import random_examples
from snakelm.checkpoint.manifest import MANIFEST, TrainingState
from snakelm.core.errors import UserError
from snakelm.kernels.native import gemm
from snakelm.kernels.newton_schulz import orthogonalize, plain_orthogonalize
from snakelm.models import architecture_of
from snakelm.models.weights import InitialWeights
from snakelm.parallel.dealing import deal
from snakelm.parallel.mesh import open_mesh
from snakelm.plan.disk import checkpoint_bytes
from snakelm.plan.memory import saving_bytes
from snakelm.train.trainer import Trainer
from snakelm.train.verify import verify_layout

LLAMA = {"family": "llama", "kv_heads": 2}
MUON = {"optimizer": "muon"}
SLOW, SOAK = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.soak]


@pytest.fixture(scope="module")
def one_process(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("muon")
    tiny.train(out, model=LLAMA, train=MUON)
    return out


def projections(name, matrix):
    """As transformers keeps them. A KV head has 16 rows of queries, 8 of keys and 8 of values."""
    if name.endswith("qkv.weight"):
        return [part.flatten(0, 1) for part in matrix.view(2, 32, -1).split([16, 8, 8], 1)]
    return [matrix[::2], matrix[1::2]] if name.endswith("up.weight") else [matrix]


@pytest.mark.parametrize("in_c", [False, True])
@pytest.mark.parametrize("shape", [(130, 300), (300, 130)])
def test_newton_schulz_is_its_polynomial_on_the_singular_values(monkeypatch, shape, in_c):
    monkeypatch.setattr(gemm, "is_amd", lambda: in_c)
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([plain_orthogonalize(each, 1e-7) for each in matrices])
    torch.testing.assert_close(orthogonalize(matrices, 1e-7), expected, atol=1e-5, rtol=0)


def test_it_makes_the_updates_of_pytorchs_muon_on_each_projection(tiny, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # PyTorch's always uses it
    run = tiny.run(model=LLAMA | {"vocab_size": 257}, train=MUON | {"decay": "constant"})
    architecture = architecture_of(run.model)
    with open_mesh(run.parallel, "cpu") as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        trainer.model.load(InitialWeights(architecture, 0))
        shards = [
            s for s in trainer.model.shards if s.name.startswith("blocks") and len(s.box) == 2
        ]
        theirs = [part.clone() for s in shards for part in projections(s.name, s.values)]
        muon = torch.optim.Muon(theirs, run.train.lr, 0.1, adjust_lr_fn="match_rms_adamw")
        for first in (0, 8, 16):
            trainer.step(trainer.batches(lambda at: random_examples(architecture, at), first))
            gradients = [part for s in shards for part in projections(s.name, s.gradient)]
            for part, gradient in zip(theirs, gradients, strict=True):
                part.grad = gradient
            muon.step()
    ours = [part for s in shards for part in projections(s.name, s.values)]
    assert len(ours) == 2 * 7
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * 0.2 * run.train.lr)


@pytest.mark.parametrize(
    ("model", "layout", "precision"),
    [
        (LLAMA | {"kv_heads": 1}, {"tensor": 2}, "fp32"),
        pytest.param({}, {"data": 3, "tensor": 2}, "fp32", marks=SLOW),
        pytest.param({"family": "t5"}, {"data": 3, "zero": 2}, "fp32", marks=SOAK),
        pytest.param({"family": "glm"}, {"data": 2, "zero": 3}, "fp16", marks=SOAK),
        pytest.param(LLAMA, {"tensor": 4, "sequence": True}, "bf16", marks=SOAK),
        pytest.param(
            LLAMA | {"layers": 4, "vocab_size": 16384},  # the last stage has no layer
            LAYOUT_3D | {"schedule": "interleaved"},
            "fp32",
            marks=SOAK,
        ),
    ],
    ids=["one-kv-head", "replicas", "zero2", "zero3", "sequence", "3d"],
)
def test_a_layout_trains_as_one_process(tiny, model, layout, precision):
    train = MUON | {"precision": precision, "global_batch_size": 12}
    for comparison in verify_layout(tiny.run(model=model, parallel=layout, train=train)):
        assert comparison.passed, comparison


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([{"data": 2, "zero": 3}, {"pipeline": 2}, {}], marks=SLOW, id="changing"),
        pytest.param([LAYOUT_3D, {"data": 2}, {"tensor": 4}], marks=SOAK, id="3d"),
    ],
)
def test_it_resumes_on_other_layouts(tiny, one_process, out, layouts):
    for layout, stop in zip(layouts, [[7], [14], []], strict=True):
        with faults.planted(faults.ask_to_stop, stop):
            tiny.train(out, model=LLAMA, train=MUON, parallel=layout)
    assert_equivalent(out, one_process)


def test_it_resumes_exactly_from_a_checkpoint_of_the_planned_size(tiny, one_process, out):
    with faults.planted(faults.ask_to_stop, [13]):
        tiny.train(out, model=LLAMA, train=MUON)
    tiny.train(out, model=LLAMA, train=MUON)
    assert_identical(out, one_process)
    run, architecture = tiny.run(model=LLAMA, train=MUON), newest(out).architecture
    stored = sum(tensor.nbytes for tensor in tensors(out).values())
    assert stored == checkpoint_bytes(run, architecture) == saving_bytes(run, architecture)


def test_a_step_that_overflows_changes_nothing(tiny, out):
    def train(steps, scale):
        half = {"precision": "fp16", "initial_loss_scale": scale, "steps": steps}
        tiny.train(out, model=LLAMA, train=MUON | half)
        return tensors(out)

    def overflow(trainer):
        trainer.state.loss_scale = 2.0**32

    before = train(2, 256.0)
    with faults.planted(overflow, [3]):
        torch.testing.assert_close(train(3, 256.0), before, rtol=0, atol=0)
    assert newest(out).manifest.state.updates == 2 and len(curve(out)) == 3


def test_the_optimiser_of_a_begun_run_cannot_change(tiny, one_process, unbroken, out):
    with pytest.raises(UserError, match=r"train\.optimizer is now adamw, but was muon"):
        tiny.train(one_process, model=LLAMA)
    checkpoint = newest(shutil.copytree(unbroken, out))
    del checkpoint.manifest.state.settings["train.optimizer"]  # as the first release wrote it
    checkpoint.manifest.write(checkpoint.folder / MANIFEST)
    with pytest.raises(UserError, match=r"train\.optimizer is now muon, but was adamw"):
        tiny.train(out, train=MUON)
    with pytest.raises(UserError, match="muon_momentum is for optimizer muon, and this is adamw"):
        tiny.run(train={"muon_momentum": 0.9})


@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_ranks_share_the_matrices_of_a_7b_model_evenly(tiny, ranks):
    shape = {"layers": 32, "hidden_size": 4096, "heads": 32, "vocab_size": 32000}
    architecture = architecture_of(tiny.run(model={"family": "llama"} | shape).model)
    rounds = deal([each for each in architecture.weights.values() if each.hidden], ranks)
    batches = [batch for each in rounds for batch in each]
    assert sorted(batch.members for batch in batches) == [[place] for place in range(128)]
    assert sum(each[0].flops for each in rounds) <= 1.35 * sum(b.flops for b in batches) / ranks
