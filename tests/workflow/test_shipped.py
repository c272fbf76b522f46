"""The runs and the package as users get them."""

import json
import re
import subprocess
import sys
import sysconfig

import pytest
from tiny import events

from snakelm.config.paths import shipped_project


def test_every_shipped_run_resolves(folder):
    names = [path.stem for path in (folder.root / "config/runs").glob("*.yaml")]
    names.remove("glm_130b")  # test_glm_recipe.py gives it weights
    output = folder.snakemake("--dry-run", "--config", f"runs=[{','.join(names)}]")
    assert output.count("rule pretrain:") == len(names) >= 5


def test_all_is_the_recipes_under_a_slurm_profile(folder):
    output = folder.snakemake("--profile", "slurm-dcu", "--dry-run", "all")
    assert "glm_130b is left out" in output
    assert "weights: no file matches weights/glm-130b-sat.tar.part_*" in output
    for name in ("gpt2", "gpt2_345m", "gpt2_13b", "t5_small"):
        assert f"results/{name}/metrics.json" in output
    assert "results/demo/" not in output
    assert "llama_7b" not in output and "qwen3" not in output
    assert "nodes=24, tasks=96, gres=dcu:4" in output


@pytest.mark.slow
@pytest.mark.soak
def test_the_3d_demo_runs_the_whole_chain(folder):
    """CI runs it on Slurm, and this layout on one machine as the twin of gpt2_13b."""
    folder.edit("config/runs/demo_3d.yaml", "steps: 200", "steps: 10")
    output = folder.snakemake("results/demo_3d/metrics.json")
    assert "DP 2 x TP 2 x PP 2, ZeRO-1" in output
    metrics = json.loads((folder.root / "results/demo_3d/metrics.json").read_text())
    assert metrics["device"]["count"] == 8
    assert metrics["train"]["val_loss"] < 10


@pytest.mark.slow
@pytest.mark.soak
def test_the_glm_demo_fills_blanks_on_two_ranks(folder):
    """CI takes a GLM through the same steps as the twin of glm_130b."""
    folder.edit("config/runs/demo_glm.yaml", "steps: 200", "steps: 10")
    folder.snakemake("results/demo_glm/metrics.json")
    generated = folder.read_json("results/demo_glm/generation/generation.json")
    assert generated["tensor"] == 2
    text = generated["samples"][0]["text"]
    assert re.fullmatch(r"The Congress of the.* has passed.* for the people\.", text, re.DOTALL)
    assert "MASK" not in text


@pytest.mark.slow
@pytest.mark.soak
def test_the_llama_demo_beats_unigrams_and_exports_for_transformers(folder):
    folder.snakemake("results/demo_llama/metrics.json")
    trained = folder.read_json("results/demo_llama/trained.json")
    assert trained["val_loss"] < trained["unigram_val_loss"] - 1.5
    assert folder.read_json("results/demo_llama/model/config.json")["model_type"] == "llama"
    generated = folder.read_json("results/demo_llama/generation/generation.json")
    assert generated["tensor"] == 2 and generated["samples"][0]["text"].startswith("The Congress")


@pytest.mark.slow
@pytest.mark.soak
def test_the_moe_demo_stays_balanced_and_exports_as_mixtral(folder):
    output = folder.snakemake("results/demo_moe/metrics.json")
    assert "DP 2 (EP 2) x CP 2" in output
    metrics = folder.read_json("results/demo_moe/metrics.json")
    assert metrics["train"]["val_loss"] < metrics["train"]["unigram_val_loss"] - 1.5
    assert metrics["experts"]["collapsed_layers"] == []
    assert metrics["experts"]["idle_experts"] == 0
    assert metrics["prediction"]["problem"] is None
    assert metrics["plan"]["training"]["layout"] == metrics["train"]["layout"]
    assert folder.read_json("results/demo_moe/model/config.json")["model_type"] == "mixtral"
    generated = folder.read_json("results/demo_moe/generation/generation.json")
    assert generated["tensor"] == 2 and generated["samples"][0]["text"].startswith("The Congress")


@pytest.mark.slow
@pytest.mark.soak
def test_the_chat_demo_lowers_its_held_out_loss_and_answers(folder):
    folder.snakemake("results/demo_chat/metrics.json")
    validations = events(folder.root / "results/demo_chat", "validation")
    assert [event["after_step"] for event in validations] == [0, 10]
    assert validations[1]["val_loss"] < validations[0]["val_loss"] - 0.2
    answer = folder.read_json("results/demo_chat/generation/generation.json")["samples"][1]
    assert "Paris" in answer["text"] and answer["completion_ids"][-1] == 0


@pytest.mark.slow
def test_the_demo_from_a_built_wheel_beats_unigrams(tmp_path):
    """The new environment borrows this one's dependencies, but not its editable `snakelm`."""

    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True, timeout=1200)

    run(sys.executable, "-m", "build", "--outdir", tmp_path, shipped_project())
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert (packages / "snakelm/kernels/gpu/gemv.cu").exists()
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    run("venv/bin/snakelm", "init", "d")
    demo = [tmp_path / "venv/bin/snakelm", "run"]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(demo, cwd=tmp_path / "d", timeout=1200, **pipe)
    assert done.returncode == 0 and len(done.stdout.splitlines()) <= 40, done.stdout
    figures = r"loss \S+  lr \S+  grad \S+  \d+ tokens/s  MFU ([\d.]+%|n/a)  \S+GiB  ETA \S+$"
    lines = re.findall(rf"^step (\d+)/200  {figures}", done.stdout, re.MULTILINE)
    assert [step for step, _ in lines] == ["50", "100", "150", "200"], done.stdout
    assert re.search(r"Test loss \d\.\d+ ± 0\.\d+\.", done.stdout), done.stdout
    assert done.stdout.count("saving checkpoints/") == 4
    trained = json.loads((tmp_path / "d/results/demo/trained.json").read_text())
    assert trained["val_loss"] < trained["unigram_val_loss"] - 0.2
