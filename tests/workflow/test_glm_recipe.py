"""The glm_130b run's own rules, on a small model in the real formats."""

import shutil
import subprocess

import pytest
from pieces import write_ice_text_model
from sat_files import write_sat

from snakelm.config.section import read_yaml

FILE, TARGET = "config/runs/glm_130b.yaml", "results/glm_130b/metrics.json"


@pytest.fixture(scope="module")
def weights(folder, tmp_path_factory):
    made, weights = tmp_path_factory.mktemp("sat"), folder.root / "weights"
    write_sat(made / "glm-130b-sat", layers=2, hidden=32, ffn=48, vocab=150528)
    weights.mkdir()
    write_ice_text_model(weights / "ice_text.model")
    subprocess.run(["tar", "-cf", "whole.tar", "glm-130b-sat"], cwd=made, check=True)
    split = ["split", "-d", "-n", "60", made / "whole.tar", weights / "glm-130b-sat.tar.part_"]
    subprocess.run(split, check=True)
    del folder.environment["SNAKELM_DATA_DIR"]
    return weights


def test_the_recipe_asks_for_one_node_of_eight(folder, weights):
    output = folder.snakemake("--profile", "slurm-dcu", "--dry-run", "all")
    assert "left out" not in output
    assert "nodes=1, tasks=8, gres=dcu:8" in output
    assert "results/glm_130b/trained.json" not in output


def test_a_missing_part_is_named_before_any_job(folder, weights):
    part = weights / "glm-130b-sat.tar.part_37"
    aside = part.rename(folder.root / "aside")
    output = folder.snakemake(TARGET, status=1)
    aside.rename(part)
    assert "lacks weights/glm-130b-sat.tar.part_37" in output
    assert not (folder.root / "results/glm_130b").exists()


def test_an_id_outside_the_vocabulary_is_refused_before_any_job(folder, weights):
    (folder.root / "config/start_ids.csv").write_text("20005, 150528, 150001, 150004\n")
    assert "prompt 1 has the id 150528" in folder.snakemake(TARGET, status=1)
    assert not (folder.root / "data/weights").exists()


@pytest.mark.slow
def test_sixty_parts_become_text_on_eight_ranks(folder, weights):
    from mlflow import MlflowClient

    run = read_yaml(folder.root / FILE)
    run["model"] |= {"layers": 2, "hidden_size": 32, "heads": 8, "ffn_size": 48}
    run["inference"]["max_new_tokens"] = 4
    folder.write(FILE, run | {"needs_accelerators": False})
    (folder.root / "config/start_ids.csv").write_text("20005, 20010, 20011, 150001, 150004\n")

    folder.snakemake(TARGET)

    results = folder.root / "results/glm_130b"
    ids = list(map(int, (results / "generation/out").read_text().split()))
    assert ids[:5] == [20005, 20010, 20011, 150001, 150004]
    assert 5 < len(ids) <= 9
    assert max(ids) < 150008
    (sample,) = folder.read_json("results/glm_130b/generation/generation.json")["samples"]
    assert sample["text"] in (results / "generation/text.txt").read_text()
    metrics = folder.read_json(TARGET)
    assert (metrics["train"], metrics["inference"]["tensor"]) == (None, 8)
    assert metrics["model"]["parameters"] > 150528 * 32
    client = MlflowClient(f"sqlite:///{folder.root}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("snakelm").experiment_id])
    steps = {"download", "decompress", "convert", "gemm_profile", "inference", "report"}
    assert {run.info.run_name for run in runs} == {"glm_130b", *steps}

    for part in weights.glob("*.part_*"):
        part.unlink()
    shutil.rmtree(folder.root / "data/weights")
    assert "Nothing to be done" in folder.snakemake(TARGET)
    assert "no file matches" in folder.snakemake("--forceall", TARGET, status=1)
    assert (results / "model").exists()
    (folder.root / "config/start_ids.csv").write_text("20005, 150001, 150004\n")
    planned = folder.snakemake("--dry-run", TARGET)
    assert "rule inference:" in planned
    assert "rule convert:" not in planned
