"""What can be shown of an accelerator's matmuls without one. tests/gpu has the kernel's results."""

import ctypes
import math
import mmap
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from dcu.stand_ins import DEVICE, Z100, plugged_in
from gpu import shim
from gpu.test_gemv import NAMES, assert_rounded_once, weight_of
from infer.tiny_model import LLAMA, RandomWeights

from benchmarks.forcing import forced_logits
from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.infer.gemm.race import time_shapes
from snakelm.infer.gemm.shapes import Shape, Workload, gemms_of
from snakelm.infer.loading import load_model
from snakelm.kernels import compiling
from snakelm.kernels.gpu import compilers, driver, gemv
from snakelm.kernels.linear import METHODS, available_methods
from snakelm.kernels.quantized import quantize

CPU, FP16, BF16 = torch.device("cpu"), torch.float16, torch.bfloat16
WHEELS = Path(__file__).parents[2] / ".venv-cuda"  # `make test-slow` installs NVIDIA's
VARIANTS = list(product((FP16, BF16), NAMES))


def random(*shape, dtype=FP16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def options_of(dtype, bits):
    scales = None if bits == 16 else quantize(random(1, 32, dtype=dtype), bits).scales.dtype
    return [f"-D{name}={value:d}" for name, value in gemv.macros(dtype, bits, scales).items()]


def builds(compiler, architecture, *in_ci):
    return [
        pytest.param(
            *(compiler, architecture, dtype, bits),
            marks=[] if (dtype, bits) in in_ci else pytest.mark.soak,
            id=f"{compiler.__name__}-{architecture}-{str(dtype)[6:]}-{bits}",
        )
        for dtype, bits in VARIANTS
    ]


@pytest.fixture
def nvidias_wheels(monkeypatch):
    assert WHEELS.exists(), "run `make .venv-cuda/installed`"
    monkeypatch.syspath_prepend(WHEELS)
    monkeypatch.setenv("PATH", str(WHEELS / "nvidia/cu13/bin"), prepend=os.pathsep)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.fixture
def on_threads():
    """In fp16, this takes the path that tests/gpu leaves out on a CPU."""
    with shim.running_on(shim.toolkit("sm_90")) as toolkit:
        yield toolkit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache/snakelm"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "architecture", "dtype", "bits"),
    [
        *builds(compilers.nvcc, "sm_80", (FP16, 8)),
        *builds(compilers.nvcc, "sm_90", (BF16, 16)),
        *builds(compilers.nvrtc, "sm_90", (BF16, 4)),
    ],
)
def test_it_compiles_for_nvidias_gpus_without_spills(
    nvidias_wheels, tmp_path, compiler, architecture, dtype, bits
):
    strict = ("warn-on-spills", "warn-on-local-memory-usage", "warning-as-error")
    spills = [f"--ptxas-options=--{option}" for option in strict]
    compiler(gemv.SOURCE, architecture, options_of(dtype, bits) + spills, tmp_path / "code")
    code = (tmp_path / "code").read_bytes()
    assert code.startswith(b"\x7fELF") and architecture.encode() in code
    assert all(b".text.multiply_%d" % rows in code for rows in (1, 2, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "architecture", "dtype", "bits"),
    [
        *builds(compilers.hipcc, "gfx906", (FP16, 4)),
        *builds(compilers.hipcc, "gfx1030"),  # its warps have 32 threads
    ],
)
def test_it_compiles_for_hip_with_wide_loads_and_without_spills(
    tmp_path, monkeypatch, compiler, architecture, dtype, bits
):
    monkeypatch.chdir(tmp_path)
    output = tmp_path / "a name with spaces"
    compiler(gemv.SOURCE, architecture, [*options_of(dtype, bits), "--save-temps"], output)
    assert f"amdhsa--{architecture}".encode() in output.read_bytes()
    (assembly,) = (path.read_text() for path in tmp_path.glob(f"*{architecture}.s"))
    assert re.findall(r"; ScratchSize: (\d+)", assembly) == ["0"] * 3
    for rows in (1, 2, 4):
        kernel = assembly.partition(f"\nmultiply_{rows}:")[2].partition("s_endpgm")[0]
        before_waiting = kernel.partition("vmcnt")[0]
        assert before_waiting.count("global_load_dwordx4") >= 8
        assert ("v_dot2_f32_f16" in kernel) == ((architecture, dtype) == ("gfx906", FP16))


