"""Tasks on our engine, against the harness's own Hugging Face back end."""

import hashlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean
from urllib.parse import unquote, urlsplit

import mock_hub
import pytest
import tokenizers
import torch
from tiny_tasks import KINDS, ROWS, answer_on_ranks, words, write_group, write_task

from snakelm.core.errors import UserError
from snakelm.evaluate.harness import prepare_task, score_task
from snakelm.evaluate.tasks import Answers, Task, read_requests, task_texts
from snakelm.launch.torchrun import run_on_ranks

pytestmark = pytest.mark.slow

LENGTH = 24  # which one question exceeds
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }} {{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)
MEAN = [{"metric": "acc", "weight_by_size": True}]


def save_model(folder, family):
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([words(0, 40)], 300, 1, False, ["<pad>", "</s>", "<s>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    named = {"pad_token": "<pad>", "eos_token": "</s>"}
    sizes = {"vocab_size": backend.get_vocab_size(), "eos_token_id": 1, "pad_token_id": 0}
    if family == "t5":
        single = "$A </s>"
        sizes |= {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, n_positions=LENGTH, decoder_start_token_id=0)
        make = transformers.T5ForConditionalGeneration
    else:
        single = "<s> $A" if family == "llama" else "$A"
        named |= {"bos_token": "<s>", "chat_template": TEMPLATE} if family == "llama" else {}
        sizes |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"max_position_embeddings": LENGTH, "bos_token_id": 2, "initializer_range": 0.5}
        sizes |= {"intermediate_size": 32} if family == "llama" else {}
        config = transformers.AutoConfig.for_model(family, **sizes)
        make = transformers.AutoModelForCausalLM.from_config
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, special_tokens=[("</s>", 1), ("<s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    torch.manual_seed(0)
    model = make(config)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With a model of each family, a task of each kind, and a group of them all."""
    root = tmp_path_factory.mktemp("tasks")
    for family in ("gpt2", "llama", "t5"):
        save_model(root / family, family)
    for kind in KINDS:
        write_task(root, kind)
    write_task(root, "begun", "writing", gen_prefix="It is")
    write_group(root, "suite", [*KINDS, "begun"], aggregate_metric_list=MEAN)
    return root


def by_the_harness(model, task, monkeypatch):
    """Its results, and each request's arguments and answer."""
    import datasets
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", model.parent / "cache")
    for name in ("get_git_commit_hash", "add_env_info"):  # which take seconds
        monkeypatch.setattr(f"lm_eval.evaluator.{name}", lambda *_: None)
    peer, answered = HFLM(str(model), device="cpu", dtype="float32"), []

    def recording(method, requests):
        answers = method(requests)
        answered.extend(zip((each.args for each in requests), answers, strict=True))
        return answers

    for kind in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        setattr(peer, kind, partial(recording, getattr(peer, kind)))
    results = simple_evaluate(
        model=peer,
        tasks=[Path(task.name).stem],
        task_manager=TaskManager(include_path=model.parent, include_defaults=False),
        num_fewshot=task.shots,
        limit=task.limit,
        apply_chat_template=task.chat,
        bootstrap_iters=1000,
    )
    return results["results"], answered


def assert_same(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own == (other if isinstance(other, str) else pytest.approx(other, abs=2e-4))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("llama", {"shots": 1, "limit": 5, "chat": True}),
        ("t5", {"shots": 1}),
    ],
)
def test_every_answer_and_score_is_the_harnesss_own(root, family, options, monkeypatch, capfd):
    task = Task(str(root / "suite.yaml"), **options)
    (answers,) = answer_on_ranks(root / family, [prepare_task(task, root / "store")])
    answers.write(root / "answers.json")
    scores = score_task(task, root / "store", Answers.read(root / "answers.json"))
    printed = capfd.readouterr()
    assert not printed.out
    assert "lose their beginning" in printed.err
    assert "it/s" not in printed.err

    results, answered = by_the_harness(root / family, task, monkeypatch)
    for own, (arguments, other) in zip(answers.answers, answered, strict=True):
        if family == "t5" and isinstance(other, str):  # which it lets run past max_gen_toks
            assert other.startswith(own.rstrip("\N{REPLACEMENT CHARACTER}"))
        # It leaves the end token off the later sources of a long text, and we do not.
        elif family != "t5" or arguments != (ROWS[3]["question"],):
            assert_same([own], [other])
    assert any(isinstance(answer, str) and answer for answer in answers.answers)

    assert len(scores) == 11
    for score in (each for each in scores if family != "t5" or each.name != "whole"):
        theirs = results[score.name]
        assert score.value == pytest.approx(theirs[f"{score.metric},none"], rel=1e-3)
        error = theirs[f"{score.metric}_stderr,none"]
        if error == "N/A":
            assert score.standard_error > 0
        else:
            assert score.standard_error == pytest.approx(error, rel=1e-3)
        assert score.examples == (task.limit or 6) * (2 if score.name == "suite" else 1)
        assert score.higher_is_better == (score.metric.startswith(("acc", "exact")))
        chance = fmean(1 / len(row["choices"]) for row in ROWS[: task.limit])
        assert score.chance == (pytest.approx(chance) if score.name == "choice" else None)
    assert scores[-1].prompting == ("1-shot, chat" if task.chat else task.shots and "1-shot")


@pytest.mark.parametrize("split", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_answers_do_not_depend_on_the_layout(root, split):
    keys = {"until": [], "max_gen_toks": 5, "do_sample": True, "temperature": 2}
    drawn = Task(write_task(root, "drawn", "writing", repeats=3, generation_kwargs=keys))
    folders = [prepare_task(task, root / "store") for task in (Task(f"{root}/suite.yaml"), drawn)]
    alone = answer_on_ranks(root / "llama", folders)
    assert len(set(alone[1].answers[:3])) == 3
    job = partial(answer_on_ranks, root / "llama", folders, split, split, replicas=2)
    for ours, expected in zip(run_on_ranks(job, 2 * split**2), alone, strict=True):
        assert_same(ours.answers, expected.answers)


def test_glm_scores_and_writes_the_filling_of_a_last_blank(root, tiny, tmp_path):
    from snakelm.checkpoint.manifest import list_checkpoints

    tiny.train(tmp_path, model={"family": "glm", "seq_length": LENGTH}, train={"steps": 1})
    (model,) = list_checkpoints(tmp_path / "checkpoints").values()
    task = Task(str(root / "suite.yaml"))
    (answers,) = answer_on_ranks(model, [prepare_task(task, root / "store")])
    scores = {(s.name, s.metric): s.value for s in score_task(task, root / "store", answers)}
    assert scores["whole", "bits_per_byte"] == pytest.approx(8, abs=0.3)  # it has learnt nothing
    with pytest.raises(UserError, match="no chat template"):
        answer_on_ranks(model, [prepare_task(Task(task.name, chat=True), root / "store")])


def test_a_group_has_its_members_chance_and_texts(tmp_path):
    write_task(tmp_path, "choice", tag="tagged")
    write_task(tmp_path, "two", "choice", doc_to_choice=["no", "yes"], tag="tagged")
    task = Task(write_group(tmp_path, "suite", ["tagged"], aggregate_metric_list=MEAN), limit=3)
    Path(task.name).write_text(Path(task.name).read_text(), "utf-16", newline="\r\n")  # Notepad's
    prepared, requests = read_requests(folder := prepare_task(task, tmp_path))
    answers = Answers(digest=prepared.digest, answers=[(-1.0, False)] * len(requests))
    group = score_task(task, tmp_path, answers)[0]
    assert (group.name, group.examples, group.value) == ("suite", 6, pytest.approx(2 / 3))
    assert group.chance == pytest.approx((1 / 2 + 1 / 3 + 1 / 4 + 3 / 2) / 6)
    texts = [f"Q: {row['question'].strip()} {row['choices'][row['label']]}" for row in ROWS[:3]]
    assert list(task_texts(folder))[:4] == [*texts, f"Q: {ROWS[0]['question']} no"]

    with pytest.raises(UserError, match="has changed since"):
        score_task(task, tmp_path, Answers(digest="other", answers=answers.answers))
    (folder / "requests.jsonl").write_text("[]\n")
    with pytest.raises(UserError, match="is damaged"):
        read_requests(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"doc_to_text": "{{questoin}}"}, "'questoin' is undefined"),
        ({"test_split": "tset"}, "KeyError: 'tset'"),
        ({"generation_kwargs": {"min_p": 0.1}}, "have min_p, which snakelm does not implement"),
        ({"generation_kwargs": {"max_gen_toks": 0}}, "greater than 0"),
    ],
)
def test_a_task_that_cannot_run_fails_in_preparation(tmp_path, keys, message):
    task = Task(write_task(tmp_path, "writing", **keys))
    with pytest.raises(UserError, match=message):
        prepare_task(task, tmp_path)
    assert not task.folder(tmp_path).exists()


def test_data_is_fetched_once_and_ranks_need_only_the_requests(root, tmp_path, hub, monkeypatch):
    rows = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    commit = hub.publish("datasets/lab/quiz", {"README.md": "A quiz.\n", "test.jsonl": rows})
    serve_file = mock_hub._Handler.do_GET

    def serve_api(handler):
        if not (path := unquote(urlsplit(handler.path).path)).startswith("/api/datasets/lab/quiz"):
            return serve_file(handler)
        files = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in hub.commits[commit].items()
        ]
        if handler.command == "POST":
            asked = handler.rfile.read(int(handler.headers["Content-Length"])).decode()
            files = [file for file in files if file["path"] in asked]
        elif "/tree/" in path and not path.endswith(commit):
            files = []
        is_listing = "/tree/" in path or "/paths-info/" in path
        body = json.dumps(files if is_listing else {"id": "lab/quiz", "sha": commit}).encode()
        handler.send_response(200)
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    for method in ("do_GET", "do_POST"):
        monkeypatch.setattr(mock_hub._Handler, method, serve_api, raising=False)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    hub_url = hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    monkeypatch.setattr("datasets.config.HUB_DATASETS_URL", hub_url)

    remote = partial(write_task, tmp_path, kind="choice", dataset_kwargs=None)
    with pytest.raises(UserError, match="cannot fetch the data set lab/other"):
        prepare_task(Task(remote("absent", dataset_path="lab/other")), tmp_path / "store")
    name = remote("quiz", dataset_path="lab/quiz")
    prepare_task(Task(name), tmp_path / "store")
    assert "test.jsonl" in hub.downloads()
    hub.requests.clear()
    shutil.rmtree(hub.home)

    task = Task(name, shots=1)
    folder = shutil.copytree(prepare_task(task, tmp_path / "store"), tmp_path / "node")
    with monkeypatch.context() as node:
        for module in [name for name in sys.modules if name.startswith(("lm_eval", "datasets"))]:
            node.setitem(sys.modules, module, None)
        node.delitem(sys.modules, "snakelm.evaluate.harness_answers", raising=False)
        (answers,) = answer_on_ranks(root / "gpt2", [folder])
    assert score_task(task, tmp_path / "store", answers)[0].examples == len(ROWS)
    assert not hub.requests
