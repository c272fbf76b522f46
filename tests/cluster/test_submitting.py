"""What reaches a real controller, and what is refused before it does."""

import json
import os
import re
import signal
import sys

import pytest
from helpers import SNAKELM, wait_until
from infer.tiny_model import RandomWeights
from tiny import assert_equivalent, events

from snakelm.config import InferenceConfig
from snakelm.infer.generate import generate

pytestmark = pytest.mark.cluster
PROFILE = ("--profile", "slurm-dcu")
TARGET = "results/gpt2_13b/metrics.json"
ANY_DISK = ("--config", "ignore_plan=true")  # the lab has no room for checkpoints of 157 GB
LONG = {"count": 4, "time_limit_minutes": 5000}


def queue_training(folder, lab, tiny, profile):
    """The 13B run on a corpus that is ready, so that training is its first job."""
    run = "config/runs/gpt2_13b.yaml"
    folder.edit(run, "{dataset: oscar}", f"{{prefix: {tiny.root / 'corpus'}}}")
    folder.snakelm("run", "--detach", "--profile", profile, TARGET, *ANY_DISK)
    wait_until(lambda: lab.jobs(folder), period=0.5)
    status = json.loads(folder.snakelm("status", "--json"))
    (job,) = lab.jobs(folder)
    assert status["runs"][0]["job"].startswith(f"{job['JobId']} PENDING")
    assert [int(entry.split()[0]) for entry in status["workflows"]] == folder.workflows()
    assert f"Job         {job['JobId']} PENDING" in folder.snakemake(TARGET, status=1)
    assert not (folder.root / "results/gpt2_13b/rehearsal").exists()
    os.killpg(*folder.workflows(), signal.SIGINT)
    wait_until(lambda: lab.jobs(folder)[0]["JobState"] == "CANCELLED", period=0.5)
    return job


def test_the_13b_run_asks_for_24_nodes_and_96_ranks(folder, lab, tiny, gpt2_tokenizer):
    folder.edit("config/site.yaml", "partition: null", "partition: big")
    folder.edit("config/site.yaml", "doctor_from_nodes: 4", "doctor_from_nodes: 25")
    folder.edit("config/site.yaml", "# exclusive: true", "exclusive: true")
    job = queue_training(folder, lab, tiny, "slurm-dcu")
    assert job["Comment"] == "rule_pretrain_wildcards_gpt2_13b"
    assert (job["NumNodes"], job["NumTasks"], job["CPUs/Task"]) == ("24-24", "96", "8")
    assert job["TresPerNode"].endswith("dcu:4")
    assert (job["TimeLimit"], job["OverSubscribe"]) == ("12:00:00", "NO")
    assert folder.read_json("results/gpt2_13b/plan.json")["training"]["nodes"] == 24


