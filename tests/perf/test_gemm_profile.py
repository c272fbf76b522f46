import time

import pytest
import torch
from infer.tiny_model import CONFIG, RandomWeights

from snakelm.config import InferenceConfig, RunFolder, parse_run
from snakelm.data.store import DataStore
from snakelm.infer.generate import generate
from snakelm.kernels.linear import available_methods
from snakelm.parallel.device import device_name
from snakelm.perf.gemm_shapes import Product, Workload, choose_method
from snakelm.steps import convert, gemm_profile, inference
from snakelm.tracking.events import log_step, read_events
from snakelm.tracking.records import GemmProfile, GemmTiming, Generated, Trained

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


def test_profile_times_each_ranks_shapes_in_every_way(folder):
    products = GemmProfile.read(folder.gemm_profile).products
    assert {each.name: (each.k, each.n) for each in products} == SHAPES_AT_TP_2
    assert [each.m for each in products if each.name == "mlp.up"] == [1, 3, 4, 16, 3 * 12, 128]
    assert [each.m for each in products if each.name == "logits"] == [1, 3, 4, 16]
    for each in products:
        assert list(each.milliseconds) == METHODS
        assert each.milliseconds[each.winner] == min(each.milliseconds.values()) > 0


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


def generate_with(method, run, **changes):
    """Generate from a run whose profile has one winner throughout. Also gives the operators run."""
    GemmProfile(
        device_name=device_name(CPU),
        torch_version=torch.__version__,
        dtype="fp32",
        products=[timing(method, name) for name in SHAPES_AT_TP_2],
        ceiling_flops={},
        memory_bytes_per_second=1.0,
    ).model_copy(update=changes).write(RunFolder(run).gemm_profile)
    settings = InferenceConfig(prompts=["one", "another"], max_new_tokens=6)
    with torch.profiler.profile() as trace:
        generated = generate(run, settings, device="cpu")
    return generated, {each.key: each.count for each in trace.key_averages()}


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
    # Nine products for each of six tokens, and for the warm-up.
    assert plain_calls["aten::linear"] - calls["aten::linear"] == (63 if method == "onednn" else 0)


@pytest.mark.parametrize(
    "change", [{"device_name": "Z100"}, {"dtype": "fp16"}, {"torch_version": "1.13.1"}]
)
def test_a_stale_profile_is_ignored_with_a_notice(run, change, capsys):
    generated, _ = generate_with("transposed", run, **change)
    assert set(generated.gemm_methods.values()) == {"linear"}
    notice = capsys.readouterr().err
    assert "ignoring the GEMM profile" in notice and next(iter(change.values())) in notice


@pytest.mark.parametrize(
    ("workload", "available", "expected"),
    [
        (Workload(1, 100, 200), "abc", "a"),  # decoding takes most of the time
        (Workload(1, 500, 3), "abc", "b"),  # the prefill does
        (Workload(6, 2, 200), "abc", "c"),  # both are nearest to 8 rows
        (Workload(1, 100, 200), "bc", "b"),
        (Workload(6, 2, 200), "ab", "linear"),
    ],
)
def test_one_method_serves_prefill_and_decoding(workload, available, expected):
    timings = [
        timing("a", m=1, a=1.0, b=2.0, c=3.0),
        timing("c", m=8, a=4.0, b=4.0, c=3.0),
        timing("b", m=128, a=20.0, b=10.0, c=30.0),
    ]
    product = Product("up", 32, 32, ("blocks.0.up",), last_position_only=False)
    assert choose_method(product, workload, timings, available) == expected
