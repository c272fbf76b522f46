"""A real server with a tiny model, through OpenAI's own client."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import orjson
import psutil
import pytest
import requests
import torch
from helpers import refused, wait_until
from infer.tiny_model import END_ID, GLM, RandomWeights, byte_tokenizer, t5_config
from serve.running import serving

from snakelm.config import InferenceConfig
from snakelm.infer.generate import generate

ENDLESS = {"extra_body": {"ignore_eos": True}}
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, "--kv-cache-tokens=1500", "--max-new-tokens=1000", "--queue=8", key=""
    ) as it:
        yield it
        assert "Traceback" not in it.log and "a secret" not in it.log


def generated(model, prompts, **keys):
    return generate(model, InferenceConfig(prompts=prompts, **keys)).samples


def test_samples_are_those_of_generate_whole_and_streamed(server, model):
    prompts, keys = ["a secret", "你好"], {"temperature": 1.3, "top_p": 0.9, "seed": 7}
    expected = generated(model, prompts, samples=3, max_new_tokens=20, **keys)
    whole = server.complete(prompts, n=3, max_tokens=20, **keys)
    assert [choice.text for choice in whole.choices] == [each.completion for each in expected]
    assert whole.usage.prompt_tokens == 8 + 6
    assert whole.usage.completion_tokens == sum(len(each.completion_ids) for each in expected)
    reasons = ["stop" if each.completion_ids[-1] == END_ID else "length" for each in expected]
    assert [choice.finish_reason for choice in whole.choices] == reasons

    ids, texts = [TOKENIZER.encode(prompt) for prompt in prompts], [""] * 6
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.complete(ids, n=3, max_tokens=20, **options, **keys)
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
    assert texts == [choice.text for choice in whole.choices] and len(chunks) > 12
    assert last.usage.total_tokens == whole.usage.total_tokens and not last.choices
    assert last.usage.prompt_tokens_details.cached_tokens == 7 + 5
    assert (
        server.complete("a", max_tokens=30).choices != server.complete("a", max_tokens=30).choices
    )


def test_a_stop_string_ends_the_text_before_it(server):
    keys = {"max_tokens": 300, "seed": 1, **ENDLESS}
    text = server.complete("a", **keys).choices[0].text
    stop = next(text[n : n + 2] for n in range(9, 99) if text[n : n + 2].isascii())
    stopped = server.complete("a", stop=["no such", stop], **keys)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (
        text.split(stop)[0],
        "stop",
    )
    assert stopped.usage.completion_tokens < 200


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_log_probabilities_are_those_of_a_whole_pass(server, weights, max_tokens):
    prompt = "It is longer than one chunk. " * 10
    keys = {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": max_tokens, **ENDLESS}
    (choice,), ids = server.complete(prompt, **keys).choices, TOKENIZER.encode(prompt)
    for _ in range(max_tokens):
        ids.append(int(weights.logits([ids])[0, -1].argmax()))
    expected, found = weights.logits([ids])[0, :-1].log_softmax(-1), choice.logprobs
    assert choice.text == TOKENIZER.decode(ids) and found.token_logprobs[0] is None
    assert found.tokens[:4] == [*"It i"] and found.text_offset[:3] == [0, 1, 2]
    own = expected[range(len(expected)), ids[1:]]
    torch.testing.assert_close(torch.tensor(found.token_logprobs[1:]), own, atol=1e-3, rtol=0)
    best = torch.tensor([max(top.values()) for top in found.top_logprobs[1:]])
    torch.testing.assert_close(best, expected.amax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        *(({name: 0.5}, 400, name) for name in ("frequency_penalty", "presence_penalty", "typo")),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"best_of": 2}, 400, "best_of"),
        ({"n": 17}, 400, "n"),
        ({"n": True}, 400, "n"),
        ({"n": 16, "prompt": ["a"] * 3}, 400, "n"),
        ({"max_tokens": 1001}, 400, "max_tokens"),
        ({"max_tokens": 1000, "prompt": "a" * 501}, 400, "prompt"),
        *(
            ({"prompt": bad}, 400, "prompt")
            for bad in ("a" * 2049, [257], [-1], [], [[]], [1, "a"], 7)
        ),
        ({"stop": ""}, 400, "stop.0"),
        ({"temperature": -1}, 400, "temperature"),
        ({"model": "another"}, 404, "model"),
        ({"prompt": "a" * 2**21}, 413, None),
        *((bad, 400, None) for bad in (b"", b"[1]", b'{"prompt": "\\ud800"}', b"\xff")),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_it_cannot_do_is_refused_in_openais_form(server, body, status, param):
    content = body if isinstance(body, bytes) else orjson.dumps({"prompt": "a secret"} | body)
    answer = server.post(data=content)
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, param)


def test_what_changes_nothing_is_taken(server):
    idle = {"presence_penalty": 0.0, "logit_bias": {}, "best_of": 1, "user": "u", "stop": None}
    assert server.complete("", max_tokens=1, **idle).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        server.chat([{"role": "user", "content": "a"}])


def test_without_the_key_only_health_answers_and_only_on_loopback(server):
    assert requests.get(f"{server.address}/health").status_code == 200
    for path in ("v1/models", "v1/completions", "v1/chat/completions", "metrics", "", "health/"):
        for headers in (
            {},
            {"Authorization": "Bearer "},
            {"Authorization": f"Bearer {server.key}é"},
        ):
            for ask in (requests.get, requests.post):
                answer = ask(f"{server.address}/{path}", headers=headers)
                assert answer.json()["error"]["code"] == "invalid_api_key"
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if not c.raddr]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def begin(server, body):
    """A request whose answer nobody reads."""
    place, content = urlsplit(server.address), orjson.dumps(body)
    connection = socket.create_connection((place.hostname, place.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.key}\r\n"
    return connection, f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_room(server, stream):
    before = server.metrics()["completion_tokens_total"]
    body = {"prompt": [*"abcd"], "n": 10, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    connection, request = begin(server, body)
    with connection:
        connection.sendall(request)
        wait_until(lambda: server.metrics()["waiting"])
        with pytest.raises(openai.RateLimitError):
            server.complete("a", n=16)
    wait_until(server.is_idle, seconds=10)
    assert server.metrics()["completion_tokens_total"] - before < 5000


@pytest.mark.slow
def test_two_thousand_requests_with_bad_ones_leave_memory_flat_and_lose_no_slot(server):
    def ask(number):
        chance = random.Random(number)
        prompt = chance.choices(range(256), k=chance.randint(1, 60))
        body = {"prompt": prompt, "max_tokens": chance.randrange(6), "stream": number % 2 == 0}
        match number % 10:
            case 0 | 1:  # dropped in the request, or in the answer
                connection, request = begin(server, body | {"max_tokens": 500})
                with connection:
                    connection.sendall(request[: None if number % 20 < 10 else -9])
                    time.sleep(0.01 * chance.random())
            case 2:
                assert server.post(data=orjson.dumps(body)[:-3]).status_code == 400
            case 3:
                too_much = {"prompt": "a" * (2**21 if number % 100 == 3 else 3000)}
                assert server.post(json=body | too_much).status_code in (400, 413)
            case _:
                assert server.post(json=body | {"logprobs": 1, "echo": number % 3 == 0}).ok

    sizes = []
    with ThreadPoolExecutor(12) as clients:
        for numbers in (range(500), range(500, 2000)):
            list(clients.map(ask, numbers))
            wait_until(server.is_idle, seconds=30)
            sizes.append(server.metrics()["process_resident_memory_bytes"])
    assert sizes[1] - sizes[0] < 10e6


def assert_clients_get_their_own_tokens(server, model):
    chance = random.Random(0)
    stem = "".join(chance.choices("abcdefgh", k=300))
    prompts = [
        stem[: chance.choice([0, 40, 300])]
        + "".join(chance.choices("xyz", k=chance.randint(1, 30)))
        for _ in range(32)
    ]
    alone = [generated(model, [p], greedy=True, max_new_tokens=7)[0].completion for p in prompts]

    def ask(prompt):
        time.sleep(random.Random(prompt).uniform(0, 0.3))
        return server.complete(prompt, temperature=0, max_tokens=7)

    with ThreadPoolExecutor(32) as clients:
        answers = [*clients.map(ask, prompts), *clients.map(ask, prompts)]
    assert [answer.choices[0].text for answer in answers] == alone * 2
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert min(cached) == 0 and max(cached) >= 300


@pytest.mark.slow
def test_32_clients_get_the_tokens_that_they_would_get_alone(server, model):
    assert_clients_get_their_own_tokens(server, model)


@pytest.mark.slow
def test_so_they_do_on_two_ranks_and_sigterm_lets_a_running_request_finish(model):
    with serving(model, "--tp=2") as server:
        assert_clients_get_their_own_tokens(server, model)
        usage = {"stream_options": {"include_usage": True}}
        stream = server.complete("a", max_tokens=200, stream=True, **usage, **ENDLESS)
        next(stream)
        server.process.terminate()
        assert [*stream][-1].usage.completion_tokens == 200
        assert server.process.wait(60) == 0, server.log


@pytest.mark.slow
@pytest.mark.parametrize(("config", "prompt"), [(GLM, "a [MASK] b [MASK]."), (t5_config(), "a b")])
def test_other_families_in_a_pipeline_and_a_dead_rank_ends_the_server(tmp_path, config, prompt):
    model = RandomWeights(config).save(tmp_path / "model")
    with serving(model, "--pp=2") as server:
        for seed in range(20):
            (expected,) = generated(model, [prompt], seed=seed, temperature=2.0, max_new_tokens=1)
            (choice,) = server.complete(prompt, seed=seed, temperature=2, max_tokens=1).choices
            assert expected.completion.startswith(choice.text)
        (expected,) = generated(model, ["a b"], greedy=True, max_new_tokens=20)
        answer = server.complete("a b", temperature=0, max_tokens=20)
        assert answer.choices[0].text == expected.completion
        assert server.complete(prompt, seed=3, n=16, max_tokens=25).usage.completion_tokens <= 400
        ranks = [
            p
            for p in psutil.Process(server.process.pid).children(True)
            if p.ppid() != server.process.pid
        ]
        max(ranks, key=lambda rank: rank.pid).kill()
        assert server.process.wait(60) == 1
        assert "rank 1 was killed by SIGKILL" in server.log and "Traceback" not in server.log


def test_mistakes_are_named_before_anything_starts(model):
    assert "needs --profile" in refused("serve", model, "--minutes=5")
    assert "no Slurm profile" in refused("serve", model, "--profile=nowhere")
