"""A ceiling that is timed again under load stays what it was. The rates here are planted."""

import json
import shutil

import pytest
import torch
from infer.tiny_model import CONFIG, RandomWeights
from report.written_run import WrittenRun

from snakelm.config import parse_run
from snakelm.hardware.best_ceilings import Ceiling, keep_best
from snakelm.hardware.device import device_name
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.mfu import Hardware
from snakelm.infer.gemm import ceilings
from snakelm.infer.gemm import profile as gemm_profile
from snakelm.steps import gemm_profile as step
from snakelm.steps import sweep_point

NAME = device_name(torch.device("cpu"))
RUN = parse_run({"model": CONFIG.model_dump(), "data": {"prefix": "x"}, "train": {"device": "cpu"}})


def trained(root, name="demo"):
    run = WrittenRun(root, name)
    run.train(rate=0.25, device_name=NAME, device_type="cpu", precision="fp32")
    RandomWeights().save(run.folder.model)
    return run


def mfu(run):
    run.report()
    return json.loads(run.folder.metrics.read_text())["train"]["mfu"]


@pytest.fixture
def profile(monkeypatch):
    def measure(run, flops, cores=2):
        monkeypatch.setattr(gemm_profile, "time_shapes", lambda *_: [])
        monkeypatch.setattr("snakelm.infer.gemm.config.format_config", lambda *_: "")
        monkeypatch.setattr(gemm_profile, "measure_gemm_ceiling", lambda *_: flops)
        monkeypatch.setattr(gemm_profile, "measure_bandwidth", lambda _: flops / 10)
        monkeypatch.setattr(ceilings, "usable_cores", lambda: cores)
        run.folder.gemm_profile.unlink(missing_ok=True)  # as Snakemake does
        step.run_step(RUN, run.folder, run.store)
        found = GemmProfile.read(run.folder.gemm_profile)
        return found.ceiling_flops["fp32"], found.memory_bytes_per_second

    return measure


def test_timing_again_under_load_cannot_raise_the_mfu(tmp_path, profile):
    run = trained(tmp_path)
    profile(run, 1e11)
    before = mfu(run)
    assert profile(run, 4e10) == (1e11, 1e10)
    assert mfu(run) == before < 1
    assert profile(run, 2e11) == (2e11, 2e10)
    assert profile(run, 4e10, cores=1) == (4e10, 4e9)
    shutil.rmtree(run.store.root)
    assert profile(run, 4e10) == (2e11, 2e10)


def test_runs_and_sweeps_share_the_best(tmp_path, profile, monkeypatch):
    first, second = trained(tmp_path), trained(tmp_path, "second")
    profile(first, 1e11)
    assert profile(second, 4e10) == (1e11, 1e10)
    monkeypatch.setattr(ceilings, "measure_gemm_ceiling", lambda *_: 4e10)
    assert sweep_point._best_ceiling(Hardware(NAME, "fp32", 1, 1), first.store) == 1e11


def test_a_run_without_records_keeps_the_ceiling_that_it_reported(tmp_path, profile):
    run = trained(tmp_path)
    run.profile(NAME, fp32=1e11)
    before = mfu(run)
    for _ in range(2):
        profile(run, 4e10)
        assert mfu(run) == before


def test_only_its_like_counts_and_damage_is_named(tmp_path, capsys):
    slow = Ceiling(device_name="A", threads=2, kind="fp32", per_second=1.0)
    for unlike in ({"device_name": "B"}, {"threads": 4}, {"kind": "bf16"}):
        keep_best(tmp_path, slow.model_copy(update=unlike | {"per_second": 9.0}))
    assert keep_best(tmp_path, slow) == slow
    (own,) = tmp_path.glob("*-1.json")
    own.write_text("{")
    assert keep_best(tmp_path, slow) == slow
    assert str(own) in capsys.readouterr().err
