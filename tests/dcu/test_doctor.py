"""The doctor's job on one stand-in, at small sizes."""

from dataclasses import replace

import pytest
from dcu.stand_ins import K100_AI, Z100, plugged_in

from snakelm.config import RunFolder
from snakelm.config.paths import shipped_project
from snakelm.config.site import load_site
from snakelm.core.errors import UserError
from snakelm.core.ranks import DEVICE_VARIABLE
from snakelm.data.store import DataStore
from snakelm.doctor import kernel_timing, precisions
from snakelm.doctor.options import typical_run
from snakelm.hardware.diagnosis import Diagnosis
from snakelm.steps.doctor import run_step


@pytest.fixture
def examine(tmp_path, monkeypatch):
    monkeypatch.chdir(shipped_project())
    site = load_site()
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(precisions._MATMUL_SIZES, "cuda", 64)
    monkeypatch.setattr(precisions, "_WINDOW_SECONDS", 0.001)
    monkeypatch.setitem(kernel_timing._SHAPE, "cuda", (256, 128))
    monkeypatch.setattr(kernel_timing, "_ROUNDS", 1)

    def examine(card, promised=site.nodes[site.placement.device_steps].device, **model):
        monkeypatch.setenv(DEVICE_VARIABLE, promised)
        folder = RunFolder(tmp_path / "run")
        with plugged_in(card):
            run_step(typical_run().replace(model=model), folder, DataStore(tmp_path / "data"))
        return Diagnosis.read(folder.doctor)

    return examine


def said(diagnosis, status, *checks):
    found = [each for each in diagnosis.findings if each.status == status and each.check in checks]
    return [each.message for each in found]


@pytest.mark.parametrize(("name", "entry"), [("Device 66a1", "Z100"), ("Unlisted", None)])
def test_a_z100_passes_with_the_shipped_site_file(examine, name, entry):
    diagnosis = examine(replace(Z100, name=name, has_flash_attn=False))
    assert diagnosis.passed and diagnosis.ranks[0].device.table_entry == entry
    (taken,) = [line for line in said(diagnosis, "ok", "arithmetic") if "Training takes" in line]
    assert taken.startswith("fp16: ") and taken.endswith("with plain")
    assert said(diagnosis, "ok", "compiler") == ["training compiles nothing"]
    assert len(said(diagnosis, "warning", "device", "arithmetic")) == (entry is None)
    assert "flash_attn" not in str(diagnosis.findings)  # it has no kernels for this card


def test_a_card_without_a_grouped_matmul_passes_and_says_so(examine):
    diagnosis = examine(Z100, family="llama", activation="silu", experts=4)
    assert diagnosis.passed and set(diagnosis.ranks[0].grouped_matmul.values()) == {False}


def test_another_known_card_than_the_site_files_still_fails(examine):
    with pytest.raises(UserError, match=r"promises Z100, but .*32 GB.*class to Z100L"):
        examine(replace(Z100, mebibytes=32752))


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_missing_flash_attn_is_named(examine, is_installed):
    diagnosis = examine(replace(K100_AI, has_flash_attn=is_installed), "K100_AI")
    assert diagnosis.passed and ("fused" in diagnosis.ranks[0].attention["bf16"]) == is_installed
    named = [line for line in said(diagnosis, "warning", "packages") if "flash_attn" in line]
    assert len(named) == (not is_installed)
