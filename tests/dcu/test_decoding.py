"""Generating on stand-ins, which have no masked attention kernel and fail every capture."""

import weakref

import pytest
import torch
from dcu.stand_ins import BW1000, DEVICE, Z100, plugged_in
from infer.tiny_model import CONFIG, GLM, LLAMA, MIXTURE, RandomWeights, t5_config

from snakelm.config import InferenceConfig
from snakelm.hardware.device import DTYPES, card_of
from snakelm.hardware.precision import inference_precision
from snakelm.infer import decoding, forward
from snakelm.infer.gemm import race
from snakelm.infer.gemm.race import time_shapes
from snakelm.infer.gemm.shapes import Shape, Workload, gemms_of
from snakelm.infer.graph import probe_graph
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.kernels import paged_attention
from snakelm.models import architecture_of

PROMPTS = [[5, 80, 200, 7, 31], [17]]  # of unequal length, so that each step has a mask
UNMASKED_LLAMA = LLAMA.model_copy(update={"sliding_window": None, "full_attention_layers": 0})


def generate(config, device, dtype="auto", **settings):
    weights = RandomWeights(config)
    model = load_model(
        weights, Workload.of(PROMPTS, 8), device, inference_precision(dtype, card_of(device))
    )
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.clear()
    inference = InferenceConfig(max_new_tokens=8, greedy=True, **settings)
    decoder = decoding.Decoder(model, inference, LogitsProcessors(prompting))
    return decoder.complete([prompting.prepare(prompt) for prompt in PROMPTS])


@pytest.mark.parametrize(
    "config",
    [CONFIG, GLM, t5_config(), UNMASKED_LLAMA, LLAMA],
    ids=["gpt2", "glm", "t5", "llama", "window"],
)
@pytest.mark.parametrize(("card", "precision"), [(Z100, "fp16"), (BW1000, "bf16")])
def test_decoding_stays_off_the_math_back_end_and_emulated_types(card, precision, config):
    with plugged_in(card) as runtime:
        assert [len(tokens) for tokens in generate(config, DEVICE)] == [8, 8]
    has_flash = card is BW1000 and config in (CONFIG, UNMASKED_LLAMA)  # the others have a mask
    assert "math" not in runtime.attention_kernels
    assert "flash" in runtime.attention_kernels or not has_flash
    scores = {torch.float32} if getattr(config, "qkv_bias", False) else set()  # as Qwen2 needs
    assert runtime.matmul_dtypes == {DTYPES[precision], *scores}


def test_the_stand_in_shows_the_math_back_end_and_an_emulated_type(monkeypatch):
    monkeypatch.setattr(paged_attention, "takes_masks", lambda *arguments: True)
    with plugged_in(BW1000) as runtime:
        generate(CONFIG, DEVICE, graph=False)
    assert "math" in runtime.attention_kernels
    with plugged_in(Z100) as runtime:
        assert torch.cuda.is_bf16_supported()
        generate(CONFIG, DEVICE, "bf16", graph=False)
    assert runtime.matmul_dtypes == {torch.bfloat16}


def test_the_stand_in_shows_what_a_bare_capture_leaves_behind():
    with plugged_in(Z100) as runtime:
        stream = runtime.stream
        with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass
        assert runtime.stream is not stream and runtime.capturing_pools
        with pytest.raises(RuntimeError, match="outside graph capture"):
            torch.randn(1, device=DEVICE)


def test_a_failed_capture_leaves_nothing_in_capture_mode(capsys):
    with plugged_in(Z100) as runtime:
        stream = runtime.stream
        assert not probe_graph(DEVICE, torch.float16, None)
        assert runtime.stream is stream and not runtime.capturing_pools
        torch.randn(1, device=DEVICE)
    assert "decoding runs eagerly, since a graph capture failed" in capsys.readouterr().err


def test_a_capture_that_fails_after_the_trial_has_passed_costs_only_speed(monkeypatch):
    expected = generate(CONFIG, torch.device("cpu"), graph=False)
    monkeypatch.setattr(decoding, "probe_graph", lambda *arguments: True)
    monkeypatch.setattr(forward, "WINDOW", 4)  # so that it would be captured again
    with plugged_in(BW1000) as runtime:
        assert generate(CONFIG, DEVICE, "fp32") == expected
    assert runtime.captures == 1


def test_experts_are_neither_decoded_nor_raced_in_a_graph():
    expected = generate(MIXTURE, torch.device("cpu"))
    shapes = [gemm.shape(1) for gemm in gemms_of(architecture_of(MIXTURE), 1)[:3]]
    with plugged_in(Z100) as runtime:
        assert generate(MIXTURE, DEVICE, "fp32") == expected
        assert len(list(time_shapes(shapes, DEVICE, torch.float32, 1))) == 3
    assert runtime.captures == 0


def test_the_race_times_few_rows_in_a_graph_and_survives_a_failed_capture():
    with plugged_in(Z100) as runtime:
        for rows, captures in ((17, 0), (1, 1), (4, 1)):
            (timing,) = time_shapes([Shape("up", rows, 32, 8)], DEVICE, torch.float32, 1)
            assert list(timing.milliseconds) == ["linear", "transposed"]
            assert runtime.captures == captures


def test_the_race_keeps_what_its_graphs_read(monkeypatch):
    """A real graph has only addresses, and the next capture returns freed memory to the driver."""
    is_alive = set()

    def record(function, device):
        call = weakref.ref(function.args[0])  # which alone holds a slice's weight
        return lambda: is_alive.add(call() is not None), None

    monkeypatch.setattr(race, "record", record)
    with plugged_in(Z100):
        list(time_shapes([Shape("up", 1, 32, 8)], DEVICE, torch.float32, 1))
    assert is_alive == {True}
