"""Generating with a mixture of experts, scoring it and serving it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoint.expert_models import EXPERT_MODELS, their_model
from infer.test_llama_decoding import PROMPTS, assert_steps_match_whole_passes, load
from infer.tiny_model import END_ID, MIXTURE, RandomWeights
from serve.running import serving

from benchmarks.forcing import forced_logits
from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig
from snakelm.data.tokens.indexed import write_tokens
from snakelm.evaluate.job import evaluate
from snakelm.evaluate.texts import TokenText
from snakelm.infer.batch_inputs import Span, token_rows
from snakelm.infer.cache import Batch, KVCache
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.config import Problem
from snakelm.infer.gemm.shapes import Workload, gemms_of
from snakelm.infer.generate import generate
from snakelm.infer.loading import load_model, weight_bytes_per_step
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.rank import _describe
from snakelm.kernels.native import library
from snakelm.kernels.native.graph import CpuGraph
from snakelm.kernels.quantized import BITS
from snakelm.models import architecture_of
from snakelm.models.experts import Router
from snakelm.models.prompting import Prefix

FIVE = [*PROMPTS, [9, 9], [101, 7, 64, 3]]  # a graph pads them to six rows
NEW = 10


@pytest.fixture(params=["in C", "PyTorch's"])
def kernels(request, monkeypatch):
    monkeypatch.setenv(library.SWITCH, str(int(request.param == "in C")))


class Theirs:
    def __init__(self, name, folder):
        self.model, self.folder = their_model(name, bos_token_id=1, eos_token_id=END_ID), folder
        self.model.save_pretrained(folder)
        self.completions = [self._complete(torch.tensor([prompt])) for prompt in FIVE]

    def _complete(self, ids):
        keys = {"do_sample": False, "max_new_tokens": NEW, "attention_mask": torch.ones_like(ids)}
        return self.model.generate(ids, **keys)[0, ids.size(1) :].tolist()


@pytest.fixture(scope="module", params=EXPERT_MODELS)
def theirs(request, tmp_path_factory):
    return Theirs(request.param, tmp_path_factory.mktemp(request.param) / "model")


def decoder_of(model, weights, **keys):
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.add(END_ID)
    settings = InferenceConfig(max_new_tokens=NEW, **keys)
    return Decoder(model, settings, LogitsProcessors(prompting))


def test_greedy_tokens_are_those_of_transformers(theirs, kernels):
    stored = find_model(theirs.folder).open()
    model = load(stored)
    for graph, batch_size in ((True, 5), (True, 1), (False, 5)):
        decoder = decoder_of(model, stored, greedy=True, graph=graph, batch_size=batch_size)
        assert decoder.uses_graph == graph
        assert decoder.complete(FIVE) == theirs.completions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "layout"),
    [
        ("qwen3_moe", {"tensor": 2}),
        pytest.param("mixtral", {"tensor": 2, "pipeline": 2}, marks=pytest.mark.soak),
        pytest.param("qwen3_moe", {"pipeline": 3}, marks=pytest.mark.soak),
    ],
    indirect=["theirs"],
    ids=["TP 2", "TP 2 x PP 2", "a stage without experts"],
)
def test_so_they_are_on_several_ranks(theirs, layout):
    settings = InferenceConfig(greedy=True, max_new_tokens=NEW, **layout)
    generated = generate(theirs.folder, settings, start_ids=FIVE, device="cpu")
    assert [sample.completion_ids for sample in generated.samples] == theirs.completions
    assert generated.graph and generated.gemm_methods["mlp.experts.up"] == "native"


def test_the_loss_is_that_of_transformers(theirs, tmp_path):
    ids = np.random.default_rng(0).integers(3, 250, 50)
    with write_tokens(tmp_path / "text", 257) as writer:
        writer.add(ids)
    (found,) = evaluate([theirs.folder], {"text": TokenText(tmp_path / "text")}, device="cpu")
    line = torch.tensor([[1, *ids]])
    assert found.texts["text"].loss == pytest.approx(theirs.model(line, labels=line).loss.item())


def test_with_a_shared_expert_replayed_steps_give_the_logits_of_trainings_pass(kernels):
    weights = RandomWeights(MIXTURE)
    assert_steps_match_whole_passes(load(weights), weights, PROMPTS, graphed=True)


def test_a_router_keeps_all_its_bits(kernels):
    """In bf16, all its rows would be the same."""
    weights, x = RandomWeights(MIXTURE), torch.ones(1, 1, 48, dtype=torch.bfloat16)
    weights.tensors["blocks.0.mlp.router.weight"][:] = 1 + torch.arange(8)[:, None] / 2**12
    for number in range(6):
        weights.tensors[f"blocks.0.mlp.experts.{number}.down.weight"].fill_(torch.nan)
    stage = load_model(weights, Workload(1, 1, 1), torch.device("cpu"), "bf16").stage
    assert stage.blocks["0"].mlp(x, None, None).isfinite().all()


@pytest.mark.parametrize("kind", BITS)
def test_stored_integers_give_what_quantising_at_load_does(kind, tmp_path):
    weights, prefixes = RandomWeights(MIXTURE), [Prefix(prompt) for prompt in PROMPTS]
    convert(weights.save(tmp_path / "floats"), tmp_path / kind, "native", quantize=kind)
    stored, at_load = load(find_model(tmp_path / kind).open()), load(weights, kind)
    assert stored.quantize == kind
    replayed = forced_logits(stored, prefixes, range(3), graphed=True)
    assert replayed.equal(forced_logits(at_load, prefixes, range(3), graphed=False))


def choices_in(weights, lines, monkeypatch):
    """By training's pass: for each line, [layers with experts, tokens, k]."""
    choose, seen = Router.choose, []
    with monkeypatch.context() as patched:
        patched.setattr(Router, "choose", lambda *given: seen.append(choose(*given)) or seen[-1])
        for line in lines:
            weights.logits([line])
    return [torch.stack(seen[start : start + 2]) for start in range(0, len(seen), 2)]


