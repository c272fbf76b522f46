"""`snakelm mfu`, against the figures that were counted by hand from the published throughputs."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from snakelm.checkpoint.sizing import architecture_of_run, find_run_file
from snakelm.cli import app
from snakelm.config import load_run
from snakelm.config.paths import shipped_project
from snakelm.config.run import RunConfig
from snakelm.core.errors import UserError
from snakelm.models import architecture_of, family_of
from snakelm.tokenizers.tokenizer import load_tokenizer

T5 = "t5_small --samples-per-second 400.26 --devices 8 --device A100 --precision tf32"
GPT2 = "gpt2 --samples-per-second 129.55 --devices 4 --device Z100"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mfu(arguments):
    return CliRunner().invoke(app, ["mfu", *shlex.split(arguments)])


def figures(arguments):
    done = mfu(f"{arguments} --json")
    assert done.exit_code == 0, done.exception
    return json.loads(done.stdout)


def test_t5_small_without_torch_or_any_file():
    script = "import sys; sys.modules['torch'] = None; from snakelm.cli import main; main()"
    command = [sys.executable, "-c", script, "mfu", *T5.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[0].split()[:3] == ["MFU", "6.70%", "208,926,670,848"]
    assert lines[3].split()[:2] == ["6N", "11.92%"]
    assert not list(Path().iterdir())


def test_gpt2_and_its_basis():
    result = figures(GPT2)
    assert (f"{result['mfu']:.1%}", result["flops_per_sample"]) == ("33.7%", 212_902_871_040)
    assert (result["precision"], result["peak_flops"]) == ("fp16", 20.48e12)
    assert "low confidence" in result["peak_source"]
    assert result["mfu_6n"] < result["mfu_causal"] < result["mfu"] == result["hfu"]
    recomputed = figures(f"{GPT2} --set train.recompute=true")
    assert recomputed["hfu"] > recomputed["mfu"] == result["mfu"]


@pytest.mark.parametrize(
    "arguments",
    [
        f"gpt2 --tokens-per-second {129.55 * 1024} --device Z200SM_71",
        f"gpt2 --seconds-per-step {16 / 129.55} --device z100",
        f"{shlex.quote(str(shipped_project()))}/config/runs/gpt2.yaml "
        "--samples-per-second 129.55 --peak-tflops 20.48",
    ],
)
def test_every_way_to_say_it_gives_the_same(arguments):
    assert figures(arguments)["mfu"] == pytest.approx(figures(GPT2)["mfu"])


def test_only_the_active_experts_count():
    """Beside a dense model as wide as two experts, there are only the routers' FLOPs."""
    command = "demo_moe --samples-per-second 10 --peak-tflops 1"
    sparse = figures(command)
    dense = figures(f"{command} --set model.experts=0 model.ffn_size=256 parallel.expert=1")
    routers = 4 * 8 * 128
    assert sparse["active_parameters"] == dense["parameters"] + routers < sparse["parameters"]
    for key in ("flops_per_sample", "flops_per_sample_6n"):
        assert sparse[key] == dense[key] + 6 * routers * 128
    assert sparse["devices"] == 4
    assert "experts" in sparse["flop_rule"] and "experts" not in dense["flop_rule"]
    assert f"({sparse['active_parameters']:,} active)" in mfu(command).stdout


def test_the_fp32_peak_comes_with_the_tf32_figure():
    result = figures(
        "t5_small --samples-per-second 186.49 --devices 8 --device A100 --precision fp32"
    )
    assert f"{result['mfu']:.2%}" == "24.98%"
    assert "3.12%" in result["notes"][0]


def test_above_one_is_an_error_in_the_basis():
    done = mfu("gpt2 --samples-per-second 129.55 --devices 1 --device Z100 --json")
    assert "basis is in error" in str(done.exception)
    assert "134.7%" in json.loads(done.stdout)["mfu_problem"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt2 --samples-per-second 1 --device A10", "A10 is not in config/devices.yaml"),
        (f"{GPT2} --precision bf16", "Z100 has no bf16 peak"),
        ("gpt2 --samples-per-second 1", "name the device"),
        ("gpt2 --device Z100", "give one of"),
        (f"{GPT2} --seconds-per-step 1", "give one of"),
        ("t5small --samples-per-second 1 --device A100", "Did you mean t5_small"),
        (f"{GPT2} --set tokenizer.file=absent.json", "Set model.vocab_size"),
    ],
)
def test_nothing_is_guessed(arguments, message):
    error = mfu(arguments).exception
    assert isinstance(error, UserError)
    assert message in str(error)


@pytest.mark.parametrize("speed", ["0", "-3", "nan", "inf"])
def test_a_throughput_is_a_positive_number(speed):
    assert "above 0" in mfu(f"gpt2 --device Z100 --samples-per-second {speed}").output


@pytest.mark.parametrize("family", ["gpt2", "glm", "t5"])
def test_sizes_without_the_tokenizer_are_those_with_it(family, gpt2_tokenizer):
    model = {"family": family, "layers": 1, "hidden_size": 32, "heads": 2}
    run = RunConfig.model_validate({"model": model, "data": {"prefix": "any"}})
    real = family_of(run.model).complete(run.model, load_tokenizer(gpt2_tokenizer))
    assert architecture_of_run(run).config == real
    assert architecture_of_run(run).flops_per_sample == architecture_of(real).flops_per_sample


def test_glm_130b_is_counted_without_its_files():
    assert round(architecture_of_run(load_run(find_run_file("glm_130b"))).parameters / 1e9) == 129
