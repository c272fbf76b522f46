"""Scoring texts with tiny models, against the pass that training makes."""

import gzip
import json
import math
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from corpora import jsonl, tar_of
from infer.tiny_model import CONFIG, END_ID, GLM, LLAMA, RandomWeights, byte_tokenizer, t5_config
from tiny_chat import exchange, write_chats
from typer.testing import CliRunner

from snakelm.cli import app
from snakelm.config import DataConfig, InferenceConfig
from snakelm.core.errors import UserError
from snakelm.data.markers import CorpusFile
from snakelm.data.tokens.indexed import write_tokens
from snakelm.evaluate.job import evaluate
from snakelm.evaluate.texts import FileText, TokenText, held_out_for_test
from snakelm.kernels import IGNORED_LABEL

CONFIGS = {"gpt2": CONFIG, "llama": LLAMA, "glm": GLM, "t5": t5_config()}
LONG = (
    "The Congress met on Tuesday, and passed the budget after a long debate. 国会通过了预算。" * 2
)
TEXTS = ["Hi", LONG, "", "x" * 40, "y" * 41, "<|endoftext|> and [MASK] stay text", "Hi"]
BYTES = byte_tokenizer()
score = partial(evaluate, device="cpu")


def ids_of(text):
    return [token for character in text for token in BYTES.encode(character)]


@pytest.fixture(scope="module")
def weights():
    return {name: RandomWeights(config) for name, config in CONFIGS.items()}


