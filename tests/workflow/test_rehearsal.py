"""What is rehearsed. A rehearsal neither stands in for a real run nor replaces one."""

import json
import re
import shutil

import pytest
from tiny import events
from working_folder import Folder, show_accelerators

from snakelm.checkpoint.sizing import architecture_of_run, find_run_file
from snakelm.config import load_run
from snakelm.config.paths import run_folder, shipped_project
from snakelm.config.site import load_site
from snakelm.config.twin import twin_of
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.models import attention_of
from snakelm.plan.machine import find_machine
from snakelm.plan.planner import plan_run
from snakelm.steps.rehearsal import fit_here, shortfall
from snakelm.steps.settings import record_start
from snakelm.workflow.rehearsal import Rehearsals
from snakelm.workflow.runs import Runs, run_file

RECIPES = ("gpt2", "gpt2_345m", "gpt2_13b", "t5_small", "glm_130b")
FILE, TARGET = "config/runs/gpt2_13b.yaml", "results/gpt2_13b/metrics.json"
PROFILE = ("--profile", "slurm-dcu")
COMMAND = f"snakemake --profile slurm-dcu {TARGET}"


def shipped(name, *overrides):
    return load_run(find_run_file(name), overrides)


def outputs(said):
    return " ".join(re.findall(r"^    output: (.*)", said, re.MULTILINE))


def snapshot(folder):
    files = filter(lambda path: path.is_file(), (folder.root / "results").rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.parametrize(
    ("name", "overrides", "present", "reason"),
    [
        ("gpt2_13b", [], 0, "needs 96 accelerators, and this machine has none"),
        ("glm_130b", [], 4, "needs 8 accelerators, and this machine has 4"),
        ("gpt2", [], 4, None),
        ("gpt2", ["train.device=cpu"], 0, None),
        ("gpt2", ["needs_accelerators=false"], 0, None),
        ("demo_3d", [], 0, None),
        ("demo_3d", [], 1, None),
        ("demo", ["train.device=cuda"], 0, "needs 2 accelerators"),
        (
            "gpt2_13b",
            ["needs_accelerators=false", "model.layers=1024", "model.ffn_size=163840"],
            0,
            "needs 96",
        ),
    ],
)
def test_what_needs_accelerators(tmp_path, monkeypatch, name, overrides, present, reason):
    show_accelerators(tmp_path, monkeypatch, present)
    found = shortfall(name, shipped(name, *overrides))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("name", "overrides", "layout", "generating"),
    [
        ("gpt2_13b", [], "DP 2 x TP 2 x PP 2, ZeRO-1", 2),
        ("gpt2_13b", ["parallel.schedule=interleaved"], "DP 2 x TP 2 x PP 2, ZeRO-1", 2),
        ("gpt2", ["parallel.zero=3"], "DP 2 x TP 1 x PP 1, ZeRO-3", 1),
        ("t5_small", [], "DP 2 x TP 1 x PP 1, ZeRO-0", 1),
        ("glm_130b", [], "DP 1 x TP 1 x PP 1, ZeRO-0", 2),
        ("llama_7b", ["model.kv_heads=8"], "DP 2 x TP 1 x PP 1, ZeRO-3", 1),
    ],
)
def test_a_twin_keeps_the_kinds_of_parallelism_and_nothing_large(
    name, overrides, layout, generating
):
    run = shipped(name, *overrides)
    twin = twin_of(run)
    assert (str(twin.parallel), twin.inference.tensor) == (layout, generating)
    assert (twin.model.family, twin.parallel.schedule) == (run.model.family, run.parallel.schedule)
    assert (twin.weights, twin.tokenizer, twin.data.dataset) == (None, "gpt2", "sotu")
    assert (twin.train.device, twin.train.precision, twin.inference.dtype) == (
        "cpu",
        "fp32",
        "fp32",
    )
    assert (twin.data.pairs is not None) == (name == "t5_small")
    assert architecture_of_run(twin).parameters < (8e6 if name == "llama_7b" else 4e6)  # untied
    assert (attention_of(twin.model).group_size > 1) == (name == "llama_7b")


@pytest.mark.parametrize(
    ("overrides", "axes"),
    [
        ([], {"data": 2, "expert": 2, "pipeline": 2}),
        (["parallel.context=4"], {"data": 2, "expert": 2, "context": 2, "pipeline": 2}),
        (
            ["parallel.context=2", "parallel.tensor=2", "parallel.sequence=true"],
            {"data": 2, "expert": 2, "context": 2, "pipeline": 2},
        ),
        (
            ["parallel.context=2", "parallel.tensor=2", "parallel.expert=1"],
            {"context": 2, "tensor": 2, "pipeline": 2},
        ),
    ],
)
def test_a_twin_has_few_experts_and_eight_ranks_at_most(overrides, axes):
    twin = twin_of(shipped("qwen3_30b_a3b", *overrides))
    assert {axis: size for axis, size in twin.parallel.axes.items() if size > 1}.keys() <= {*axes}
    assert all(getattr(twin.parallel, axis) == size for axis, size in axes.items())
    assert twin.parallel.ranks <= 8 and 2 < twin.model.experts <= 8


