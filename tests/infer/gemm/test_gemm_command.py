import os

import pytest
import torch
import torch.nn.functional as F
from helpers import snakelm
from infer.tiny_model import RandomWeights

from snakelm.cli.gemm import gemm
from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.hardware import tunable
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.gemm.config import (
    describe_timings,
    format_config,
    gpt_gemm_problem,
    inner_size_notice,
)
from snakelm.infer.gemm.race import slices_of, still_hopeful, time_shapes
from snakelm.infer.gemm.shapes import Shape
from snakelm.infer.generate import generate
from snakelm.kernels.linear import METHODS, Method, method_numbers

CPU = torch.device("cpu")
RECIPE = (1, 1, 128, 96, 128, 49152, 150528)
RECIPE_SHAPES = [  # count, m, k, n
    (1, 128, 12288, 4608),
    (12, 128, 128, 128),
    (12, 128, 128, 128),
    (1, 128, 1536, 12288),
    (1, 128, 12288, 6144),
    (1, 128, 6144, 12288),
    (1, 1, 12288, 4608),
    (1, 1, 1536, 12288),
    (1, 1, 12288, 6144),
    (1, 1, 6144, 12288),
    (1, 1, 12288, 18816),
]


def fields_in(path):
    return [line.split(" ") for line in path.read_text().splitlines()[1:]]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """For the tiny model, with two prompts of three beams."""
    folder = tmp_path_factory.mktemp("gemm")
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    done = snakelm("gemm", 2, 3, 5, 4, 8, 48, 257, 0, "--device", "cpu", cwd=folder, env=alone)
    assert len(done.stdout.splitlines()) == 12 and "warning" not in done.stderr
    return folder / "gemm_config.in"


def test_the_recipes_arguments_give_the_shapes_of_gpt_gemm():
    shapes = gpt_gemm_problem(*RECIPE, 8).shapes()
    assert [(each.count, each.m, each.k, each.n) for each in shapes] == RECIPE_SHAPES


def test_only_glm_130b_with_gpt_3s_inner_size_gets_a_notice():
    assert "32768" in inner_size_notice(12288, 49152, 150528)
    assert inner_size_notice(12288, 32768, 150528) is None
    assert inner_size_notice(12288, 49152, 51200) is None


@pytest.mark.slow
def test_the_file_has_the_columns_of_gpt_gemm(config):
    lines = fields_in(config)
    assert [" ".join(line[:10]) for line in lines] == [
        "6 5 4 8 0 ### 1 96 30 32",
        "6 5 4 8 0 ### 24 5 5 8",
        "6 5 4 8 0 ### 24 8 5 5",
        "6 5 4 8 0 ### 1 32 30 32",
        "6 5 4 8 0 ### 1 48 30 32",
        "6 5 4 8 0 ### 1 32 30 48",
        "6 1 4 8 0 ### 1 96 6 32",
        "6 1 4 8 0 ### 1 32 6 32",
        "6 1 4 8 0 ### 1 48 6 32",
        "6 1 4 8 0 ### 1 32 6 48",
        "6 1 4 8 0 ### 1 264 6 32",
    ]
    assert all(line[11:18] == ["-1"] * 7 and len(line) == 19 for line in lines)
    assert all(float(line[18]) > 0 and line[18][-7] == "." for line in lines)
    assert config.read_text().splitlines()[0].endswith("stages, exec_time")


def test_generation_runs_the_winners_in_the_file(config, tmp_path):
    model = RandomWeights().save(tmp_path / "model")
    # A single token after 6 prompts of 5 makes the file's prompt products, and its logits.
    settings = InferenceConfig(prompts=["abcde"] * 6, max_new_tokens=1)
    generated = generate(model, settings, gemm_profile=config, device="cpu")
    lines = fields_in(config)
    names = {number: name for name, number in method_numbers().items()}
    assert (names[5], names[7], names[8]) == ("int8-expand", "int4-expand", "native")
    winners = [names[int(lines[number][10])] for number in (0, 3, 4, 5, 10)]
    assert list(generated.gemm_methods.values()) == winners
    assert "BLAS" in GemmProfile.read(config).libraries