@pytest.mark.parametrize("gres", [None, "gpu:v100-32"])
def test_the_gpu_profile_checks_two_nodes_before_a_large_run(
    folder, lab, tiny, gpt2_tokenizer, gres
):
    nodes = {"cpu": {}, "default": {"count": 8, "exclude": ["z[1-3]"], "gres": gres}}
    folder.write("config/site.yaml", {"partition": "big", "doctor_from_nodes": 2, "nodes": nodes})
    folder.edit("config/runs/gpt2_13b.yaml", "data: 6", "data: 1")
    job = queue_training(folder, lab, tiny, "slurm-gpu")
    assert job["Comment"] == "rule_doctor_wildcards_gpt2_13b"
    assert (job["NumNodes"], job["NumTasks"], job["ExcNodeList"]) == ("2-2", "16", "z[1-3]")
    assert job["TresPerNode"].endswith(f"{gres or 'gpu'}:8")


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ({"partition": "dcuu"}, "Slurm has no partition dcuu. Did you mean dcu?"),
        ({}, "not available. It needs 24 node(s), and 2 would do"),
        ({"partition": "big", "nodes": {"cpu": {}, "default": LONG}}, "limit is 720 minutes"),
        ({"nodes": {"cpu": {}, "default": {"count": 2}}}, "parallel.tensor (4) must fit"),
        ({"partition": "big", "runtime": {"image": "none.sif"}}, "none.sif"),
        ({"partition": "big", "quota_gb": 100}, "GB for gpt2_13b's checkpoints"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_queued(folder, lab, site, message):
    folder.write("config/site.yaml", site)
    output = folder.snakemake(*PROFILE, TARGET, status=1)
    assert message in output
    assert "Traceback" not in output
    assert not lab.jobs(folder)


def test_a_profile_with_another_executor_is_refused(folder, lab):
    folder.edit("profiles/slurm-dcu/config.yaml", "executor: snakelm", "executor: slurm")
    output = folder.snakemake(*PROFILE, "results/demo/doctor.json", status=1)
    assert "needs `executor: snakelm`" in output
    assert not lab.jobs(folder)


def test_all_leaves_out_what_the_cluster_cannot_place(folder):
    folder.edit("config/site.yaml", ", t5_small: large", "")
    folder.edit("config/runs/t5_small.yaml", "micro_batch_size: 32", "micro_batch_size: 4")
    output = folder.snakemake(*PROFILE, "--dry-run", "all")
    assert "gpt2_13b is left out. Slurm cannot run pretrain of gpt2_13b" in output
    assert "results/gpt2_13b/" not in output
    assert "2x8-b4 of t5_small needs 8 devices in a node" in output
    assert "point=2x8" not in output
    assert "point=1x1" in output
    assert "results/gpt2/metrics.json" in output


def test_the_trainer_joins_a_bare_srun_across_nodes(lab, tiny, unbroken, out):
    arguments = tiny.arguments(out, parallel={"data": 2, "tensor": 2, "zero": 1})
    srun = ["env", "MASTER_ADDR=127.0.0.1", "srun", "-N2", "-n4", "--ntasks-per-node=2"]
    lab.run(*srun, *SNAKELM, *arguments)
    assert [(e["tags"]["ranks"], e["tags"]["hosts"]) for e in events(out, "start")] == [(4, 2)]
    assert_equivalent(out, unbroken)


ASK = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2])
answer = client.completions.create(model="tiny", prompt="a b", temperature=0, max_tokens=9)
print(ascii(answer.choices[0].text))
"""


def test_a_server_is_queued_says_how_to_reach_it_and_ends_cleanly(folder, lab):
    model = RandomWeights().save(folder.root / "tiny")
    said = folder.snakelm("serve", "tiny", *PROFILE, "--tp=2", "--device=cpu", "--minutes=30")
    (job,) = lab.jobs(folder)
    assert (job["NumTasks"], job["TimeLimit"]) == ("2", "00:30:00")
    address, port = re.search(r"Serving tiny at (http://127.0.0.1:(\d+)/v1)", said).groups()
    assert re.search(rf"ssh -N -L 8000:127.0.0.1:{port} -J \S+ {job['NodeList']}`", said)
    key, settings = re.search(r"API key: (\S+)", said)[1], {"greedy": True, "max_new_tokens": 9}
    (expected,) = generate(model, InferenceConfig(prompts=["a b"], **settings)).samples
    assert lab.run(sys.executable, "-c", ASK, address, key).strip() == ascii(expected.completion)

    log = folder.root / f".snakemake/slurm_logs/{job['JobId']}.log"
    script = lab.run("scontrol", "write", "batch_script", job["JobId"], "-")
    assert key not in script + log.read_text() + lab.run("ps", "-eww", "-o", "args") + repr(job)
    lab.run("scancel", "--batch", "--signal=USR1", job["JobId"])  # as before its time limit
    wait_until(lambda: lab.jobs(folder)[0]["JobState"] != "RUNNING", period=0.5)
    wait_until(lambda: lab.jobs(folder)[0]["JobState"] != "COMPLETING", period=0.5)
    assert lab.jobs(folder)[0]["JobState"] == "COMPLETED", log.read_text()