@pytest.mark.slow
def test_hips_own_runtime_has_the_functions_and_its_refusal_is_named(tmp_path):
    hip = driver.Toolkit("gfx906", "", (), "libamdhip64.so", True, int)
    with pytest.raises(RuntimeError, match="the driver answers hipError"):
        driver.Module(hip, tmp_path / "missing")


def fenced(tensor, at_end):
    """A copy next to a page that faults, since a stray read need not change the result."""
    page = mmap.PAGESIZE
    size = math.ceil(tensor.nbytes / page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for fence in (memory, memory[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), page, 0)
    room = memory[page + at_end * (size - tensor.nbytes) :][: tensor.nbytes]
    return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.slow
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("bits", NAMES)
def test_it_stays_inside_its_tensors_and_on_the_current_stream(
    on_threads, monkeypatch, bits, at_end
):
    fence = partial(fenced, at_end=at_end)
    for rows, width, outputs in ((1, 32, 1), (3, 2080, 9), (5, 96, 15)):
        weight, exact = weight_of(outputs, width, FP16, bits, 32)
        packed = METHODS[NAMES[bits]].prepare(weight)
        values, scales = (packed, None) if bits == 16 else (packed.values, fence(packed.scales))
        x, values, bias = map(fence, (random(rows, width), values, random(outputs)))
        x.new_empty = lambda shape: fence(torch.full(shape, torch.nan, dtype=FP16))
        assert gemv.supports(x, values, scales, bits)
        assert_rounded_once(gemv.multiply(x, values, bias, scales, bits), x, exact, bias)
    last_stream = ctypes.c_void_p.in_dll(ctypes.CDLL(on_threads.driver), "last_stream")
    assert last_stream.value == shim.STREAM


@pytest.mark.slow
def test_the_race_takes_each_kernel_only_at_shapes_that_it_computes(on_threads):
    def entrants(**shape):
        (timing,) = time_shapes([Shape("up", 2, n=16, bias=True, **shape)], CPU, FP16, 1)
        return {name for name in timing.milliseconds if METHODS[name].takes}

    assert entrants(k=64) == {"gemv"}
    assert entrants(k=64, bits=8) == {"int8-gemv", "int8-packed"}
    assert entrants(k=64, bits=8, groups=2) == {"int8-gemv"}
    assert entrants(k=64, bits=4, groups=2) == {"int4-gemv"}
    assert entrants(k=36) == entrants(k=64, bits=4, groups=4) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "bits"), [(None, 16), ("int8", 8), ("int4", 4)])
def test_a_model_runs_it_only_where_a_profile_says_that_it_won(on_threads, monkeypatch, kind, bits):
    weights, name = RandomWeights(LLAMA), NAMES[bits]
    prefixes = [weights.architecture.prompting(None).prefix([5, 80, 200])]
    monkeypatch.setattr(gemv, "multiply", multiply := Mock(wraps=gemv.multiply))

    def logits(timings):
        model = load_model(weights, Workload(1, 3, 2), CPU, "fp16", timings, quantize=kind)
        multiply.reset_mock()
        return forced_logits(model, prefixes, [7], graphed=False)

    expected = logits([])
    assert not multiply.called and gemv.module_of.cache_info().currsize == 0
    times = {"milliseconds": {name: 1}, "winner": name}
    gemms = gemms_of(weights.architecture, 1)
    found = logits([GemmTiming(name=g.name, m=1, k=g.k, n=g.n, **times) for g in gemms])
    assert multiply.call_count >= 2 * LLAMA.layers
    assert (found - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.slow
def test_a_kernel_that_computes_wrongly_is_left_out(on_threads, monkeypatch, tmp_path, capsys):
    broken = tmp_path / "gemv.cu"
    broken.write_text(gemv.SOURCE.read_text().replace("__syncthreads();", "", 1))
    monkeypatch.setattr(gemv, "SOURCE", broken)
    assert "gemv" not in available_methods(CPU, FP16, raced=METHODS)
    assert "gemv method is left out: its results are wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "switch", "reason"),
    [
        (None, "1", "there is no hipcc on the PATH"),
        (
            "echo 'clang: error: no gfx906' >&2; exit 1",
            "1",
            "compile them: clang: error: no gfx906",
        ),
        ("exit 1", "0", "SNAKELM_NATIVE is 0"),
    ],
)
def test_without_a_working_compiler_a_z100_is_profiled_and_the_log_says_why_once(
    cache, tmp_path, monkeypatch, capsys, script, switch, reason
):
    if script:
        (tmp_path / "hipcc").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "hipcc").chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda name, path: script and str(tmp_path / name))
    monkeypatch.setenv(compiling.SWITCH, switch)
    with plugged_in(Z100), shim.running_on(driver.toolkit_of(DEVICE)):
        shapes = [Shape(name, 17, 32, 8, bits=4) for name in ("up", "down")]
        assert [t.winner for t in time_shapes(shapes, DEVICE, FP16, 1)] == ["int4-expand"] * 2
    assert capsys.readouterr().err.count(reason) == 1
    assert not list(cache.glob("*"))


