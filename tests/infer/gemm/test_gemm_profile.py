import time
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from infer.tiny_model import CONFIG, LLAMA, RandomWeights
from torch.overrides import TorchFunctionMode

from snakelm.checkpoint.trained import Trained
from snakelm.config import InferenceConfig, ModelConfig, RunFolder, parse_run
from snakelm.core.events import log_step, read_events
from snakelm.data.store import DataStore
from snakelm.hardware.device import device_name
from snakelm.hardware.gemm_profile import GemmProfile, GemmTiming
from snakelm.infer.gemm.shapes import Gemm, Workload, choose_method, gemms_of
from snakelm.infer.generate import generate
from snakelm.infer.generated import Generated
from snakelm.kernels.linear import available_methods
from snakelm.models import architecture_of
from snakelm.steps import convert, gemm_profile, inference

CPU = torch.device("cpu")
METHODS = list(available_methods(CPU, torch.float32))
SHAPES_AT_TP_2 = {
    "attention.qkv": (32, 48),
    "attention.out": (16, 32),
    "mlp.up": (32, 24),
    "mlp.down": (24, 32),
    "logits": (32, 192),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run that trained in bf16, after the three steps that follow."""
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    run = parse_run(
        {
            "model": CONFIG.model_dump(),
            "data": {"prefix": "unused"},
            "train": {"device": "cpu"},
            "inference": {"tensor": 2, "prompts": ["The Congress", "We", "A"], "max_new_tokens": 9},
        }
    )
    RandomWeights().save(folder.checkpoints / "step-0000005")
    losses = dict.fromkeys(["final_loss", "val_loss", "unigram_val_loss"])
    counts = dict.fromkeys(["steps", "parameters", "flops_per_sample"], 5)
    Trained(checkpoint="step-0000005", provenance={}, **losses, **counts).write(folder.trained)
    for precision in ("fp16", "bf16"):
        with log_step(folder.events("pretrain"), tags={"precision": precision}):
            pass
    threads = torch.get_num_threads()
    for step in (convert, convert, gemm_profile, inference):
        step.run_step(run, folder, DataStore(folder.root / "data"))
    torch.set_num_threads(threads)
    return folder


def timing(winner, name="up", m=1, **milliseconds):
    milliseconds = milliseconds or {winner: 1.0}
    return GemmTiming(name=name, m=m, k=32, n=32, milliseconds=milliseconds, winner=winner)


@pytest.mark.slow
def test_profile_times_each_ranks_shapes_in_every_way(folder):
    gemms = [each for each in GemmProfile.read(folder.gemm_profile).products if each.count == 1]
    assert {each.name: (each.k, each.n) for each in gemms} == SHAPES_AT_TP_2
    assert [each.m for each in gemms if each.name == "mlp.up"] == [1, 3, 4, 16, 3 * 12, 128]
    assert [each.m for each in gemms if each.name == "logits"] == [1, 3, 4, 16]
    for each in gemms:
        assert list(each.milliseconds) == METHODS
        assert each.milliseconds[each.winner] == min(each.milliseconds.values()) > 0
        assert not each.extrapolated


def test_the_step_leaves_a_gemm_config_for_the_runs_prompts(folder):
    path = folder.gemm_profile.with_name("gemm_config.in")
    lines = [line.split() for line in path.read_text().splitlines()[1:]]
    assert [" ".join(line[:10]) for line in lines[:3] + lines[-1:]] == [
        "3 12 4 8 0 ### 1 48 36 32",
        "3 12 4 8 0 ### 6 12 12 8",
        "3 12 4 8 0 ### 6 8 12 12",
        "3 1 4 8 0 ### 1 192 3 32",
    ]
    assert len(lines) == 11
    assert GemmProfile.read(path) == GemmProfile.read(folder.gemm_profile)


@pytest.mark.slow
def test_the_step_follows_glm_prompts_beams_and_quantisation(tmp_path):
    config = ModelConfig(
        family="glm", layers=2, hidden_size=32, heads=4, ffn_size=48, seq_length=40, vocab_size=300
    )
    folder = RunFolder(tmp_path)
    RandomWeights(config).save(folder.model)
    (tmp_path / "start_ids.csv").write_text("1, 2, 3, 4, 5\n6, 7\n8\n")
    wanted = {"start_ids": str(tmp_path / "start_ids.csv"), "batch_size": 2, "beams": 3}
    wanted |= {"tensor": 2, "pipeline": 2, "quantize": "int8"}
    values = {"model": config.model_dump(), "data": {"prefix": "unused"}, "inference": wanted}
    run = parse_run(values | {"train": {"device": "cpu"}})
    gemm_profile.run_step(run, folder, DataStore(tmp_path / "data"))
    gemms = GemmProfile.read(folder.gemm_profile).products
    up = [each for each in gemms if each.name == "mlp.up"]
    assert {each.n for each in up} == {2 * 48 // 2}
    # Two prompts of three beams; five ids and the two markers that follow them.
    assert [each.m for each in up] == [1, 4, 2 * 3, 2 * 7, 16, 128]
    assert all(each.winner.startswith("int8-") for each in up)
    assert all(each.winner.startswith("int8-") for each in gemms if each.name == "logits")


def test_glm_130b_has_one_matmul_for_both_halves_of_geglu():
    config = ModelConfig(family="glm", layers=70, hidden_size=12288, heads=96, vocab_size=150528)
    gemms = gemms_of(architecture_of(config), 8)
    assert {each.name: (each.k, each.n, each.bias) for each in gemms} == {
        "attention.qkv": (12288, 4608, True),
        "attention.out": (1536, 12288, False),
        "mlp.up": (12288, 2 * 32768 // 8, True),
        "mlp.down": (4096, 12288, False),
        "logits": (12288, 18816, False),
    }


def test_ceilings_cover_training_and_inference(folder):
    profile = GemmProfile.read(folder.gemm_profile)
    assert set(profile.ceiling_flops) == {"fp32", "bf16"}
    assert 1e8 < profile.memory_bytes_per_second < 1e13
    square, seconds = torch.randn(768, 768), []
    for _ in range(10):
        started = time.perf_counter()
        square @ square
        seconds.append(time.perf_counter() - started)
    # Wide, because other work may come and go between the two measurements.
    assert 1 / 8 < profile.ceiling_flops["fp32"] / (2 * 768**3 / min(seconds)) < 8


def test_steps_leave_their_results_and_events(folder):
    generated = Generated.read(folder.generation)
    assert [sample.prompt for sample in generated.samples] == ["The Congress", "We", "A"]
    assert (generated.tensor, generated.dtype) == (2, "fp32")
    winners = {(each.name, each.winner) for each in GemmProfile.read(folder.gemm_profile).products}
    assert set(generated.gemm_methods) == set(SHAPES_AT_TP_2)
    assert set(generated.gemm_methods.items()) <= winners
    for step in ("convert", "gemm_profile", "inference"):
        end = read_events(folder.events(step))[-1]
        assert end["status"] == "finished" and min(end["metrics"].values()) > 0


class Calls(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **kwargs or {})


def write_profile(method, run, **changes):
    GemmProfile(
        device_name=device_name(CPU),
        torch_version=torch.__version__,
        dtype="fp32",
        products=[timing(method, name) for name in SHAPES_AT_TP_2],
        ceiling_flops={},
        memory_bytes_per_second=1.0,
    ).model_copy(update=changes).write(RunFolder(run).gemm_profile)


def generate_with(method, run, quantize=None):
    """Generate from a run whose profile has one winner throughout. Also gives the operators run."""
    write_profile(method, run)
    settings = InferenceConfig(prompts=["one", "another"], max_new_tokens=6, quantize=quantize)
    with Calls() as calls:
        generated = generate(run, settings, device="cpu")
    return generated, calls.counts


@pytest.fixture
def run(tmp_path):
    RandomWeights().save(RunFolder(tmp_path).checkpoints / "step-0000001")
    return tmp_path


@pytest.mark.parametrize("method", METHODS[1:])
def test_the_profile_decides_what_runs(run, method):
    plain, plain_calls = generate_with("linear", run)
    generated, calls = generate_with(method, run)
    assert generated.gemm_methods == dict.fromkeys(SHAPES_AT_TP_2, method)
    assert generated.samples == plain.samples
    # Nine GEMMs for each of six tokens, and for the two of the warm-up.
    assert plain_calls[F.linear] - calls[F.linear] == (72 if method == "onednn" else 0)


def test_a_profile_does_not_cost_greedy_decoding_its_pruning(run, capsys):
    write_profile("transposed", run)
    settings = InferenceConfig(prompts=["one", "another"], max_new_tokens=6, greedy=True)
    pruned = generate(run, settings, device="cpu")
    layers = dict.fromkeys(SHAPES_AT_TP_2, "transposed")
    assert pruned.gemm_methods == layers | {"logits": "native"}
    assert "logits: pruned" in capsys.readouterr().err
    many = generate(run, settings.model_copy(update={"prompts": ["one"] * 5}), device="cpu")
    assert many.gemm_methods == layers
    assert many.samples[0] == pruned.samples[0]


def test_the_profile_decides_between_quantised_methods(run):
    native, native_calls = generate_with("int8-lookup", run, quantize="int8")  # of the last release
    expanded, calls = generate_with("int8-expand", run, quantize="int8")
    assert native.gemm_methods == dict.fromkeys(SHAPES_AT_TP_2, "int8-native")
    assert expanded.gemm_methods == dict.fromkeys(SHAPES_AT_TP_2, "int8-expand")
    assert expanded.samples == native.samples
    assert calls[F.linear] - native_calls[F.linear] == 72


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device_name": "Z100"}, "device Z100"),
        ({"dtype": "fp16"}, "dtype fp16, and this is fp32"),
        ({"torch_version": "1.13.1"}, "PyTorch 1.13.1"),
        ({"libraries": {"BLAS": "atlas"}}, "BLAS atlas"),
        ({"libraries": {"HIP": "6.3"}}, "HIP 6.3, and this is none"),
    ],
)
def test_a_stale_profile_is_ignored_with_a_notice(run, change, reason, capsys):
    write_profile("transposed", run, **change)
    generated = generate(run, InferenceConfig(max_new_tokens=1), device="cpu")
    assert set(generated.gemm_methods.values()) == {"native"}
    assert f"ignoring the GEMM profile: it was measured with {reason}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("workload", "available", "expected"),
    [
        (Workload(1, 100, 200), "abc", "a"),  # decoding takes most of the time
        (Workload(1, 500, 3), "abc", "b"),  # the prefill does
        (Workload(6, 2, 200), "abc", "c"),  # both are nearest to 8 rows
        (Workload(1, 100, 200), "bc", "b"),
        (Workload(6, 2, 200), "ba", "b"),  # no winner runs here
        (Workload(1, 8, 200, beams=8), "abc", "c"),
    ],
)
def test_one_method_serves_prefill_and_decoding(workload, available, expected):
    timings = [
        timing("a", m=1, a=1.0, b=2.0, c=3.0),
        timing("c", m=8, a=4.0, b=4.0, c=3.0),
        timing("b", m=128, a=20.0, b=10.0, c=30.0),
    ]
    gemm = Gemm("up", 32, 32, ("blocks.0.up",), last_position_only=False)
    assert choose_method(gemm, workload, timings, available) == expected


@pytest.mark.slow
def test_a_quantised_llama_is_profiled_and_run_on_more_ranks_than_kv_heads(tmp_path):
    config, folder = LLAMA.model_copy(update={"kv_heads": 1}), RunFolder(tmp_path)
    RandomWeights(config).save(folder.model)
    wanted = {"prompts": ["The Congress", "We"], "beams": 2, "max_new_tokens": 9, "tensor": 2}
    values = {"model": config.model_dump(), "data": {"prefix": "x"}, "train": {"device": "cpu"}}
    run = parse_run(values | {"inference": wanted | {"quantize": "int8"}})
    threads, answers = torch.get_num_threads(), []
    gemm_profile.run_step(run, folder, DataStore(tmp_path / "data"))
    torch.set_num_threads(threads)
    timed = {(each.name, each.k, each.n) for each in GemmProfile.read(folder.gemm_profile).products}
    assert timed >= {(each.name, each.k, each.n) for each in gemms_of(architecture_of(config), 2)}
    for each in (run, run.replace(inference={"tensor": 1})):
        inference.run_step(each, folder, DataStore(tmp_path / "data"))
        answers.append(folder.generation.with_name("out").read_text())
    assert answers[0] == answers[1]
