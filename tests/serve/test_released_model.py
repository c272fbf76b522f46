"""SmolLM2-135M-Instruct, through OpenAI's client and the evaluation harness's."""

import json

import pytest
import torch
from helpers import snakelm
from serve.running import serving
from tiny_tasks import KINDS, write_group, write_task
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, "--speculate") as server:
        yield server


def test_a_chat_gives_transformers_answer_and_its_second_turn_is_cached(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hi."}]
    answer = server.chat(messages, temperature=0, logprobs=True, top_logprobs=2)
    tokenizer, theirs = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    line = theirs(MODEL, dtype=torch.float32).generate(**ids, do_sample=False, max_new_tokens=99)[0]
    expected, (choice,) = line[ids["input_ids"].size(1) :], answer.choices
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (choice.finish_reason, answer.usage.total_tokens) == ("stop", len(line))
    assert [each.token for each in choice.logprobs.content] == [*map(tokenizer.decode, expected)]
    assert all(each.logprob == each.top_logprobs[0].logprob for each in choice.logprobs.content)

    parts = [{"type": "text", "text": "Again."}]
    messages += [choice.message.model_dump(), {"role": "user", "content": parts}]
    second = server.chat(messages, max_completion_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens == len(line) - 1


def test_streamed_text_is_the_final_text_in_chinese_and_emoji(server):
    keys = {"temperature": 0, "max_tokens": 40}
    text = server.complete("你好世界🙂🚀 " * 3, **keys).choices[0].text
    pieces = [c.choices[0].text for c in server.complete("你好世界🙂🚀 " * 3, stream=True, **keys)]
    assert "".join(pieces) == text and "你好世界🙂🚀" in text and len(pieces) > 3

    messages = [{"role": "user", "content": "Repeat this: 你好世界🙂🚀"}]
    first, *deltas = (c.choices[0].delta for c in server.chat(messages, stream=True, **keys))
    whole = server.chat(messages, **keys).choices[0].message
    assert (first.role, "".join(d.content or "" for d in deltas)) == (whole.role, whole.content)


def test_the_harnesss_client_gets_the_scores_of_snakelm_evaluate(server, tmp_path, monkeypatch):
    import datasets
    from lm_eval import simple_evaluate
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    for kind in KINDS:
        write_task(tmp_path, kind)
    write_group(tmp_path, "suite", [*KINDS])
    arguments = ["--task", tmp_path / "suite.yaml", "--json", "--limit=4", "--data-dir", tmp_path]
    ours = json.loads(snakelm("evaluate", MODEL, *arguments).stdout)["tasks"]

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("get_git_commit_hash", "add_env_info"):  # which take seconds
        monkeypatch.setattr(f"lm_eval.evaluator.{name}", lambda *_: None)
    address = f"{server.address}/v1/completions"
    client = LocalCompletionsAPI(address, "huggingface", model=MODEL, batch_size=4)
    tasks = TaskManager(include_path=tmp_path, include_defaults=False)
    theirs = simple_evaluate(
        client, tasks=["suite"], task_manager=tasks, limit=4, bootstrap_iters=0
    )
    assert {"acc", "perplexity"} <= {score["metric"] for score in ours}
    for score in ours:
        expected = theirs["results"][score["name"]][f"{score['metric']},none"]
        assert score["value"] == pytest.approx(expected, rel=1e-4), score
