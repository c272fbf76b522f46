"""Continuous batching, chunked prefill, the prefix cache and speculation change no token."""

import random
from dataclasses import replace

import pytest
import torch
from infer.tiny_model import CONFIG, GLM, LLAMA, RandomWeights, t5_config

from snakelm.config import InferenceConfig
from snakelm.infer.beams import BeamSearch
from snakelm.infer.decoding import Decoder
from snakelm.infer.drafts import NgramDrafts
from snakelm.infer.engine import Engine
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.sampling import Sampling
from snakelm.infer.scheduler import Scheduler
from snakelm.infer.slots import Slots
from snakelm.kernels.native import library

FAMILIES = {"gpt2": CONFIG, "glm": GLM, "t5": t5_config(), "llama": LLAMA}
WAYS = [{"greedy": True}, {"temperature": 0.8, "top_k": 20}, {"beams": 2}]
WAYS += [{"greedy": True, "speculate": True}, {"top_p": 0.3, "repetition_penalty": 1.1}]


def load(config, attention="fused"):
    weights = RandomWeights(config)
    model = load_model(weights, Workload(1, 8, 8), torch.device("cpu"), "fp32")
    return replace(model, attention=attention), weights.architecture.prompting(None)


def search_for(prompting, prompt, budget, way):
    settings, prefix = InferenceConfig(**way), prompting.prefix(prompting.prepare(prompt))
    kind = BeamSearch if settings.beams > 1 else Sampling
    return kind(prefix, budget, settings, LogitsProcessors(prompting))


def run(engine, *searches):
    """Returns how many tokens were fed."""
    for search in searches:
        engine.scheduler.add(search)
    fed = 0
    while not engine.scheduler.is_idle:
        fed += sum(len(span.ids) for turn in engine.step().turns for span in turn.spans)
    return fed


@pytest.mark.parametrize("path", ["in C", "PyTorch's", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_searches_that_come_and_go_get_the_tokens_that_they_get_alone(family, path, monkeypatch):
    model, prompting = load(FAMILIES[family])
    chance = random.Random(0)
    stems = [chance.choices(range(2, 250), k=14) for _ in range(3)]
    cases = [
        ([*chance.choice(stems)[: chance.choice([1, 9, 14])], n % 2], chance.randint(1, 9), way)
        for n, way in enumerate(WAYS * 4)
    ]
    alone = [search_for(prompting, *case) for case in cases]
    for search in alone:
        run(Engine(model, Scheduler(search.slots, 1)), search)

    monkeypatch.setenv(library.SWITCH, str(int(path != "PyTorch's")))
    model = replace(model, attention="plain" if path == "plain" else "fused")
    scheduler = Scheduler(slots=90, most_running=7, chunk=5)
    engine, together = Engine(model, scheduler, True), [search_for(prompting, *c) for c in cases]
    for search in together:
        scheduler.add(search)
        scheduler.add(leaving := search_for(prompting, stems[0], 9, {}))
        for _ in range(chance.randrange(4)):
            engine.step()
        if not leaving.is_over:
            scheduler.remove(leaving)
    run(engine)
    assert [each.completion for each in together] == [each.completion for each in alone]
    assert scheduler.slots.free == 90


def test_a_shared_prefix_and_an_earlier_turn_are_not_fed_again():
    model, prompting = load(LLAMA)
    engine, system = Engine(model, Scheduler(60, 4)), list(range(20))
    first, second = (search_for(prompting, [*system, n], 5, {}) for n in (30, 31))
    assert run(engine, first, second) == 20 + 2 * 5
    assert run(engine, search_for(prompting, [*first.prompt, *first.completion, 9], 1, {})) == 2


def test_a_long_prompt_does_not_stall_a_running_search():
    model, prompting = load(CONFIG)
    engine = Engine(model, Scheduler(80, 2, chunk=10))
    short, long = search_for(prompting, [3], 9, {}), search_for(prompting, [*range(4, 39)], 1, {})
    engine.scheduler.add(short)
    engine.step()
    engine.scheduler.add(long)
    for _ in range(4):
        assert not long.is_over
        engine.step()
    assert long.is_over and len(short.completion) == 5


def test_a_search_that_overflows_spoils_no_other():
    weights = RandomWeights(LLAMA)
    weights.tensors["tokens.weight"][9] = torch.nan
    model = replace(
        load_model(weights, Workload(1, 8, 8), torch.device("cpu"), "fp32"), attention="plain"
    )
    prompting, engine = weights.architecture.prompting(None), Engine(model, Scheduler(16, 2), True)
    spoilt, beside, after = (search_for(prompting, ids, 3, {}) for ids in ([9] * 9, [1, 2], [1, 2]))
    run(engine, spoilt, beside, after)
    assert spoilt.has_failed and not beside.has_failed and after.completion == beside.completion

    spoilt, after = (search_for(prompting, ids, 3, {}) for ids in ([3, 4, 5, 9], [3, 4, 5]))
    run(engine, spoilt)
    run(engine, after)
    assert spoilt.has_failed and not after.has_failed


def test_the_prefix_cache_never_gives_a_slot_that_holds_something_else():
    chance, slots, held, running = random.Random(0), Slots(30), {}, []
    hits = 0
    for _ in range(3000):
        tokens = chance.choices(range(2), k=chance.randint(1, 9))
        found = slots.find("root", tokens[:-1])
        assert [held[slot] for slot in found] == [tokens[: n + 1] for n in range(len(found))]
        if claimed := slots.claim(found, len(tokens) + chance.randrange(3)):
            assert not set(claimed[len(found) :]) & {slot for each in running for slot in each}
            held |= {
                slot: tokens[: n + 1] if n < len(tokens) else None for n, slot in enumerate(claimed)
            }
            slots.remember("root", tokens, claimed)
            running.append(claimed)
            hits += len(found)
        if not claimed or chance.random() < 0.7:
            slots.release(running.pop(chance.randrange(len(running))))
    assert hits > 3000


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", [{"greedy": True}, {"top_k": 2, "temperature": 0.2}])
def test_speculation_gives_the_same_tokens_in_fewer_steps(family, way):
    weights = RandomWeights(FAMILIES[family])
    for name, tensor in weights.tensors.items():  # so that it soon repeats itself
        tensor.mul_(0.1 if "position" in name or name.endswith(("qkv.weight", "out.weight")) else 1)
    model = load_model(weights, Workload(1, 8, 8), torch.device("cpu"), "fp32")
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.clear()
    processors, results = LogitsProcessors(prompting, bad_phrases=[[3, 4]]), []
    for speculate in (False, True):
        settings = InferenceConfig(max_new_tokens=33, speculate=speculate, batch_size=1, **way)
        decoder = Decoder(model, settings, processors)
        completions = decoder.complete([prompting.prepare([n, 8]) for n in range(4)])
        timing = decoder.timing
        assert timing.tokens == timing.steps + timing.drafted - timing.rejected
        results.append((completions, decoder.timing.tokens, decoder.timing.steps))
    assert results[0][:2] == results[1][:2] and results[1][2] < results[0][2]


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ("abcdeab", ""),
        ("abcxabcyabc", "y"),
        ("zabcxabcyzabc", "x"),
        ("abcdefghijabcde", "fgh"),
        ("ab" * 6, "abababa"),
    ],
)
def test_a_draft_follows_the_longest_match_and_grows_with_it(text, draft):
    assert bytes(NgramDrafts(text.encode()).draft(7)) == draft.encode()
