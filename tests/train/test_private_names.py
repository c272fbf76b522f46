"""A PyTorch without one of the private names that snakelm uses costs a feature, never the run."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from tiny import curve, events, notices
from torch.distributed.fsdp import fully_shard

import snakelm
from snakelm.config import RunFolder, load_run
from snakelm.kernels import private
from snakelm.report.metrics import compute_metrics
from snakelm.report.results import read_results
from snakelm.train import session

_work = session._work
_state = fully_shard.state
BRIEFLY = {"steps": 4, "eval_batches": 0}
METHODS = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")


def groups_renamed(module):
    return SimpleNamespace()


def methods_renamed(module):
    return SimpleNamespace(_fsdp_param_groups=[SimpleNamespace()])


def methods_no_longer_called(module):
    group = SimpleNamespace(**dict.fromkeys(METHODS, print), is_unsharded=False, reduce_grads=True)
    return SimpleNamespace(_fsdp_param_groups=[group])


class _WithoutFlags:
    def __init__(self, group):
        vars(self).update(group=group)

    def __getattr__(self, name):
        return getattr(self.group, name if name in METHODS else "renamed")

    def __setattr__(self, name, value):
        setattr(self.group, name, value)


def flags_renamed(module):
    state = _state(module)
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return SimpleNamespace(_fsdp_param_groups=list(map(_WithoutFlags, groups)))


def work_with(change, job):
    """Only snakelm sees the change. FSDP2 itself goes on working, as it would in a new release."""

    def state(module):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("snakelm.")
        return change(module) if is_ours else _state(module)

    with patch.object(fully_shard, "state", state):
        return _work(job)


@pytest.fixture(scope="module")
def losses(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    tiny.train(out, train=BRIEFLY)
    return curve(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [groups_renamed, methods_renamed, methods_no_longer_called, flags_renamed]
)
def test_a_changed_fsdp_costs_only_the_split_of_a_steps_time(tiny, losses, out, change):
    with patch.object(session, "_work", partial(work_with, change)):
        tiny.train(out, parallel={"data": 2, "zero": 1}, train=BRIEFLY)
    assert curve(out) == pytest.approx(losses, rel=1e-4)
    assert notices(out).count("cannot time communication") == 1
    assert not events(out, "probe")
    assert not any("slowest_rank" in event for event in events(out, "step"))
    folder = RunFolder(out)
    train = compute_metrics(read_results(load_run(folder.config), folder)).train
    assert (train.step_parts, train.rank_seconds) == (None, None)
    assert train.p_train > 0


def test_the_public_stand_ins_agree(monkeypatch):
    gradient, scores = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))

    def results():
        return private.softmax_backward(gradient, scores.softmax(-1)), private.norms([*scores])

    expected = results()
    monkeypatch.delattr(torch, "_softmax_backward_data")
    monkeypatch.delattr(torch, "_foreach_norm")
    torch.testing.assert_close(results(), expected)


@pytest.mark.slow
def test_the_model_imports_without_the_names_that_are_read_at_import():
    script = """
import torch, torch._dynamo, torch.distributed.fsdp, torch.distributed.pipelining
del torch._disable_dynamo, torch.distributed.distributed_c10d._set_pg_timeout
vars(torch.distributed).pop("set_timeout", None)
import snakelm.train.loop, snakelm.parallel.pipeline, snakelm.parallel.tensor
from snakelm.config import ParallelConfig
from snakelm.models.layers import Dropout
from snakelm.parallel.mesh import open_mesh
with open_mesh(ParallelConfig(), "cpu"):
    Dropout(0.5, "here")(torch.ones(4), seed=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_private_name_is_used_without_a_fallback():
    excused = {
        ("checkpoint/containers/archive.py", "_utils"),  # part of `torch.load`'s file format
        ("checkpoint/containers/allowed.py", "_shard"),  # a name in a pickle, never imported
        ("checkpoint/containers/distributed.py", "_StorageInfo"),  # part of torch_dist's format
        ("infer/graph.py", "_C"),  # its AttributeError is caught
        ("kernels/linear.py", "_reorder_linear_weight"),  # `available_methods` tries these two
        ("kernels/linear.py", "_linear_pointwise"),
        ("kernels/gpu/methods.py", "_weight_int8pack_mm"),  # and these three
        ("kernels/gpu/methods.py", "_weight_int4pack_mm"),
        ("kernels/gpu/methods.py", "_convert_weight_to_int4pack"),
        ("hardware/tunable.py", "_C"),  # to ask whether it has a name
    }
    root = Path(snakelm.__file__).parent
    pattern = re.compile(r'(?<![\w".])(?:torch|dist|nn|F)(?:\.\w+)*?(?:\.| import )(_[^\W_]\w*)')
    found = {
        (str(file.relative_to(root)), name)
        for file in root.rglob("*.py")
        for name in pattern.findall(file.read_text(encoding="utf-8"))
    }
    assert found
    assert found <= excused
