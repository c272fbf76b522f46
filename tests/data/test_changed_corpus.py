"""What the workflow and `snakelm train` make of a corpus that changes after a run has begun."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from snakelm.config.paths import run_folder
from snakelm.core import files
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.data.tokens import origin
from snakelm.data.tokens.indexed import token_paths
from snakelm.steps import pretrain
from snakelm.steps.settings import record_settings, settings_of
from snakelm.train.begun import Begun
from snakelm.workflow.runs import Runs, run_file

TEXT = "\n".join(json.dumps({"text": f"Line {number} of a text."}) for number in range(40))
STORE, FOLDER = DataStore(Path("data")), run_folder("mine")


class Work:
    def __init__(self, tiny):
        self.tiny = tiny

    def describe(self, steps=1, **data):
        run = self.tiny.run(data={"prefix": None} | data, train={"steps": steps})
        run_file("mine").write_text(yaml.safe_dump(run.model_dump()))
        return run

    def train(self, steps=1, **data):
        """As the workflow does."""
        run = self.describe(steps, **data)
        pretrain.prepare_and_train(run, FOLDER, STORE)
        for step in ("corpus", "pretrain", "report"):
            record_settings(FOLDER, step, settings_of(FOLDER, step, run))

    def is_up_to_date(self, **data):
        self.describe(**data)
        origin._DIGESTS.clear()  # each call is a new process
        return not any(Runs(STORE).is_stale("mine", step) for step in ("pretrain", "report"))

    def refuses(self, message, **data):
        """Both before any job, and by hand."""
        run, entries = self.describe(2, **data), set(STORE.root.glob("*/*"))
        with pytest.raises(UserError, match=message):
            Runs(STORE)["mine"]
        with pytest.raises(UserError, match=message):
            pretrain.prepare_and_train(run, FOLDER, STORE)
        return FOLDER.trained.exists() and set(STORE.root.glob("*/*")) == entries


@pytest.fixture
def work(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(origin, "_DIGESTS", {})  # names are relative
    run_file("mine").parent.mkdir(parents=True)
    Path("corpus").mkdir()
    for name in "ab":
        Path(f"corpus/{name}.jsonl").write_text(TEXT.replace("text.", f"text {name}"))
    return Work(tiny)


def edit(name, keep_time=False):
    path, before = Path(name), Path(name).stat()
    path.write_bytes(path.read_bytes().replace(b"Line 7", b"Line 8"))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: edit("corpus/b.jsonl"), "other content in corpus/b.jsonl"),
        (lambda: edit("corpus/b.jsonl", keep_time=True), "other content in corpus/b.jsonl"),
        (lambda: shutil.copy("corpus/a.jsonl", "corpus/c.jsonl"), "before: corpus/c.jsonl"),
        (lambda: Path("corpus/a.jsonl").unlink(), "no longer there: corpus/a.jsonl"),
        (lambda: Path("corpus/a.jsonl").rename("corpus/c.jsonl"), "corpus/c.jsonl"),
    ],
    ids=["edited", "edited with its time", "added", "removed", "reordered"],
)
def test_another_corpus_is_refused_by_name(work, change, message):
    work.train(source="corpus")
    change()
    assert work.refuses(f"data is not what it was: .*{message}", source="corpus")


def test_the_pretrain_step_prepares_no_data(work):
    with pytest.raises(UserError, match=r"text_document.bin is missing. Start the workflow"):
        pretrain.run_step(work.describe(source="corpus"), FOLDER, STORE)
    assert not list(STORE.root.glob("*/*"))


def test_a_copy_is_read_once_and_not_tokenised_again(work, monkeypatch):
    monkeypatch.setattr(origin, "_CLOCK_TICK_NS", -1)
    read, digest = [], files.sha256_of
    monkeypatch.setattr(files, "sha256_of", lambda path: read.append(str(path)) or digest(path))
    work.train(source="corpus")
    assert work.is_up_to_date(source="corpus")
    assert sorted(read) == ["corpus/a.jsonl", "corpus/b.jsonl"]

    read.clear()
    shutil.copytree("corpus", "copy", copy_function=shutil.copy)
    assert work.is_up_to_date(source="copy") and work.is_up_to_date(source="copy")
    work.describe(2, source="copy")
    assert pretrain.STEP.inputs(Runs(STORE).job(pretrain.STEP, "mine")) == []
    work.train(2, source="copy")
    assert sorted(read) == ["copy/a.jsonl", "copy/b.jsonl"]
    assert len(list(STORE.root.glob("tokens/*"))) == 1


def test_other_settings_are_refused_before_any_job_also_after_training_by_hand(work):
    pretrain.prepare_and_train(work.describe(source="corpus"), FOLDER, STORE)
    work.describe(2, source="corpus", text_key="body")
    with pytest.raises(UserError, match="data is not what it was"):
        Runs(STORE)["mine"]


def test_a_new_run_does_not_get_the_tokens_of_before_an_edit(work):
    work.train(source="corpus")
    shutil.rmtree(FOLDER.root)
    edit("corpus/a.jsonl", keep_time=True)
    with pytest.raises(UserError, match=r"not made from .* content in corpus/a\.jsonl.*touch"):
        Runs(STORE).check_training("mine")
    Path("corpus/a.jsonl").touch()
    work.train(source="corpus")
    assert len(list(STORE.root.glob("tokens/*"))) == 2


def test_own_token_files_in_a_blend_are_named(work, tiny):
    for path in token_paths(tiny.root / "corpus"):
        shutil.copy(path, f"own{path.suffix}")
    blend = [{"weight": 1, "source": "corpus"}, {"weight": 1, "prefix": "own"}]
    work.train(blend=blend)
    with Path("own.bin").open("r+b") as file:
        file.write(b"\x63")
    assert work.refuses(r"data\.blend\.1 is not .*: other content in own\.bin", blend=blend)


def test_a_signed_url_is_renewed_by_its_checksum(work, site):
    site.content, sha256 = TEXT.encode(), hashlib.sha256(TEXT.encode()).hexdigest()
    url = f"{site.url}/c.jsonl"
    work.train(source=f"{url}?key=secret1")
    assert work.is_up_to_date(source=f"{url}?key=secret1".replace("//", "//me:secret@"))
    renewed = {"source": f"{url}?key=secret2"}
    assert work.refuses(rf"c\.jsonl now has another query .*sha256: {sha256}", **renewed)
    assert work.refuses(f"does not have the SHA-256 {sha256}", **renewed, sha256="0" * 64)
    assert work.is_up_to_date(**renewed, sha256=sha256)
    work.train(2, **renewed, sha256=sha256)
    assert len(site.requests) == 1
    assert "secret" not in Begun.path(FOLDER).read_text()


def test_a_run_without_a_record_gets_one_or_a_warning(work, capsys):
    work.train(source="corpus")
    Begun.path(FOLDER).unlink()
    assert work.is_up_to_date(source="corpus")
    edit("corpus/a.jsonl")
    assert work.refuses("other content in corpus/a.jsonl", source="corpus")
    Begun.path(FOLDER).unlink()
    assert work.is_up_to_date(source="corpus")
    assert "corpus/a.jsonl was touched or edited after" in capsys.readouterr().err


def test_a_run_without_a_record_knows_its_url(work, site):
    site.content = TEXT.encode()
    work.train(source=f"{site.url}/c.jsonl?part=1")
    shutil.copy(run_file("mine"), FOLDER.config)  # the release wrote the whole URL
    Begun.path(FOLDER).unlink()
    assert work.refuses("now has another query", source=f"{site.url}/c.jsonl?part=2")


def test_damage_is_refused_before_any_job(work):
    work.train(source="corpus")
    manifest = FOLDER.checkpoints / "step-0000001/manifest.json"
    sound = manifest.read_text()
    manifest.write_text(sound.replace('"consumed_samples": 8', '"consumed_samples": 9'))
    with pytest.raises(UserError, match=f"{manifest} is damaged"):
        Runs(STORE).check_training("mine")
    manifest.write_text(sound)
    (tokens,) = STORE.root.glob("tokens/*/*.bin")
    with tokens.open("r+b") as file:
        file.write(b"\1")
    assert work.refuses(f"{tokens} is damaged", source="corpus")


def test_a_finished_run_without_its_checkpoints_still_knows_its_corpus(work):
    Path("own.jsonl").write_text(TEXT)
    work.train(source="own.jsonl")
    shutil.rmtree(FOLDER.checkpoints)
    assert work.is_up_to_date(source="own.jsonl")
    Path("own.jsonl").write_text(TEXT.replace("Line 7", "Line 8"))
    assert work.refuses(r"other content in own\.jsonl", source="own.jsonl")