@pytest.mark.slow
def test_each_of_nvidias_compilers_gives_its_reason(nvidias_wheels, cache, tmp_path):
    (source := tmp_path / "wrong.cu").write_text("no such type;")
    toolkit = driver.Toolkit("sm_90", "", (compilers.nvrtc, compilers.nvcc), "", False, int)
    reason = driver.load_module(toolkit, source, {})
    assert re.fullmatch(r"NVRTC cannot compile them: .*error.*; \S*nvcc cannot .*error.*", reason)


@pytest.mark.parametrize("has_links", [True, False])
def test_ranks_that_start_together_all_load_a_whole_file(cache, monkeypatch, has_links):
    ranks = 8
    halfway = Barrier(ranks, timeout=60)
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=PermissionError))

    def start(rank):
        def make(path):
            path.write_text("half")
            halfway.wait()
            path.write_text(f"whole, by {rank}")

        return compiling.load_cached("kernel.so", make, Path.read_text)

    with ThreadPoolExecutor(ranks) as pool:
        loaded = set(pool.map(start, range(ranks)))
    assert all(each.startswith("whole") for each in loaded)
    assert len(loaded) == 1 or not has_links
    assert [path.name for path in cache.iterdir()] == ["kernel.so"]


@pytest.mark.parametrize(("outputs", "width", "groups"), [(32, 256, 8), (21, 1536, 1), (16, 96, 3)])
def test_pytorchs_int4_kernel_is_given_what_its_counterpart_for_cpus_reads_rightly(
    monkeypatch, outputs, width, groups
):
    """The two differ only in their tiles. The assertions are those of PyTorch's int4mm.cu."""

    def convert(nibbles, inner_tiles):
        assert nibbles.dtype == torch.uint8 and nibbles.is_contiguous() and len(nibbles) % 16 == 0
        assert inner_tiles in (2, 4, 8) and 2 * nibbles.size(1) % (16 * inner_tiles) == 0
        values = torch.stack((nibbles >> 4, nibbles & 15), 2).flatten(1).int()
        return torch._convert_weight_to_int4pack_for_cpu(values, inner_tiles).view(torch.int32)

    def multiply(x, tiles, *rest):
        return torch._weight_int4pack_mm_for_cpu(x, tiles.view(torch.uint8), *rest)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
    method, bias = METHODS["int4-packed"], random(outputs, dtype=BF16)
    weight, exact = weight_of(outputs, width, BF16, 4, width // groups)
    assert method.takes(weight, BF16) and not method.takes(weight, FP16)
    for x in (random(1, rows, width, dtype=BF16) for rows in (1, 20)):
        expected = F.linear(x.double(), exact, bias.double())
        error = method.multiply(x, method.prepare(weight), bias) - expected
        assert error.norm() <= torch.finfo(BF16).eps * expected.norm()


def test_a_pytorch_without_a_packed_kernel_costs_only_that_method(monkeypatch, capsys):
    monkeypatch.delattr(torch, "_weight_int8pack_mm")
    with shim.running_on(Mock()):
        for name, bits in (("int8-packed", 8), ("int4-packed", 4)):
            methods = available_methods(CPU, BF16, bits, [name])
            assert methods and name not in methods
            assert f"The {name} method is left out: " in capsys.readouterr().err
