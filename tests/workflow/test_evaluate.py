"""The evaluate step in this process: what it scores, what it refuses, and what reruns it."""

import json
import math
import shutil
import subprocess
import sys

import pytest
from tiny_chat import Chats
from tiny_pairs import Pairs
from tiny_tasks import write_task

from snakelm.checkpoint.trained import Trained
from snakelm.config import RunFolder, dump_run, load_run, parse_run
from snakelm.config.load import keep_secrets
from snakelm.config.twin import twin_of
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.data.tokens.indexed import TokenFile, write_tokens
from snakelm.evaluate.job import evaluate as evaluate_models
from snakelm.evaluate.record import Evaluated
from snakelm.evaluate.texts import TokenText
from snakelm.report.results import shareable
from snakelm.steps import convert, download_evaluation, evaluate
from snakelm.steps.pretrain import prepare_and_train
from snakelm.steps.settings import changed_settings, record_settings, settings_of
from snakelm.workflow.runs import Runs

BRIEF = {"steps": 1, "eval_batches": 0}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return DataStore(tmp_path / "data")


def trained(run, out, store):
    prepare_and_train(run.replace(measure={"probe": False}), RunFolder(out), store)
    return out


def scored(run, out, store):
    if run.evaluate.lists_anything:
        download_evaluation.run_step(run, RunFolder(out), store)
    evaluate.run_step(run, RunFolder(out), store)
    return Evaluated.read(RunFolder(out).evaluation)


def losses(record, name="test share"):
    return {s.step: s.value for s in record.scores if (s.name, s.metric) == (name, "loss")}


def with_documents(tiny, name, lengths, split):
    with write_tokens(tiny.root / name, 257) as writer:
        for length in lengths:
            writer.add([*(n % 32 for n in range(length - 1)), 256])
    return tiny.run(data={"prefix": str(tiny.root / name), "split": split}, train=BRIEF)


@pytest.mark.slow
def test_the_test_share_is_the_last_documents_at_each_kept_step(tiny, out, data):
    curve = {"starting_weights": True, "checkpoints": True}
    run = tiny.run(data={"split": "80,10,10"}, train={"steps": 4, "save_every": 2}, evaluate=curve)
    record = scored(run, trained(run, out, data), data)
    tokens, found = TokenFile(tiny.root / "corpus"), losses(record)
    assert (record.texts[0].documents, record.texts[0].tokens) == (4, sum(tokens.lengths[36:] - 1))
    assert list(found) == [0, 2, 4] and found[0] > found[2] > found[4]
    assert found[0] == pytest.approx(math.log(257), abs=0.2)
    (alone,) = evaluate_models([out], {"t": TokenText(tokens.prefix, range(36, 40))})
    assert found[4] == pytest.approx(alone.texts["t"].loss)

    # From the export alone, and from its weights in a run that has nothing else.
    convert.run_step(run, RunFolder(out), data)
    tuned = run.model_copy(update={"weights": str(out / "model")}).replace(train=BRIEF)
    tuning = trained(tuned, out.with_name("tuned"), data)
    assert losses(scored(tuned, tuning, data))[0] == pytest.approx(found[4])
    shutil.rmtree(out / "checkpoints")
    record = scored(run, out, data)
    assert losses(record) == pytest.approx({0: found[0], 4: found[4]})
    assert "No earlier checkpoint" in record.notes[0]
    shutil.rmtree(out / "model")
    record = scored(tuned.replace(evaluate={"test_tokens": 30}), tuning, data)
    assert "The starting weights are not scored" in record.notes[0]
    assert (record.steps, record.texts[0].tokens, record.texts[0].is_whole) == ([1], 30, False)


def test_one_long_document_is_cut_but_not_if_an_earlier_release_trained_on_it(tiny, out, data):
    run = with_documents(tiny, "long", [400], "80,10,10")
    assert scored(run, trained(run, out, data), data).texts[0].tokens == 39

    record = Trained.read(out / "trained.json")
    del record.provenance["data_version"]
    record.write(out / "trained.json")
    empty = scored(run, out, data)
    assert not empty.scores and "The test share is empty" in empty.notes[0]

    with_documents(tiny, "long", [30] * 20, "80,10,10")
    assert "token files are gone" in scored(run, out, data).notes[0]
    assert (
        "not what the run was" in scored(run.replace(data={"split": "1,1,8"}), out, data).notes[0]
    )


@pytest.mark.slow
def test_an_empty_share_costs_no_import_of_torch(tiny, out, data):
    run = with_documents(tiny, "few", [30] * 20, "949,50,1")
    trained(run, out, data)
    script = "import sys; from snakelm.cli.step import step; from pathlib import Path\n"
    script += "step('evaluate', Path(sys.argv[1])); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, out / "config.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "The test share is empty" in done.stderr, done.stderr


def test_each_data_set_of_a_blend_has_its_own(tiny, out, data):
    short = with_documents(tiny, "short", [30] * 10, "1").data.prefix
    blend = [{"prefix": prefix, "weight": 1} for prefix in (str(tiny.root / "corpus"), short)]
    run = tiny.run(data={"prefix": None, "blend": blend, "split": "8,1,1"}, train=BRIEF)
    texts = scored(run, trained(run, out, data), data).texts
    assert [(t.name, t.documents) for t in texts] == [("test share 1", 4), ("test share 2", 1)]


