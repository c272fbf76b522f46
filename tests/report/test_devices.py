from pathlib import Path

import pytest

from snakelm.errors import UserError
from snakelm.perf.devices import find_device, read_devices


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("Z200SM_71", "fp16", 20.48),
        ("z100", "fp16", 20.48),
        ("Z100L", "fp16", 24.5),
        ("K100", "fp16", 100),
        ("K100_AI", "bf16", 196),
        ("Tesla V100-PCIE-32GB", "fp16", 112),
        ("A100", "bf16", 312),
        ("NVIDIA A100-SXM4-40GB", "bf16", 312),
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("AMD Instinct MI300X", "bf16", 1307),
    ],
)
def test_known_devices(name, precision, tflops):
    device = find_device(name)
    assert device.precision == precision
    assert device.peak_flops(precision) == pytest.approx(tflops * 1e12)


@pytest.mark.parametrize(
    "name",
    ["NVIDIA A10", "NVIDIA RTX A1000", "NVIDIA H100 NVL", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", ""],
)
def test_a_near_miss_is_unknown(name):
    assert find_device(name) is None


def test_every_name_leads_to_its_own_entry():
    for device in read_devices():
        assert device.precision in device.tflops
        assert all(find_device(name) == device for name in [device.name, *device.names])


def test_the_users_table_wins_and_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = Path("config/devices.yaml")
    table.parent.mkdir()
    table.write_text("Ours: {names: [Z200SM_71], precision: fp16, tflops: {fp16: 22}, source: us}")
    assert find_device("Z200SM_71").peak_flops("fp16") == 22e12
    assert find_device("Z100L").name == "Z100L"
    table.write_text("Ours: {precision: fp16, tflop: {fp16: 22}, source: us}")
    with pytest.raises(UserError, match=r"devices\.yaml: Ours: tflop: .*Did you mean tflops"):
        find_device("Ours")
