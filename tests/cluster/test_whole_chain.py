"""The demos through Slurm and Apptainer, on nodes that have no network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from other_user import other_user
from slurm_lab import USERS_VARIABLES, slurm_lab
from tiny import events
from tiny_tasks import write_task
from working_folder import Folder

from snakelm.config import load_run
from snakelm.config.paths import shipped_project
from snakelm.core.files import sha256_of

pytestmark = pytest.mark.cluster
PROFILE = ("--profile", "slurm-dcu")
NO_DEVICES = {"devices": "none"}  # the lab's gres stands for no hardware
PROMPT = """It's "the" $(touch x) `Congress`"""


def shorten(folder, name):
    folder.edit(f"config/runs/{name}.yaml", "steps: 200", "steps: 4")
    folder.edit(f"config/runs/{name}.yaml", "eval_batches: 8", "eval_batches: 1")
    folder.edit(f"config/runs/{name}.yaml", "max_new_tokens: 40", "max_new_tokens: 4")


def test_the_3d_demo_on_two_nodes_in_a_built_image(lab, cpu_sif, tmp_path, store, demo_prefix):
    root = tmp_path / "it's a $(touch x) folder"
    folder = Folder(root, store, [*lab.inside, sys.executable], lab.variables)
    shorten(folder, "demo_3d")
    corpus = """it's "my" $(touch x) corpus"""
    for extension in (".bin", ".idx"):
        shutil.copy(f"{demo_prefix}{extension}", tmp_path / f"{corpus}{extension}")
    run = load_run(root / "config/runs/demo_3d.yaml").model_dump()
    run["data"] = {"prefix": str(tmp_path / corpus), "split": "90,10"}
    run["inference"]["prompts"] = [PROMPT]
    folder.write("config/runs/demo_3d.yaml", run)
    site = {
        "runtime": {"image": str(cpu_sif)} | NO_DEVICES,
        "nodes": {"cpu": {}, "default": {"count": 4, "numa_nodes": [0, 0, 0, 0]}},
        "doctor_from_nodes": 2,
        "folders": {"results": str(tmp_path / "scratch space")},
    }
    folder.write("config/site.yaml", site)

    folder.snakemake(*PROFILE, "all", "--config", "runs=[demo_3d]")

    out = tmp_path / "scratch space/demo_3d"
    (start,) = events(out, "start")
    assert (start["tags"]["ranks"], start["tags"]["hosts"]) == (8, 2)
    metrics = folder.read_json("results/demo_3d/metrics.json")
    assert metrics["device"]["count"] == 8
    assert metrics["provenance"]["image"] == f"sha256:{sha256_of(cpu_sif)}"
    (sample,) = folder.read_json("results/demo_3d/generation/generation.json")["samples"]
    assert sample["prompt"] == PROMPT
    assert not list(tmp_path.rglob("x"))
    asked = [
        (job["Comment"].split("_")[1], job["NumTasks"], job.get("TresPerNode", "")[-5:])
        for job in lab.jobs(folder)
    ]
    assert asked == [
        ("doctor", "8", "dcu:4"),
        ("pretrain", "8", "dcu:4"),
        ("convert", "1", ""),
        ("gemm", "1", "dcu:1"),
        ("inference", "2", "dcu:2"),
    ]


@pytest.fixture
def python_without_torch(tmp_path):
    venv.create(tmp_path / "host")
    (packages,) = (tmp_path / "host").glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("torch", "functorch")):
            (packages / entry.name).symlink_to(entry)
    python = tmp_path / "host/bin/python"
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    return python


@pytest.fixture
def user(tmp_path, image_cache):
    with other_user(tmp_path / "home") as user:
        # The images stay root's, as a site's are.
        os.chown(image_cache, user.id, user.id)
        caches = [path for path in image_cache.iterdir() if path.is_dir()]
        user.own(tmp_path, *(path for path in caches if not path.name.startswith("root-")))
        tmp_path.chmod(0o755)
        programs = [Path(sys.base_prefix), Path(sys.prefix), Path(shutil.which("apptainer")).parent]
        user.let_reach([*programs, shipped_project(), image_cache, tmp_path])
        yield user


def test_the_demo_as_a_user_under_a_qos_from_a_host_without_torch_in_a_bare_image(
    python_without_torch, bare_sif, image_cache, user, tmp_path
):
    """It replaces a rehearsal's result, of which Snakemake has no record.

    The image has no harness, and the host that has it no torch.
    """
    python = [*user.become, python_without_torch]
    folder = Folder(tmp_path / "work", None, python, user.variables | USERS_VARIABLES)
    shorten(folder, "demo")
    folder.edit("config/runs/demo.yaml", "\ntrain:", "\nneeds_accelerators: true\ntrain:")
    elsewhere = tmp_path / "elsewhere"  # which the container must be given
    elsewhere.mkdir()
    (elsewhere / "news.txt").write_text("The Congress shall meet today. " * 9)
    listed = f"texts: {{news: {elsewhere}/news.txt}}, tasks: [{write_task(elsewhere, 'choice')}]"
    folder.edit("config/runs/demo.yaml", "test_tokens: 30000", f"test_tokens: 256, {listed}")
    target = "results/demo/metrics.json"
    (folder.root / target).parent.mkdir(parents=True)
    (folder.root / target).write_text('{"mode": "rehearsal"}')
    site = {
        "runtime": {"image": str(bare_sif)} | NO_DEVICES,
        "folders": {"cache": str(image_cache)},
    }
    folder.write("config/site.yaml", site | {"account": "physics", "qos": "normal"})
    user.own(folder.root, elsewhere)
    (tmp_path / "slurm").mkdir()

    with slurm_lab(tmp_path / "slurm", accounting=True, user=user) as lab:
        lab.account("modify qos normal set MaxWall=20")
        folder.environment |= lab.login_variables()
        folder.snakemake(*PROFILE, "all", "--config", "runs=[demo]")
        measured = folder.read_json(target)
        assert "demo: complete" in folder.snakemake(target)
        recorded = lab.run("sacct", "-anXP", "--format=User,Account,Timelimit,State").split()
        steps = [job["Comment"].split("_")[1] for job in lab.jobs(folder)]

    chain = ["decompress", "preprocess", "pretrain", "convert", "gemm", "inference"]
    assert [step for step in steps if step != "evaluate"] == chain and len(steps) == len(chain) + 1
    scores = {(each["name"], each["metric"]): each for each in measured["evaluation"]["scores"]}
    assert 0 < scores["test share", "loss"]["value"] < scores["test share", "loss"]["chance"]
    assert scores["news", "bits_per_byte"]["value"] > 0
    assert scores["choice", "acc"]["examples"] == 6
    assert recorded == [f"{user.name}|physics|00:20:00|COMPLETED"] * len(steps)
    assert measured["train"]["steps"] == 4
    assert (measured["mode"], measured["rehearsal"]) == ("measured", None)
    assert folder.read_json(target) == measured
    arguments = ["generate", "results/demo", "--prompt", "The Congress", "--max-new-tokens=2"]
    assert "snakelm exec" in folder.snakelm(*arguments, status=1)
    assert "The Congress" in folder.snakelm("exec", *arguments)
