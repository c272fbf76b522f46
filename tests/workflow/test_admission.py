"""What the plan refuses before anything is queued, and what it must let through."""

import shutil

import pytest
import yaml
from helpers import snakelm
from working_folder import show_accelerators

from snakelm.config.paths import run_folder, shipped_project
from snakelm.config.site import load_site
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.plan.schema import Plan
from snakelm.workflow.admission import Admission
from snakelm.workflow.runs import Runs, run_file

NAME = "gpt2_345m"
WHOLE = [("pretrain", NAME), ("convert", NAME), ("inference", NAME)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    shutil.copytree(shipped_project() / "config", tmp_path / "config")
    monkeypatch.chdir(tmp_path)


def change(path, **sections):
    values = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(values | sections))


def admit(steps, queued=(), on_cluster=True, is_lenient=False):
    site = load_site()
    admission = Admission(Runs(DataStore(site.data_folder)), site, on_cluster, is_lenient)
    admission.check(steps, queued)
    return admission


def overfill():
    train = {"steps": 1, "global_batch_size": 64, "micro_batch_size": 16}
    change(run_file(NAME), train=train)


def test_a_layout_that_cannot_fit_is_refused_with_one_that_does():
    overfill()
    with pytest.raises(UserError, match=r"(?s)not to fit Z100.*GiB.*ignore_plan=true") as refusal:
        admit(WHOLE)
    settings = str(refusal.value).partition("this would fit: ")[2].partition(".\n")[0].split()
    assert settings
    arguments = [f"--set={each}" for each in settings]
    assert '"fits": true' in snakelm("plan", NAME, "--device=Z100", "--json", *arguments).stdout


def test_generation_that_cannot_fit_is_refused_before_the_training():
    change(run_file("gpt2_13b"), inference={"tensor": 1})
    with pytest.raises(UserError, match=r"(?s)not to fit Z100.*would fit:.*inference\."):
        admit([("pretrain", "gpt2_13b"), ("inference", "gpt2_13b")])


def test_what_is_finished_queued_or_insisted_on_is_not_refused(capsys):
    overfill()
    admit([("inference", NAME), ("report", NAME)])
    admit(WHOLE[1:], queued={NAME})
    assert "warning" not in capsys.readouterr().err
    admit(WHOLE, is_lenient=True)
    assert "Going on, since ignore_plan is set" in capsys.readouterr().err


def test_the_plan_is_stored_and_outlasts_later_steps():
    admit([("pretrain", "gpt2")]).store_plan("gpt2")
    change(run_file("gpt2"), parallel={"data": 2})
    admit([("inference", "gpt2")]).store_plan("gpt2")
    plan = Plan.read(run_folder("gpt2").plan)
    assert (plan.device.name, plan.training.devices) == ("Z100", 4)


def test_an_unknown_device_gets_a_notice_and_no_plan(tmp_path, capsys):
    nodes = {"cpu": {}, "default": {"device": "X9", "count": 4}}
    change(tmp_path / "config/site.yaml", nodes=nodes, placement={})
    admit([("pretrain", "gpt2")]).store_plan("gpt2")
    assert "X9, which config/devices.yaml lacks" in capsys.readouterr().err
    assert not run_folder("gpt2").plan.exists()


def test_a_workstation_is_held_to_its_own_devices(tmp_path, monkeypatch):
    change(run_file(NAME), train={"global_batch_size": 256, "micro_batch_size": 64})
    show_accelerators(tmp_path, monkeypatch, 4, "Tesla V100-SXM2-16GB")
    with pytest.raises(UserError, match="not to fit V100"):
        admit(WHOLE, on_cluster=False)


def test_checkpoints_beyond_the_free_disk_are_refused():
    saves = {"steps": 10**6, "save_every": 1, "keep_checkpoints": 10**6, "global_batch_size": 16}
    change(run_file("gpt2"), train=saves)
    with pytest.raises(UserError, match=r"GB free. That is 36[\d,.]+ GB for gpt2's checkpoints"):
        admit([("pretrain", "gpt2")])


def test_a_quota_counts_what_is_there_and_all_runs_together(tmp_path):
    change(tmp_path / "config/site.yaml", quota_gb=1)  # each of them writes 0.85 GB
    shutil.copy(run_file("gpt2"), run_file("other"))
    admit([("pretrain", "gpt2")])
    with pytest.raises(UserError, match=r"1.7 GB more .* quota_gb \(1\)"):
        admit([("pretrain", "gpt2"), ("pretrain", "other")])
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/large").open("wb") as file:
        file.truncate(6 * 10**8)
    with pytest.raises(UserError, match=r"leaves 400 MB"):
        admit([("pretrain", "gpt2")])


def test_only_what_a_due_step_writes_is_counted(tmp_path):
    change(tmp_path / "config/site.yaml", quota_gb=0.2)  # the export takes 0.12 GB
    admit([("convert", "gpt2")])


def test_a_checkpoint_of_the_same_layout_outweighs_the_prediction(tmp_path, tiny, unbroken, capsys):
    (tmp_path / "config/devices.yaml").write_text("Z100: {memory_gb: 0.001}")
    change(run_file("demo"), **tiny.run(train={"steps": 40, "device": "auto"}).model_dump())
    with pytest.raises(UserError, match=r"set nodes\.default\.device"):
        admit([("pretrain", "demo")])
    shutil.copytree(unbroken / "checkpoints", run_folder("demo").checkpoints)
    admit([("pretrain", "demo")])
    assert "but has trained like this" in capsys.readouterr().err