@pytest.mark.parametrize(("kind", "section"), [(Pairs, "pairs"), (Chats, "chat")])
def test_pairs_and_conversations_are_scored_on_their_answers(tiny, out, data, kind, section):
    values = kind(out.parent, tiny.root / "bytes.json").run().model_dump()
    values["data"][section]["validation"] = None
    if kind is Pairs:  # too short a target for span corruption, which pairs do not need
        values["model"] |= {"seq_length": 128, "target_length": 16}
    run = parse_run(values).replace(data={"split": "80,10,10"}, train=BRIEF)
    (text,) = scored(run, trained(run, out, data), data).texts
    answers = TokenFile(data.token_prefix(run)).lengths[1::2]
    assert (text.documents, text.bytes) == (6, None)
    assert text.tokens == (sum(answers[-6:] + 1) if kind is Pairs else sum(answers[-14:]))


def test_a_run_of_weights_alone_scores_texts_which_go_by_their_content(tiny, unbroken, out, data):
    documents = ["We the people", "今天天气", "of the United States"]
    (out.parent / "a.jsonl").write_text("\n".join(json.dumps({"text": d}) for d in documents))
    (out.parent / "b.csv").write_text("\n".join(["id,body", *(f"1,{d}" for d in documents)]), "gbk")
    (out.parent / "c.txt").write_text("We the others")
    texts = {"a": "a.jsonl", "b": {"source": "b.csv", "text_key": "body", "encoding": "gbk"}}
    values = tiny.run().model_dump(include={"model", "tokenizer"}) | {"weights": str(unbroken)}
    run = parse_run(values | {"evaluate": {"texts": texts | {"c": "c.txt"}, "quantize": "int8"}})
    convert.run_step(run, RunFolder(out), data)
    record = scored(run, out, data)
    a, b, c = (score for score in record.scores if score.metric == "bits_per_byte")
    assert (a.basis, a.value, a.step) == (b.basis, b.value, None) and a.basis != c.basis
    assert (record.quantize, record.texts[0].bytes) == ("int8", len("".join(documents).encode()))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"texts": {"news": "absent/*.txt"}}, "evaluate.texts.news.source: no file matches"),
        ({"texts": {"news": "blank.jsonl"}}, "evaluate.texts.news: there is no text in blank"),
        ({"texts": {"news": {"source": "blank.jsonl", "text_key": "x"}}}, "evaluate.texts.news: "),
        ({"texts": {"news": ["a", "b"]}}, "evaluate.texts.news: name one source"),
        ({"texts": {"news": {"sorce": "a"}}}, "Did you mean source"),
        ({"texts": {"test share": "a"}}, "cannot be called"),
        ({"tasks": ["absent.yaml"]}, "there is no task file absent.yaml"),
        ({"tasks": "piqa"}, r"Put it in \[brackets\]"),
        ({"tensor": 3}, r"evaluate.tensor \(3\)"),
        ({"window": 17}, r"evaluate.window \(17\) is longer than the model's 16"),
    ],
)
def test_a_mistake_is_named_before_any_job(tiny, tmp_path, data, section, message):
    (tmp_path / "blank.jsonl").write_text('{"text": " "}\n{"text": ""}\n')
    (tmp_path / "config/runs").mkdir(parents=True)
    values = tiny.run().model_dump() | {"evaluate": section}
    (tmp_path / "config/runs/mine.yaml").write_text(json.dumps(values))
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        Runs(data).check_evaluation("mine")


def test_a_missing_extra_is_named_before_any_job(tiny, data, monkeypatch):
    monkeypatch.setattr("snakelm.evaluate.harness_index.HARNESS_VERSION", "0.0")
    with pytest.raises(UserError, match=r"pip install .*\[evaluate\]"):
        Runs(data).check_evaluation("mine", tiny.run(evaluate={"tasks": ["piqa"]}))


def test_a_missing_chat_template_is_named_before_any_job(tiny, data, tmp_path):
    run = tiny.run(evaluate={"tasks": [write_task(tmp_path, "choice")], "chat": True})
    with pytest.raises(UserError, match=r"evaluate\.chat needs a chat template"):
        Runs(data).check_evaluation("mine", run)


def test_only_its_own_settings_rerun_it(tiny, out):
    run, folder = tiny.run(data={"split": "8,1,1"}), RunFolder(out)
    steps = ("pretrain", "convert", "gemm_profile", "inference", "evaluate", "report")
    for step in steps:
        settings = settings_of(folder, step, run)
        if step == "report":  # as an earlier release recorded them
            del settings["evaluate"]
        record_settings(folder, step, settings)

    def stale(**sections):
        changed = tiny.run(data={"split": "8,1,1"}, **sections)
        return [step for step in steps if changed_settings(folder, step, changed)]

    assert stale() == []
    assert stale(evaluate={"tasks": ["piqa"]}) == ["evaluate", "report"]
    assert "evaluate" not in stale(inference={"tensor": 2})
    assert "evaluate" in stale(inference={"quantize": "int8"})


def test_the_secrets_of_a_texts_address_stay_out_of_the_results(tiny, tmp_path):
    run = tiny.run(evaluate={"texts": {"news": "https://example.org/a.txt?key=hush"}})
    keep_secrets(run)
    (tmp_path / "run.yaml").write_text(dump_run(run))
    assert load_run(tmp_path / "run.yaml") == run
    recorded = settings_of(RunFolder(tmp_path), "evaluate", run)
    assert "hush" not in f"{dump_run(run)} {recorded} {shareable(run)}"


def test_a_twin_rehearses_the_layout_of_a_section_without_its_downloads(tiny):
    assert not twin_of(tiny.run(data={"split": "8,1,1"})).evaluates
    twin = twin_of(tiny.run(evaluate={"tasks": ["piqa"], "data": 8}))
    assert twin.scores_test_share and not twin.evaluate.tasks
    assert twin.layout_of("evaluate").ranks == 2
