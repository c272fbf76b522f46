"""What is refused before any job, and what a prepared task's folder is named by."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tomllib
from tiny_tasks import write_group, write_task

from snakelm.config.paths import shipped_project
from snakelm.core.errors import UserError
from snakelm.evaluate import harness_index
from snakelm.evaluate.tasks import Task


def test_a_missing_extra_is_named_and_keys_do_without(tmp_path, monkeypatch):
    task = Task(write_task(tmp_path, "choice"))
    key = task.key()

    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(UserError, match=r"not installed.*pip install .*\[evaluate\]"):
        Task("piqa").check()
    assert task.key() == key


def test_the_extra_installs_the_version_that_is_checked():
    project = tomllib.loads((shipped_project() / "pyproject.toml").read_text())["project"]
    extra = project["optional-dependencies"]["evaluate"]
    assert f"lm_eval=={harness_index.HARNESS_VERSION}" in extra


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"doc_to_txt": "x"}, "no key doc_to_txt. Did you mean doc_to_text?"),
        ({"task": None}, "names no task"),
        ({"test_split": None}, "test_split or validation_split"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "no data file absent.jsonl"),
        ({"dataset_kwargs": None}, "name the task's data"),
        ({"include": "absent.yaml"}, "cannot read .*absent.yaml"),
        ({"include": "choice.yaml"}, "includes it in turn"),
        ({"unsafe_code": True}, "code that the model writes"),
        ({"doc_to_image": "picture"}, "images or sound"),
    ],
)
def test_a_bad_definition_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        Task(write_task(tmp_path, "choice", **keys)).check()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task: a\ndoc_to_text: {{question}} A:\n", "line 2: this is not YAML"),
        (b"task: a\nmetadata:\n\tversion: 1\n", "line 3: this is not YAML"),
        (b"task: !!python/name:os.getcwd\n", "line 1: this is not YAML"),
        ("task: a\ndescription: 问题\n".encode("gbk"), "line 2: this is not UTF-8"),
        (b"", "should hold keys"),
        (None, "there is no task file"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Task(str(tmp_path / "a.yaml")).check()


def test_the_key_follows_all_that_a_group_reads(tmp_path):
    (tmp_path / "base").write_text("process_docs: !function tidy.docs\n")
    (tmp_path / "tidy.py").write_text("raise SystemExit('checking imports nothing')\n")
    write_task(tmp_path, "choice", include="base")
    write_task(tmp_path, "writing")
    task = Task(write_group(tmp_path, "suite", ["choice"]))
    task.check()
    names = ["suite.yaml", "choice.yaml", "base", "tidy.py", "rows.jsonl"]
    assert task.files() == [tmp_path / name for name in names]
    keys = {task.key()}
    for file in [*task.files(), tmp_path / "writing.yaml"]:
        file.write_text(file.read_text() + "\n")
        keys.add(task.key())
    assert len(keys) == 1 + len(names)
    others = [Task(task.name, shots=1), Task(task.name, limit=1), Task(task.name, chat=True)]
    assert len({each.key() for each in (task, *others)}) == 4
    assert {each.data_key() for each in others} == {task.data_key()}


@pytest.mark.slow
def test_names_are_checked_against_a_list_that_is_kept(tmp_path):
    for name in ("hellaswag", "mmlu", "ai2_arc"):  # a task, a group and a tag
        Task(name).check()
    assert len(harness_index.resolve("mmlu")) > 57
    with pytest.raises(UserError, match=r"no task helaswag\. Did you mean hellaswag\?"):
        Task("helaswag").check()
    with pytest.raises(UserError, match=r"suite\.yaml: .* humaneval would run code"):
        Task(write_group(tmp_path, "suite", ["piqa", "humaneval"])).check()
    script = (
        "import sys; from snakelm.evaluate import harness, tasks; tasks.Task('piqa').check()\n"
        "assert not {'torch', 'lm_eval', 'datasets'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.soak
def test_the_list_is_the_harnesss_own():
    from lm_eval.tasks import TaskManager

    theirs, ours = TaskManager().task_index, harness_index._shipped()
    assert ours.keys() == theirs.keys()
    for name, entry in theirs.items():
        kind, file, members, _ = ours[name]
        assert (kind, file and Path(file)) == (entry.kind.name.removeprefix("PY_"), entry.yaml_path)
        assert kind != "TAG" or set(members) == entry.tags
