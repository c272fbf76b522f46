"""One contract, kept by the real Docker and the real Apptainer."""

import json
import os
import signal
import subprocess
import sys

import pytest
import yaml
from helpers import snakelm

from snakelm.config.paths import STEPS, RunFolder, shipped_project
from snakelm.core.errors import UserError
from snakelm.core.files import sha256_of
from snakelm.workflow.runtime.cache import ImageRecord

pytestmark = pytest.mark.cluster
AWKWARD = 'it\'s "$(touch run)" `a`, b: $HOME'


@pytest.fixture(scope="module")
def docker_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(params=["docker", "apptainer"])
def settings(request, site, image_cache, docker_cache):
    """Docker runs the image that is built, and Apptainer a bare one, with packages bound in."""
    if request.param == "docker":
        base = request.getfixturevalue("base_image")
        settings = {"build": "cpu", "base": base, "cache": docker_cache}
    else:
        settings = {"image": str(request.getfixturevalue("bare_sif")), "cache": image_cache}
    (site.root / "env.sh").write_text('export SOURCED="$UNSET$(command -v python3)"')
    settings["env_script"] = "env.sh"
    site.set(**settings).prepare()
    return settings


def test_a_task_sees_its_own_variables_and_the_images_python(site, settings):
    site.set(**settings, variables={"TEXT": AWKWARD}).check()
    own = {"SLURM_PROCID": "3", "HIP_VISIBLE_DEVICES": "1", "NCCL_X": AWKWARD, "SNAKELM_X": ""}
    host = os.environ | own | {"PYTHONPATH": "/of/the/host"}
    expression = "[dict(os.environ), sys.argv[2], sys.flags.no_user_site, os.getcwd()]"
    seen, argument, no_user_site, folder = site.evaluate(expression, AWKWARD, env=host)
    assert seen.items() >= (own | {"TEXT": AWKWARD, "SOURCED": "/usr/bin/python3"}).items()
    assert (argument, no_user_site, folder) == (AWKWARD, 1, str(site.root))
    assert "touch run" not in " ".join(site.command("step").arguments)
    assert "/of/the/host" not in seen["PYTHONPATH"]
    assert seen["SNAKELM_IMAGE"] == ImageRecord.read(site.runtime.cache.image_record).digest


def test_paths_lead_to_the_same_files(site, settings, tmp_path):
    outside, mounted = tmp_path / AWKWARD, tmp_path / "mounted"
    for folder in (outside, mounted):
        folder.mkdir()
    (site.root / "results").symlink_to(outside)
    # Apptainer would otherwise show all of /tmp, where these lie.
    options = ["--no-mount=tmp"] if "image" in settings else []
    site.set(**settings, mounts=[f"{mounted}:/mnt:ro"], options=options)
    expression = (
        "[open('results/made', 'w').write('x'), os.statvfs('/mnt').f_flag & os.ST_RDONLY, "
        "os.path.exists(sys.argv[2])]"
    )
    assert site.evaluate(expression, sys.prefix, visible=[site.root / "results"]) == [1, 1, False]
    assert (outside / "made").read_text() == "x"


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_signals_and_the_exit_status_pass_the_engine(site, settings, number):
    assert site.answer_to(number) == (number.name, 75)


def test_snakelm_comes_from_the_host_with_its_tables(site, settings):
    command = site.runtime.command(["--version"], devices=True, visible=[], variables={})
    version = subprocess.check_output(command.arguments, env=command.environment(), text=True)
    assert version == snakelm("--version").stdout
    table = str(shipped_project() / "config/devices.yaml")
    assert site.evaluate("os.path.exists(sys.argv[2])", table)


def test_what_an_image_lacks_is_refused(site, settings):
    with pytest.raises(UserError, match=r"runtime\.env_script: cannot read /absent"):
        site.set(**settings | {"env_script": "/absent"}).check()