def test_a_gemm_config_alone_is_refused(config, tmp_path):
    (tmp_path / config.name).write_text(config.read_text())
    with pytest.raises(UserError, match="does not say what it was measured on"):
        GemmProfile.read(tmp_path / config.name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "3"}, r"Give 0 \(fp32\)"),
        ({"tp": 3}, r"HEADS \(4\) is not divisible by TP \(3\)"),
        ({"tp": 4, "inner": 50}, r"INTER \(50\) is not divisible"),
        ({"quantize": "int2"}, "int8"),
        ({"device": "tpu"}, "cuda"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(change, message, tmp_path):
    sizes = {"batch": 1, "beam": 1, "length": 4, "heads": 4, "head_size": 8, "inner": 48}
    with pytest.raises(UserError, match=message):
        gemm(**sizes | {"vocab": 64, "dtype": "0", "out": tmp_path / "config"} | change)
    assert not list(tmp_path.iterdir())


def test_slices_grow_up_to_what_fits():
    small = Shape("up", 128, 128, 512)
    assert slices_of(small, 4) == [small]
    up = Shape("up", 128, 12288, 8192)
    assert [(each.m, each.n) for each in slices_of(up, 2)] == [
        (64, 32),
        (128, 128),
        (128, 1024),
        (128, 8192),
    ]
    logits = slices_of(Shape("logits", 1, 12288, 150528), 2)[-1]
    assert (logits.k, logits.n) == (12288, 150528 // 8)


def test_only_a_method_that_is_far_behind_and_costly_is_hopeless():
    assert still_hopeful({"a": 1.0, "b": 3.9, "c": 4.1}) == ["a", "b"]
    assert still_hopeful({"a": 1e-5, "b": 1e-2}) == ["a", "b"]


def test_a_hopeless_method_never_sees_the_whole_matmul(monkeypatch):
    torch.set_num_threads(1)  # threads that wait for a busy core make every method slow
    widths = set()

    def wasteful(x, weight, bias):
        widths.add(len(weight))
        return [F.linear(x, weight, bias) for _ in range(64)][-1]

    monkeypatch.setitem(METHODS, "wasteful", Method(torch.clone, wasteful))
    (timing,) = time_shapes([Shape("up", 64, 1024, 2048)], CPU, torch.float32, cold_bytes=1)
    assert max(widths) == 256
    assert "wasteful" in timing.extrapolated and timing.winner not in timing.extrapolated


def test_a_wrong_method_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(METHODS, "careless", Method(torch.clone, lambda x, w, _: F.linear(x, w)))
    shapes = [Shape("up", m, 32, 300, bias=True) for m in (1, 9)]
    for timing in time_shapes(shapes, CPU, torch.float32, cold_bytes=1):
        assert "careless" not in timing.milliseconds and "linear" in timing.milliseconds
    assert capsys.readouterr().err.count("careless method computes up wrongly") == 1


def test_an_extrapolated_time_is_marked(config):
    problem, profile = gpt_gemm_problem(2, 3, 5, 4, 8, 48, 257, 1), GemmProfile.read(config)
    timings = problem.timings(profile)
    assert "~" not in describe_timings(timings)
    timings[4].extrapolated = [timings[4].winner]
    header, *lines = format_config(problem, profile).splitlines()
    assert header.endswith("(extrapolated from a slice: products 4)")
    assert lines == config.read_text().splitlines()[1:]
    marked = [line.split()[0] for line in describe_timings(timings).splitlines() if "~" in line]
    assert marked == ["4", "~"]


def test_tunable_op_gets_its_validators_before_its_results():
    result = "GemmTunableOp_Half_TN,tn_4608_1_12288,Gemm_Rocblas_1216,0.033"
    text = tunable.results_file({"PT_VERSION": "2.10.0"}, [result])
    assert text == f"Validator,PT_VERSION,2.10.0\n{result}\n"


@pytest.mark.slow
def test_the_recipes_command(tmp_path):
    done = snakelm("gemm", *RECIPE, 1, 8, "--device", "cpu", cwd=tmp_path)
    assert "its INTER is 32768, not 49152" in done.stderr
    lines = fields_in(tmp_path / "gemm_config.in")
    assert [tuple(int(line[i]) for i in (6, 8, 9, 7)) for line in lines] == RECIPE_SHAPES
    assert {line[4] for line in lines} == {"1"}