@pytest.fixture(scope="module")
def models(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: each.save(folder / name) for name, each in weights.items()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


def text_of(path, **keys):
    return FileText([CorpusFile(path, str(path))], DataConfig(source=str(path), **keys))


def token_files(prefix, sequences, vocab_size=257):
    with write_tokens(prefix, vocab_size) as writer:
        for ids in sequences:
            writer.add(np.array(ids))
    return prefix


def trained_nats(weights, example):
    """Of each label."""
    batch = {key: torch.as_tensor(np.asarray(value))[None] for key, value in example.items()}
    labels, tokens = batch.pop("labels")[0], batch.pop("tokens")
    logits = weights.logits(tokens, **batch)[0, :, : weights.architecture.vocab_size]
    nats = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    return nats[labels != IGNORED_LABEL].tolist()


def nats_by_window(weights, ids):
    architecture, line = weights.architecture, [END_ID, *ids]
    if architecture.config.has_encoder:
        pairs = [[np.array(side[:-1]) for side in w] for w in architecture.windows([], ids, 40)]
        return [trained_nats(weights, architecture.pair_example(*pair)) for pair in pairs]
    found, length = [], 38 if architecture.config is GLM else 40
    for start in range(1, len(line), length):
        stop = min(start + length, len(line))
        given, wanted = line[max(0, stop - length - 1) : start], line[start:stop]
        example = {}
        if architecture.config is GLM:
            given += [architecture.markers.gmask, architecture.markers.sop]
            example["context"] = len(given) - 1
        tokens, labels = given + wanted[:-1], [IGNORED_LABEL] * (len(given) - 1) + wanted
        if architecture.config is not CONFIG:
            example["positions"] = range(len(tokens))
        found.append(trained_nats(weights, example | {"tokens": tokens, "labels": labels}))
    return found


def nats_by_document(weights, documents):
    windows = (nats_by_window(weights, ids) for ids in documents if ids)
    return [[nats for window in each for nats in window] for each in windows]


def assert_scores(found, examples):
    sums, sizes = (np.array([f(each) for each in examples]) for f in (sum, len))
    loss = sums.sum() / sizes.sum()
    error = np.std(sums - loss * sizes, ddof=1) / math.sqrt(len(sums)) / sizes.mean()
    assert (found.tokens, found.examples) == (sizes.sum(), len(examples))
    assert found.loss == pytest.approx(loss, abs=1e-5)
    assert found.loss_standard_error == pytest.approx(error, abs=1e-5)
    assert found.perplexity == pytest.approx(math.exp(found.loss))


def assert_all_families(weights, models, corpus, **options):
    found = score(list(models.values()), {"a": text_of(corpus)}, **options)
    for family, evaluation in zip(models, found, strict=True):
        text = evaluation.texts["a"]
        assert_scores(text, nats_by_document(weights[family], map(ids_of, TEXTS)))
        if family == "t5":
            assert text.bits_per_byte is None
            assert "span corruption" in text.scored
        else:
            assert text.tokens == text.bytes == len("".join(TEXTS).encode())
            assert text.bits_per_byte == pytest.approx(text.loss / math.log(2))
            error = text.loss_standard_error / math.log(2)
            assert text.bits_per_byte_standard_error == pytest.approx(error)


def test_each_family_has_the_loss_of_its_training_pass(weights, models, corpus):
    assert_all_families(weights, models, corpus)


@pytest.mark.parametrize(
    ("tensor", "pipeline", "replicas"),
    [(2, 2, 2)]
    + [pytest.param(*each, marks=pytest.mark.soak) for each in [(2, 1, 1), (1, 2, 1), (1, 1, 3)]],
)
@pytest.mark.slow
def test_the_layout_does_not_matter(weights, models, corpus, tensor, pipeline, replicas):
    settings = InferenceConfig(tensor=tensor, pipeline=pipeline)
    assert_all_families(weights, models, corpus, settings=settings, replicas=replicas)


@pytest.mark.slow
@pytest.mark.soak
def test_replicas_fill_the_ranks_of_torchrun(models, tmp_path):
    (tmp_path / "a.txt").write_text("One window, so one replica is idle.")
    arguments = [str(models["gpt2"]), "--text", str(tmp_path / "a.txt")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "-m", "snakelm", "evaluate"]
    found = json.loads(subprocess.check_output([*torchrun, *arguments, "--json"]))
    assert found["replicas"] == 2
    assert found["loss"] == pytest.approx(as_json(*arguments)["loss"], abs=1e-6)


def test_span_corruption_hides_its_share_of_every_part_of_a_document(weights):
    architecture, ids = weights["t5"].architecture, list(range(200))
    windows = list(architecture.windows([], ids, 40))
    shown, hidden = ([t for w in windows for t in w[side] if t < END_ID] for side in (0, 1))
    assert sorted(shown + hidden) == ids
    assert len(hidden) == 4 * round(0.15 * 44) + round(0.15 * 24)
    assert max(len(window.prompt) for window in windows) == 40


def test_the_error_of_a_single_document_is_over_its_windows(weights, models, tmp_path):
    (tmp_path / "a.txt").write_text(LONG)
    (found,) = score([models["gpt2"]], {"a": text_of(tmp_path / "a.txt")})
    assert_scores(found.texts["a"], nats_by_window(weights["gpt2"], ids_of(LONG)))
    assert {each.examples for each in found.scores} == {5}


def test_a_text_is_scored_in_batches_and_up_to_the_cap(weights, models, corpus, monkeypatch):
    monkeypatch.setattr("snakelm.evaluate.loss._BATCH_TOKENS", 1)
    monkeypatch.setattr("snakelm.evaluate.loss._BATCH_WINDOWS", 2)
    texts = {"a": replace(text_of(corpus), max_tokens=162)}
    texts |= {str(n): replace(text_of(corpus), max_documents=n) for n in (3, 6)}
    (found,) = score([models["llama"]], texts)
    assert (found.texts["3"].documents, found.texts["3"].is_whole) == (3, False)
    assert (found.texts["6"].documents, found.texts["6"].is_whole) == (6, True)
    text = found.texts["a"]
    assert_scores(text, nats_by_document(weights["llama"], [ids_of("Hi"), ids_of(LONG)[:160]]))
    assert (text.bytes, text.max_tokens, text.is_whole) == (162, 162, False)


def test_markers_in_token_files_are_no_blanks(weights, models, tmp_path):
    markers = weights["glm"].architecture.markers
    documents = [[*markers, 5] * 7, [7, markers.sop] * 30]
    text = TokenText(token_files(tmp_path / "a", documents, 263))
    (found,) = score([models["glm"]], {"a": text})
    assert_scores(found.texts["a"], nats_by_document(weights["glm"], documents))


@pytest.mark.parametrize(
    ("split", "sample_tokens", "expected"),
    [("2,1,2", 5, ["ddd", "é" * 9]), ("40,40,20", 30, ["é" * 8]), ("1,1", 5, None)],
)
def test_the_test_share_is_what_training_leaves(
    weights, models, tmp_path, split, sample_tokens, expected
):
    texts = ["a" * 20, "b" * 20, "c" * 20, "ddd", "é" * 9]
    prefix = token_files(tmp_path / "a", [[*ids_of(text), END_ID] for text in texts])
    text = held_out_for_test(prefix, DataConfig(prefix=str(prefix), split=split), sample_tokens)
    assert (text is None) == (expected is None)
    if text:
        found = score([models["gpt2"]], {"test": text})[0].texts["test"]
        nats = [
            n for each in nats_by_document(weights["gpt2"], map(ids_of, expected)) for n in each
        ]
        assert found.loss == pytest.approx(np.mean(nats), abs=1e-5)
        assert found.bytes == len("".join(expected).encode())


def test_pairs_score_their_targets(weights, models, tmp_path):
    pairs = [(LONG, "a budget"), ("Hi", "there"), ("a", "b")]
    (tmp_path / "a.jsonl").write_text(jsonl([{"source": s, "target": t} for s, t in pairs]))
    text, t5 = text_of(tmp_path / "a.jsonl", pairs={}), weights["t5"]
    examples = [t5.architecture.pair_example(*map(ids_of, pair)) for pair in pairs]
    (found,) = score([models["t5"]], {"a": text})
    assert_scores(found.texts["a"], [trained_nats(t5, each) for each in examples])
    with pytest.raises(UserError, match="no encoder, so it cannot score pairs"):
        score([models["gpt2"]], {"a": text})


def test_conversations_score_the_assistant(weights, models, tmp_path):
    write_chats(tmp_path / "a.jsonl", [exchange("a", "b"), exchange("sky?", "blue")])
    write_chats(tmp_path / "b.jsonl", [exchange("a", "bc", "d", "e" * 50)])
    expected = []
    for asked, answer in (("a", "b"), ("sky?", "blue")):
        line = [*ids_of(f"User:\n{asked}\n\nAssistant:\n{answer}"), END_ID]
        example = {"tokens": line[:-1], "labels": line[1:]}
        expected.append(trained_nats(weights["gpt2"], example)[-len(answer) - 1 :])
    texts = {name: text_of(tmp_path / f"{name}.jsonl", chat=True) for name in "ab"}
    (found,) = score([models["gpt2"]], texts)
    assert_scores(found.texts["a"], expected)
    assert (found.texts["b"].tokens, found.texts["b"].bits_per_byte) == (3 + 51, None)


@pytest.mark.parametrize(("gain", "message"), [(math.inf, "not finite"), (1e4, "diverged")])
def test_a_diverged_model_is_named(models, corpus, tmp_path, gain, message):
    broken = RandomWeights()
    broken.tensors["final_norm.weight"] *= gain
    with pytest.raises(UserError, match=f"broken: .*{message}"):
        score([models["gpt2"], broken.save(tmp_path / "broken")], {"a": text_of(corpus)})


def command(*arguments):
    arguments = ["evaluate", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def as_json(*arguments):
    return json.loads(command(*arguments, "--json", "--device", "cpu"))


def test_every_form_of_a_text_has_the_same_score(models, corpus, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    members = {f"{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
    (tmp_path / "config").mkdir()
    (tmp_path / "config/datasets.yaml").write_text("mine: {source: a.tar, members: '*.txt'}")
    (tmp_path / "a.tar").write_bytes(tar_of(members | {"notes.md": b"Notes"}))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    (tmp_path / "files").mkdir()
    for name, content in members.items():
        (tmp_path / "files" / name).write_bytes(content)
    token_files(tmp_path / "a", [[*ids_of(text), END_ID] for text in TEXTS])
    hub.publish("some/one", {"a.jsonl": corpus.read_bytes()})
    forms = [["files"], ["files/*.txt"], sorted(tmp_path.glob("files/*")), ["mine"], ["a.jsonl.gz"]]
    forms += [["a"], ["a.bin", "a.idx"], ["hf://some/one/a.jsonl"]]
    found = as_json(models["gpt2"], *(word for form in forms for word in ("--text", *form)))
    expected = as_json("--text", corpus, models["gpt2"])
    assert "loss" not in found
    assert len(found["texts"]) == len(forms)
    for text in found["texts"].values():
        for key in ("tokens", "loss", "perplexity", "bits_per_byte"):
            assert text[key] == pytest.approx(expected[key])


def test_reading_options_and_the_table(models, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes('{"body": "国会"}\n{"body": 1\n{"body": "ab"}\n'.encode("gb18030"))
    flags = ["--text", path, "--text-key", "body", "--encoding", "gb18030", "--skip-bad-records"]
    found = as_json(models["glm"], *flags, "--quantize", "int8")
    assert (found["bytes"], found["skipped_records"], found["quantize"]) == (8, 1, "int8")
    printed = command(models["glm"], *flags, "--quantize", "int8", "--device", "cpu")
    assert f"{found['bits_per_byte']:.4f}" in printed
    assert "[gMASK]" in printed


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("gpt2", "", "give --text"),
        ("gpt2", "--text a.txt --task missing.yaml", "missing.yaml"),
        ("gpt2", "--text empty.txt", "there is no text in .*empty.txt"),
        ("gpt2", "--text blank.txt", "there is no text in .*blank.txt"),
        ("gpt2", "--text a.txt missing.txt", "--text: no file matches missing.txt"),
        ("gpt2", "--text bad.jsonl", "bad.jsonl, line 2"),
        ("gpt2", "--text other.bin", "holds the id 300"),
        ("gpt2", "--text other.bin a.txt", "their own --text"),
        ("gpt2", "--text a.txt --window 41", "longer than the 40 positions"),
        ("gpt2", "--text a.txt --tp 3", "not divisible by --tp"),
        ("glm", "--text a.txt --window 2", "too short"),
        ("t5", "--text a.txt", "a.txt is too short"),
    ],
)
def test_mistakes_are_found_before_any_rank_starts(
    models, tmp_path, monkeypatch, family, flags, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("snakelm.evaluate.job.run_on_ranks")
    files = {"empty.txt": "", "blank.txt": " \n", "a.txt": "a", "bad.jsonl": '{"text": "a"}\n{\n'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    token_files(tmp_path / "other", [[1, 300]], 301)
    with pytest.raises(UserError, match=message):
        command(models[family], *flags.split())