def test_only_chosen_experts_are_read_and_counted(kernels, monkeypatch):
    """The count also shows that the row which pads the batch chooses none."""
    weights = RandomWeights(MIXTURE.model_copy(update={"experts": 96}))
    keys = {"temperature": 2.0, "batch_size": 5}
    completions = decoder_of(load(weights), weights, **keys).complete(FIVE)
    assert [*map(len, completions)] == [NEW] * 5
    lines = [prompt + ids[:-1] for prompt, ids in zip(FIVE, completions, strict=True)]
    choices = choices_in(weights, lines, monkeypatch)
    for layer, chosen in zip((0, 2), torch.cat(choices, 1), strict=True):
        idle = set(range(96)) - set(chosen.flatten().tolist())
        assert len(idle) > 20
        for name in (f"{number}.{matmul}" for number in idle for matmul in ("up", "down")):
            weights.tensors[f"blocks.{layer}.mlp.experts.{name}.weight"].fill_(torch.nan)

    decoder = decoder_of(model := load(weights), weights, **keys)
    assert decoder.complete(FIVE) == completions
    steps = torch.stack([each[:, 1 - NEW :] for each in choices], 2).flatten(0, 1)
    read = sum(len(of_a_layer.unique()) for of_a_layer in steps)
    expert, always = 4 * 3 * 24 * 48, weight_bytes_per_step(model.stage)
    assert decoder.timing.weight_bytes == read * expert + (NEW - 1) * always
    held = sum(each.nbytes for each in model.stage.parameters())
    assert always == held - 2 * 96 * expert - model.stage.tokens.weight.nbytes


def test_a_sequences_logits_do_not_depend_on_its_batch():
    model, prefixes = load(RandomWeights(MIXTURE)), [Prefix(prompt) for prompt in FIVE]
    together = forced_logits(model, prefixes, range(4), graphed=True)
    for row in (0, 4):
        assert together[row].equal(forced_logits(model, [prefixes[row]], range(4), True)[0])


def test_a_replayed_mixture_calls_nothing_but_c():
    def calls_to_pytorch(layers):
        changes = {"layers": layers, "qk_norm": False}
        stage = load(RandomWeights(MIXTURE.model_copy(update=changes))).stage
        span, graph = Span([5], np.arange(1), Prefix([5]), 1), CpuGraph()
        batch = Batch(KVCache(8, "fused"), torch.from_numpy(token_rows([span], 1, 8, 8)))
        stage(batch.tokens, cache=batch)
        graph.record(lambda: stage(batch.tokens, cache=batch))
        return len(graph._calls)

    assert calls_to_pytorch(2) == calls_to_pytorch(4) > 0


def test_the_log_says_why_an_accelerator_has_no_graph():
    weights = RandomWeights(MIXTURE)
    model = replace(load(weights), why_eager="the host must read")
    assert "steps: eager, since the host must" in _describe(model, decoder_of(model, weights))


def test_the_profile_has_the_experts_once_with_the_rows_that_one_meets():
    gemms = gemms_of(architecture_of(MIXTURE), 2)
    workload = Workload(prompts=3, longest_prompt=100, new_tokens=11)
    problem = Problem(workload, 6, 16, 2, gemms, layers=3)
    assert [(s.name, s.m, s.k, s.n) for s in problem.shapes() if "experts" in s.name] == [
        ("mlp.experts.up", 300 * 2 // 8, 48, 24),
        ("mlp.experts.down", 300 * 2 // 8, 12, 48),
        ("mlp.experts.up", 1, 48, 24),
        ("mlp.experts.down", 1, 12, 48),
    ]
    up = next(gemm for gemm in gemms if gemm.experts)
    assert up.calls(workload) == [(75, 8), (1, 10 * 5)]  # three tokens choose 4.6 of the eight
    attention, unit = 48 * (160 + 96), 3 * 48
    in_layers = 3 * attention + unit * (80 + 2 * (2 + 1) * 24)
    assert problem.weight_bytes("fp32") == 4 * (in_layers + 384 * 48) // 2


@pytest.mark.slow
def test_it_is_served(tmp_path):
    folder = RandomWeights(MIXTURE).save(tmp_path / "mixture")
    prompts = ["We", "must work", "x", "as ever", "to"]
    settings = InferenceConfig(prompts=prompts, greedy=True, max_new_tokens=NEW, quantize="int8")
    expected = [sample.completion for sample in generate(folder, settings).samples]
    with serving(folder, "--quantize=int8") as server:
        choices = server.complete(prompts, temperature=0, max_tokens=NEW).choices
    assert [choice.text for choice in choices] == expected