def test_files_made_in_docker_belong_to_the_user(site, base_image, docker_cache, monkeypatch):
    site.set(build="cpu", base=base_image, cache=docker_cache).prepare()
    os.chown(site.root, 4321, 4321)
    with monkeypatch.context() as patch:  # the tests are root's, whose files would prove nothing
        patch.setattr(os, "getuid", lambda: 4321)
        patch.setattr(os, "getgid", lambda: 4321)
        assert site.evaluate("open('made', 'w').write(__import__('getpass').getuser())")
    made = (site.root / "made").stat()
    assert (made.st_uid, made.st_gid) == (4321, 4321)


def test_a_docker_image_that_is_missing_or_replaced_is_noticed(site, base_image):
    with pytest.raises(UserError, match="Docker has no image absent:1"):
        site.set(image="absent:1").check()
    runtime = site.set(image=base_image)
    runtime.make(runtime.cache.image_record)
    runtime.check()
    ImageRecord("sha256:0", "sha256:0").write(runtime.cache.image_record)
    with pytest.raises(UserError, match="replaced or removed"):
        runtime.check()


@pytest.mark.parametrize("kind", ["cuda", "dcu"])
def test_a_device_image_keeps_its_bases_torch_and_holds_no_settings(
    site, base_image, docker_cache, kind
):
    """The base is the cpu image, which lacks no package, so that nothing is downloaded again."""
    cpu = site.set(build="cpu", base=base_image, cache=docker_cache)
    cpu.prepare()
    site.set(build=kind, base=f"snakelm:{cpu.cache.image_key}").prepare()
    expression = "[__import__('importlib.util').util.find_spec('torch').origin, os.listdir('/tmp')]"
    torch, temporary = site.evaluate(expression)
    assert torch.startswith("/usr/local/lib/")
    assert "kit" not in temporary


def test_a_built_sif_is_complete_without_a_network(site, cpu_sif, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    site.set(image=str(cpu_sif)).prepare()
    assert site.runtime.cache.package_list.read_text() == ""
    assert site.evaluate("os.environ['SNAKELM_IMAGE']") == f"sha256:{sha256_of(cpu_sif)}"


def test_the_demo_completes_with_every_step_in_docker(base_image, tmp_path):
    root, data = tmp_path / "a $(work) folder", tmp_path / "data, elsewhere"
    snakelm("init", root)
    (root / "env.sh").write_text(
        '[[ -e /.dockerenv ]] && echo "${snakelm_command[4]}" >>steps-in-docker'
    )
    runtime = {"build": "cpu", "base": base_image, "env_script": "env.sh"}
    site = {"runtime": runtime, "folders": {"data": str(data)}}
    (root / "config/site.yaml").write_text(yaml.safe_dump(site))
    run_file = root / "config/runs/demo.yaml"
    run = yaml.safe_load(run_file.read_text())
    run["train"] |= {"steps": 4, "warmup_steps": 1, "eval_batches": 1}
    run["inference"] |= {"max_new_tokens": 4}
    run["evaluate"] |= {"test_tokens": 256}
    run_file.write_text(yaml.safe_dump(run))

    snakelm("run", cwd=root, timeout=1200)

    assert set((root / "steps-in-docker").read_text().split()) == {"tokenizer", "evaluate", *STEPS}
    metrics = json.loads(RunFolder(root / "results/demo").metrics.read_text())
    (record,) = data.glob("cache/images/cpu-*.docker.json")
    tag = f"snakelm:{record.name.partition('.')[0]}"
    digest = subprocess.check_output(["docker", "inspect", "--format={{.Id}}", tag], text=True)
    assert metrics["provenance"]["image"] == digest.strip()
    assert metrics["train"]["steps"] == 4
    assert {path.lstat().st_uid for path in tmp_path.rglob("*")} == {os.getuid()}
    assert subprocess.check_output(["docker", "ps", "--all", "--quiet"]) == b""
