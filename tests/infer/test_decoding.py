from dataclasses import replace

import pytest
import torch
from infer.tiny_model import CONFIG, END_ID, RandomWeights

from benchmarks.forcing import forced_logits
from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.models.prompting import Prefix, Prompting

CPU = torch.device("cpu")
PROMPTS = [[5, 80, 200, 7, 31, 2, 99], [17], [250, 3, 44]]


def load(weights, dtype="fp32"):
    return load_model(weights, Workload.of(PROMPTS, 8), CPU, dtype)


def complete(model, prompts, end_id=None, stop_phrases=(), bad_phrases=(), **settings):
    prompting = Prompting(CONFIG.vocab_size, None)
    prompting.end_ids = {end_id} - {None}
    processors = LogitsProcessors(prompting, (), stop_phrases, bad_phrases)
    return Decoder(model, InferenceConfig(**settings), processors).complete(prompts)


@pytest.fixture(scope="module")
def model():
    return load(RandomWeights())


@pytest.mark.parametrize("attention", ["fused", "plain"])
@pytest.mark.parametrize("lengths", [[4, 4, 4], [7, 1, 3]])
def test_cache_gives_the_logits_of_a_whole_pass(model, attention, lengths):
    ids = torch.randint(257, (3, 12), generator=torch.Generator().manual_seed(0))
    prefixes = [Prefix(row[:length].tolist()) for row, length in zip(ids, lengths, strict=True)]
    logits = forced_logits(replace(model, attention=attention), prefixes, range(5), graphed=False)
    for found, prefix in zip(logits, prefixes, strict=True):
        expected = RandomWeights().logits([[*prefix.ids, *range(5)]])[0, -6:]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_greedy_runs_to_each_prompts_last_position(model, attention):
    weights, model = RandomWeights(), replace(model, attention=attention)
    completions = complete(model, PROMPTS, greedy=True, max_new_tokens=100)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert len(prompt + completion) == CONFIG.seq_length
        likeliest = weights.logits([prompt + completion])[0].argmax(-1)
        assert completion == likeliest[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize("attention", ["fused", "plain"])
@pytest.mark.parametrize("way", [{"temperature": 1.5, "top_k": 50, "top_p": 0.95}, {"beams": 3}])
def test_tokens_do_not_depend_on_the_other_prompts(model, attention, way):
    """The longest prompt runs out of positions before the others."""
    settings = way | {"repetition_penalty": 1.2, "max_new_tokens": 36}
    alone = [complete(model, [prompt], **settings)[0] for prompt in PROMPTS]
    model = replace(model, attention=attention)
    assert alone == complete(model, PROMPTS, **settings)
    assert alone == complete(model, PROMPTS[::-1], batch_size=2, **settings)[::-1]


def test_another_seed_gives_another_sample(model):
    assert complete(model, PROMPTS) != complete(model, PROMPTS, seed=1)


def test_beams_store_their_prompt_once(model):
    processors = LogitsProcessors(Prompting(CONFIG.vocab_size, None))
    decoder = Decoder(model, InferenceConfig(beams=4, max_new_tokens=2), processors)
    decoder.complete([[7] * 30])
    assert decoder.timing.cache_bytes == (30 + 4) * 2 * CONFIG.layers * CONFIG.hidden_size * 4


def test_a_stop_phrase_ends_a_sequence_and_a_bad_one_is_avoided(model):
    (free,) = complete(model, PROMPTS[:1], temperature=2.0)
    phrase = free[3:5]
    assert complete(model, PROMPTS[:1], temperature=2.0, stop_phrases=[phrase]) == [free[:5]]
    (steered,) = complete(model, PROMPTS[:1], temperature=2.0, bad_phrases=[phrase])
    assert steered[:4] == free[:4] and steered[4] != free[4]


def test_each_sequence_stops_at_the_end_token(model):
    endless = complete(model, PROMPTS, temperature=2.0)
    end_id = endless[0][3]
    expected = [ids[: ids.index(end_id) + 1] if end_id in ids else ids for ids in endless]
    assert len(set(map(len, expected))) > 1
    assert complete(model, PROMPTS, end_id, temperature=2.0) == expected


def test_each_place_of_a_sample_has_its_own_noise(model):
    """At this temperature every id is as likely as any other."""
    prompts = [[token] for token in range(80)]
    tokens = torch.tensor(complete(model, prompts, temperature=1e6, batch_size=80))
    for first, second in ((tokens[1:], tokens[:-1]), (tokens[:, 1:], tokens[:, :-1])):
        assert (first == second).float().mean() < 3 / CONFIG.vocab_size


def test_no_padded_id_is_drawn(model):
    """At this temperature every id is as likely as any other, and a third of the rows pad."""
    completions = complete(model, [[token] for token in range(80)], temperature=1e6, batch_size=80)
    assert max(map(max, completions)) == END_ID


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bit_choices_are_near_the_best(dtype):
    weights = RandomWeights()
    completions = complete(load(weights, dtype), PROMPTS, greedy=True, max_new_tokens=4)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = weights.logits([prompt + completion])[0, len(prompt) - 1 : -1]
        assert (logits.amax(-1) - logits[range(4), completion]).max() < 0.3


@pytest.mark.parametrize("way", [{"greedy": True}, {"top_k": 5, "top_p": 0.9}, {"beams": 2}])
def test_overflow_is_reported(way):
    weights = RandomWeights()
    weights.tensors["blocks.0.mlp.up.bias"] += 1e5
    with pytest.raises(UserError, match=r"not finite.*bf16"):
        complete(load(weights, "fp16"), PROMPTS, **way)