@pytest.mark.parametrize(("name", "present"), [("gpt2", 0), ("gpt2_345m", 2), ("t5_small", 1)])
def test_the_settings_for_the_devices_present_fit_and_end_the_rehearsing(
    tmp_path, monkeypatch, store, name, present
):
    show_accelerators(tmp_path, monkeypatch, present, "Tesla V100-SXM2-16GB")
    settings, _ = fit_here(shipped(name), store)
    run = shipped(name, *settings)
    assert plan_run(run, find_machine("V100" if present else "cpu")).fits
    assert shortfall(name, run) is None


def test_no_settings_are_guessed(tmp_path, monkeypatch, store):
    show_accelerators(tmp_path, monkeypatch, 1, "Tesla V100-SXM2-16GB")
    assert fit_here(shipped("glm_130b"), store)[0] is None
    show_accelerators(tmp_path, monkeypatch, 2, "Unheard-of X9")
    settings, advice = fit_here(shipped("gpt2"), store)
    assert settings is None
    assert "Unheard-of X9, which config/devices.yaml lacks" in advice


def test_slices_of_a_card_are_counted(tmp_path, monkeypatch):
    show_accelerators(tmp_path, monkeypatch, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert "this machine has 2" in shortfall("gpt2", shipped("gpt2"))


def test_a_submitted_run_is_not_rehearsed_where_its_job_cannot_be_seen(tmp_path, monkeypatch):
    shutil.copytree(shipped_project() / "config", tmp_path / "config")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    record_start(run_folder("gpt2"), "cluster")
    run_file("t5_small").write_text(
        run_file("t5_small").read_text().replace("data: 8", "tensor: 8")
    )
    runs, site = Runs(DataStore(tmp_path)), load_site()
    rehearsals = Rehearsals(runs, site, on_cluster=False)
    assert "started on a cluster" in str(rehearsals.refusal("gpt2"))
    assert Rehearsals(runs, site, on_cluster=False, wanted=False).mode("gpt2") == "real"
    with pytest.raises(UserError, match="1x1 cannot hold whole replicas"):
        rehearsals.announce("t5_small")


@pytest.mark.slow
def test_the_recipes_rehearse_without_their_own_downloads_or_files(folder):
    said = folder.snakemake("--dry-run", "--config", f"runs=[{','.join(RECIPES)}]")
    for name in RECIPES:
        assert f"This is a rehearsal. {name} needs" in said
        assert f"results/{name}/rehearsal/model" in outputs(said)
        assert f"results/{name}/model" not in outputs(said)
    assert not re.search("oscar|parquet-|t5-small|weights/", outputs(said))


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory, store):
    folder = Folder(tmp_path_factory.mktemp("rehearsed") / "work", store)
    folder.said = folder.snakemake(TARGET)
    return folder


@pytest.fixture
def copy(rehearsed, tmp_path, store):
    """Of the rehearsed folder, with .snakemake/ lost."""
    folder = Folder(tmp_path / "work", store)
    shutil.copytree(rehearsed.root / "results", folder.root / "results")
    return folder


