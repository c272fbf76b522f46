"""`snakelm plan` and its search, as a user meets them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from snakelm.checkpoint.sizing import find_run_file
from snakelm.cli import app
from snakelm.config import load_run
from snakelm.core.errors import UserError
from snakelm.plan.machine import find_machine
from snakelm.plan.planner import plan_run


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(line):
    result = CliRunner().invoke(app, ["plan", *line.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def plan(line):
    return json.loads(text(f"{line} --json"))


def test_the_13b_recipe_fits_and_plain_data_parallelism_does_not():
    recipe = plan("gpt2_13b --device Z100")
    assert recipe["fits"]
    assert round(recipe["parameters"], -8) == 13.1e9
    assert recipe["peak_bytes_per_device"] < 2**34
    assert recipe["samples_per_second"] == pytest.approx(48 / recipe["training"]["step_seconds"])
    layout = "parallel.data=96 parallel.tensor=1 parallel.pipeline=1 parallel.zero=0"
    output = text(f"gpt2_13b --device Z100 --set {layout} train.global_batch_size=192")
    assert "DOES NOT FIT" in output
    assert "Training with DP 96 x TP 1 x PP 1, ZeRO-0 needs" in output


def test_glm_130b_needs_eight_cards_or_quantising():
    assert plan("glm_130b --device Z100L")["fits"]
    four = plan("glm_130b --device Z100L --set inference.tensor=4 --search")
    assert not four["fits"]
    assert four["samples_per_second"] is None
    best = four["search"]["choices"][0]["settings"]["inference"]
    assert best == {"tensor": 4, "pipeline": 1, "quantize": "int4"}


def test_generation_gets_its_memory_and_no_speed():
    line = "glm_130b --device Z100L --search"
    assert "Memory" in text(line)
    for printed in (text(line), text(f"{line} --json")):
        assert not [word for word in ("tokens/s", "prefill", "decode") if word in printed]
    settings = [each["settings"]["inference"] for each in plan(line)["search"]["choices"]]
    assert [each["tensor"] for each in settings if not each["quantize"]][:3] == [8, 4, 2]


def test_an_earlier_copy_of_the_device_table_still_serves():
    expected = plan("gpt2 --device Z100")
    planning = "planning: {decoding: {gb_per_second: 200, source: a release}}"
    Path("config").mkdir()
    Path("config/devices.yaml").write_text(
        f"Z100: {{{planning}}}\n"
        f"Ours: {{precision: fp16, tflops: {{fp16: 9}}, source: us, {planning}}}"
    )
    assert plan("gpt2 --device Z100") == expected


def test_it_imports_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; from snakelm.cli import main; "
        "sys.argv[1:] = 'plan t5_small --device A100 --search --devices 1'.split(); main()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Assumptions" in done.stdout


def test_the_settings_that_a_search_prints_give_its_prediction():
    line = "gpt2 --device Z100 --set model.hidden_size=4096 model.ffn_size=16384"
    assert not plan(line)["fits"]
    choices = plan(f"{line} --search")["search"]["choices"]
    rates = [choice["training"]["samples_per_second"] for choice in choices]
    assert len(rates) > 3
    assert rates == sorted(rates, reverse=True)
    pasted = text(f"{line} --search --top 1").splitlines()[-1]
    assert plan(f"{line} {pasted}")["training"] == choices[0]["training"]
    assert all(choice["training"]["memory"]["fits"] for choice in choices)


def test_a_search_spreads_experts_whose_weights_outweigh_their_tokens():
    sizes = "model.layers=2 model.seq_length=512 train.global_batch_size=8"
    line = f"qwen3_30b_a3b --device BW1000 --set {sizes} parallel.data=8 parallel.pipeline=1"
    best = plan(f"{line} --search --top 1")["search"]["choices"][0]
    assert best["settings"]["parallel"]["expert"] > 1
    assert best["training"]["samples_per_second"] >= plan(line)["samples_per_second"]


def test_a_search_divides_a_sample_that_is_too_long_for_a_node():
    sizes = "model.seq_length=262144 train.global_batch_size=1 parallel.data=1"
    line = f"llama_7b --device A100 --devices-per-node 2 --set {sizes} --search --devices 16"
    choices = plan(line)["search"]["choices"]
    assert choices and all(choice["settings"]["parallel"]["context"] > 1 for choice in choices)


def test_a_search_keeps_tensor_groups_in_a_node_and_generation_on_the_devices():
    line = "gpt2 --device Z100 --devices-per-node 2 --set inference.tensor=4"
    assert "must lie within one node" in plan(line)["problems"][0]
    found = plan(f"{line} --search --nodes 2")["search"]
    assert found["devices"] == 4
    assert {choice["settings"]["parallel"]["tensor"] for choice in found["choices"]} == {1, 2}
    assert found["choices"][0]["settings"]["inference"]["tensor"] == 1


def test_a_search_respects_the_sweep_and_says_when_generation_cannot_fit():
    Path("prompts.txt").write_text(f"{'x' * 900}\n" * 9000)
    Path("run.yaml").write_text(
        "{model: {layers: 2, hidden_size: 1024, heads: 2}, data: {prefix: x}, "
        "sweep: {layouts: [1x1]}, inference: {prompts_file: prompts.txt, batch_size: 9000}}"
    )
    found = plan("run.yaml --device Z100 --search --devices 2")["search"]
    assert [choice["settings"]["parallel"]["data"] for choice in found["choices"]] == [2]
    assert "inference.batch_size" in found["notes"][0]


def test_a_stored_run_is_planned_for_its_own_nodes():
    Path("results/big").mkdir(parents=True)
    Path("config").mkdir()
    Path("results/big/config.yaml").write_text(
        "{model: {layers: 1, hidden_size: 8, heads: 1}, data: {prefix: x}}"
    )
    Path("config/site.yaml").write_text(
        "nodes: {cpu: {}, default: {device: Z100}, new: {device: H200}}\n"
        "placement: {runs: {big: new}}"
    )
    device = plan("results/big/config.yaml")["device"]
    assert (device["name"], round(device["memory_bytes"] / 2**30)) == ("H200", 139)


def test_a_search_says_why_it_found_nothing():
    assert "None of the" in text("gpt2_13b --device Z100 --search --devices 1")
    assert "No layout uses exactly 7" in text("gpt2 --device Z100 --search --devices 7")


def test_the_site_and_the_users_table_describe_the_nodes():
    Path("config").mkdir()
    Path("config/site.yaml").write_text("nodes: {cpu: {}, default: {device: Z100, count: 2}}")
    before = plan("gpt2")
    assert (before["device"]["name"], before["training"]["nodes"]) == ("Z100", 2)
    Path("config/devices.yaml").write_text(
        "Z100: {planning: {network: {gb_per_second: 0.01, source: our Ethernet}}}"
    )
    after = plan("gpt2")
    assert after["samples_per_second"] < before["samples_per_second"] / 2
    assert after["training"]["attention"] == "plain"
    assert "our Ethernet" in " ".join(after["assumptions"])


def test_an_emulated_precision_and_a_damaged_profile_still_get_a_plan():
    Path("results/gpt2/gemm").mkdir(parents=True)
    Path("results/gpt2/gemm/profile.json").write_text("{")
    assumptions = " ".join(plan("gpt2 --device Z100 --set train.precision=bf16")["assumptions"])
    assert "as if bf16 were emulated" in assumptions
    assert "profile.json is damaged" in assumptions


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpt2 --device Z1000", "Did you mean Z100"),
        ("gpt2", "name the device with --device"),
        ("gpt2 --device Z100 --nodes 2", "with --search"),
        ("gpt2 --device cpu --search --nodes 2", "give --devices"),
        ("gpt2 --device Z100 --doctor missing.json", "cannot read missing.json"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(UserError, match=message):
        text(line)


def test_it_says_when_a_mask_costs_flash_attention():
    for masks in (False, True):
        run = load_run(find_run_file("llama_7b"), [f"train.document_masks={masks}"])
        plan = plan_run(run, find_machine("K100_AI"))
        assert plan.training.attention == ("plain" if masks else "fused")
        assert any("takes no mask" in line for line in plan.advice) == masks