@pytest.mark.slow
def test_the_13b_run_is_planned_and_its_twin_runs_every_kind_of_parallelism(rehearsed):
    from mlflow import MlflowClient

    metrics = rehearsed.read_json(TARGET)
    assert (metrics["mode"], metrics["train"], metrics["inference"]) == ("rehearsal", None, None)
    assert round(metrics["model"]["parameters"] / 1e9, 1) == 13.1
    assert (metrics["plan"]["fits"], metrics["plan"]["training"]["devices"]) == (True, 96)
    assert metrics["rehearsal"]["train"]["final_loss"] < 10.5  # 10.8 at random
    results = rehearsed.root / "results/gpt2_13b"
    (start,) = events(results / "rehearsal", "start")
    assert (start["tags"]["ranks"], start["tags"]["precision"]) == (8, "fp32")
    assert "DP 2 x TP 2 x PP 2, ZeRO-1" in rehearsed.said
    assert not (results / "checkpoints").exists()
    assert COMMAND in rehearsed.said[-600:]

    client = MlflowClient(f"sqlite:///{rehearsed.root}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("snakelm").experiment_id])
    parents = {run.info.run_name for run in runs if "mlflow.parentRunId" not in run.data.tags}
    assert len(parents) == 2
    assert all("rehearsal" in name for name in parents)
    assert "gpt2_13b: only a rehearsal, complete" in rehearsed.snakelm("status")
    assert "Nothing to be done" in rehearsed.snakemake(TARGET)


@pytest.mark.slow
def test_an_edit_refreshes_the_plan_and_only_another_kind_of_layout_the_twin(copy):
    copy.edit(FILE, "data: 6, tensor: 4, pipeline: 4", "data: 2, tensor: 2, pipeline: 2")
    copy.snakemake(TARGET)
    assert "report" in copy.rules() and "pretrain" not in copy.rules()
    plan = copy.read_json(TARGET)["plan"]
    assert (plan["training"]["devices"], plan["fits"]) == (8, False)

    copy.edit(FILE, "data: 2, tensor: 2, pipeline: 2, zero: 1", "data: 1")
    copy.edit(FILE, "{tensor: 4, ", "{")
    copy.edit("config/site.yaml", "device: Z100 #", "device: X9 #")
    assert "X9, which config/devices.yaml lacks" in copy.snakemake(TARGET)
    (start,) = events(copy.root / "results/gpt2_13b/rehearsal", "start")
    assert (start["tags"]["ranks"], copy.read_json(TARGET)["plan"]) == (1, None)


@pytest.mark.slow
def test_under_a_profile_the_real_run_is_due_despite_the_rehearsal(copy):
    said = copy.snakemake(*PROFILE, "--dry-run", TARGET)
    assert "nodes=24, tasks=96, gres=dcu:4" in said
    assert {TARGET, "results/gpt2_13b/trained.json"} <= set(re.split("[, ]", outputs(said)))
    assert "rehearsal" not in outputs(said)
    assert "give --profile" in copy.snakemake("--executor", "slurm", "--jobs=1", TARGET, status=1)


@pytest.mark.slow
def test_a_real_checkpoint_or_result_is_left_alone(copy, unbroken):
    results = copy.root / "results/gpt2_13b"
    shutil.copytree(unbroken / "checkpoints", results / "checkpoints")
    before = snapshot(copy)
    said = copy.snakemake(TARGET, status=1)
    assert "Its real run has begun" in said
    assert "results/gpt2_13b/checkpoints/" in said
    assert COMMAND in said
    assert not json.loads(copy.snakelm("status", "--json"))["runs"][0]["is_rehearsal"]
    assert snapshot(copy) == before

    shutil.rmtree(results / "checkpoints")
    shutil.copy(results / "rehearsal/metrics.json", results)  # a measured one
    copy.edit(FILE, "steps: 1300", "steps: 2600")
    before = snapshot(copy)
    said = copy.snakemake(TARGET)
    assert "gpt2_13b: complete" in said
    assert "Nothing to be done" in said
    assert "Its real run has begun" in copy.snakemake("--forceall", TARGET, status=1)
    assert snapshot(copy) == before


@pytest.mark.slow
@pytest.mark.soak
def test_the_twins_of_t5_and_glm_need_no_weights(tmp_path, store):
    folder = Folder(tmp_path / "work", store)
    folder.snakemake("--config", "runs=[t5_small,glm_130b]")
    t5, glm = (folder.read_json(f"results/{name}/metrics.json") for name in RECIPES[3:])
    assert round(t5["model"]["parameters"] / 1e6, 1) == 60.5
    assert "rouge1" in folder.read_json("results/t5_small/rehearsal/trained.json")["scores"]
    assert round(glm["model"]["parameters"] / 1e9, 1) == 128.7
    assert (glm["plan"]["fits"], glm["rehearsal"]["inference"]["tensor"]) == (True, 2)
    (sample,) = folder.read_json("results/glm_130b/rehearsal/generation/generation.json")["samples"]
    assert re.fullmatch(r"The Congress of the.* has passed a law\.", sample["text"], re.DOTALL)
    assert "MASK" not in sample["text"]


@pytest.mark.slow
@pytest.mark.soak
def test_the_7b_llama_is_planned_for_its_own_cards(tmp_path, store):
    folder = Folder(tmp_path / "work", store)
    assert "K100_AI" in folder.snakemake("results/llama_7b/metrics.json")
    metrics = folder.read_json("results/llama_7b/metrics.json")
    assert metrics["model"]["parameters"] == 6_738_415_616  # as Meta's
    assert (metrics["plan"]["fits"], metrics["plan"]["training"]["devices"]) == (True, 64)
    assert folder.read_json("results/llama_7b/rehearsal/model/config.json")["model_type"] == "llama"


@pytest.mark.slow
@pytest.mark.soak
def test_qwen3_with_experts_is_planned_for_bw1000_nodes(tmp_path, store):
    folder = Folder(tmp_path / "work", store)
    assert "BW1000" in folder.snakemake("results/qwen3_30b_a3b/metrics.json")
    metrics = folder.read_json("results/qwen3_30b_a3b/metrics.json")
    assert metrics["model"]["parameters"] == 30_532_122_624  # as the released model has
    assert (metrics["plan"]["fits"], metrics["plan"]["training"]["nodes"]) == (True, 8)
    exported = folder.read_json("results/qwen3_30b_a3b/rehearsal/model/config.json")
    assert exported["model_type"] == "qwen3_moe"
