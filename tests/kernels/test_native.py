"""The kernels in C, against PyTorch."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from snakelm.kernels.linear import available_methods
from snakelm.kernels.matmul import linear
from snakelm.kernels.memory import short_lived
from snakelm.kernels.native import gemm, gemv, library
from snakelm.kernels.native.graph import CpuGraph
from snakelm.kernels.native.rows import REPLACEMENTS

CPU = torch.device("cpu")


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (7, 3, 70), (203, 801, 599), (2100, 40, 64), (385, 1100, 1200)]
)
def test_matrices_in_any_layout_and_nothing_beside_the_result_is_touched(each_build, m, k, n):
    def layouts(matrix):
        return matrix, matrix.T.contiguous().T, matrix.repeat_interleave(2, 1)[:, ::2]

    left, right, start = random(m, k) / k**0.5, random(k, n, seed=1), random(m, n, seed=2)
    exact = left.double() @ right.double()
    for pair in itertools.product(layouts(left), layouts(right)):
        torch.testing.assert_close(gemm.multiply(*pair, None, None), exact.float())
        framed = F.pad(start, [9] * 4, value=7.0)
        gemm.multiply(*pair, inside := framed[9:-9, 9:-9], inside)
        torch.testing.assert_close(framed, F.pad((exact + start).float(), [9] * 4, value=7.0))


def test_a_linear_layer_in_c_has_pytorchs_output_and_gradients(monkeypatch):
    monkeypatch.setattr(gemm, "is_amd", lambda: True)
    inputs = [
        each.requires_grad_() for each in (random(2, 100, 150), random(170, 150), random(170))
    ]
    assert gemm.supports(inputs[0], inputs[1].T)
    ours, theirs = (
        (output, *torch.autograd.grad(output.square().sum() + output.sum(), inputs))
        for output in (linear(*inputs), F.linear(*inputs))
    )
    for own, expected in zip(ours, theirs, strict=True):
        assert (own - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("dtype", library.FLOATS)
@pytest.mark.parametrize("width", [1, 13, 64, 1000])
def test_each_stand_in_gives_what_its_original_does(each_build, dtype, width):
    x, gain, bias = (t.to(dtype) for t in (9 * random(2, 3, width), *random(2, width)))
    calls = {
        torch.Tensor.add: ((x, x.flip(0)), {}),
        F.gelu: ((x,), {"approximate": "tanh"}),
        F.layer_norm: ((x, (width,), gain, bias, 1e-5), {}),
        F.rms_norm: ((x, (width,), gain, 1e-6), {}),
    }
    for original, stand_in in REPLACEMENTS.items():
        arguments, options = calls[original]
        wide = [a.double() if torch.is_tensor(a) else a for a in arguments]
        expected = original(*wide, **options).to(dtype)
        torch.testing.assert_close(stand_in(*arguments, **options), expected)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def layers(x, weight, count):
    for _ in range(count):
        x = F.rms_norm(x + gemm.multiply(x, weight, None, None), (x.size(1),), weight[0], 1e-6)
    return x


def test_no_result_depends_on_the_threads_or_on_being_replayed(threads):
    x, weight, graph = random(400, 400, seed=1), random(400, 400), CpuGraph()
    threads(1)
    replayed = graph.record(lambda: layers(x, weight, 3))
    expected = replayed.clone(), gemm.multiply(x, weight, None, None)
    for count in (2, 5, 1, 3):
        threads(count)
        for _ in range(3):
            replayed.zero_()
            graph.replay()
            assert replayed.equal(expected[0])
        assert gemm.multiply(x, weight, None, None).equal(expected[1])


def test_python_threads_may_call_kernels_at_once():
    inputs, weight = random(3, 200, 300), random(300, 300)
    expected = [layers(x, weight, 5) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda x: layers(x, weight, 5), inputs), expected))


def test_a_graphs_layers_share_their_memory_and_it_keeps_what_it_reads():
    def recorded(count):
        x, weight, graph = random(4, 32), random(32, 32), CpuGraph()
        return graph, graph.record(lambda: layers(x, weight, count))

    (short, _), (long, result) = recorded(2), recorded(9)
    assert len(long._pool.blocks) == len(short._pool.blocks) and len(long._calls) == 1
    expected, litter = result.clone(), [torch.zeros(32, 32) for _ in range(50)]
    result.zero_()
    long.replay()
    assert result.equal(expected) and not any(map(torch.any, litter))


def test_a_graph_follows_its_inputs_through_views_and_changes_in_place():
    x, weight, store = random(2, 32), gemv.pack(random(32, 32)), torch.zeros(3, 32)

    def step():
        first, second = F.gelu(gemv.multiply(x, weight, None), approximate="tanh").unbind()
        store[1] = first
        return (second + store[1]).mul_(2).sort().values[::2] + x.sum()

    graph = CpuGraph()
    result = graph.record(step)
    x.copy_(random(2, 32, seed=1))
    graph.replay()
    torch.testing.assert_close(result, step(), atol=1e-4, rtol=1e-5)
    with pytest.raises(RuntimeError, match="cannot read a tensor"):
        CpuGraph().record(x.sum().item)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("SNAKELM_NATIVE", "0", "SNAKELM_NATIVE is 0"),
        ("CC", "no-such-compiler", "they need a C compiler"),
        ("CC", "cc -no-such-flag", "cc cannot compile them"),
    ],
)
def test_without_the_kernels_pytorch_does_the_work_and_the_log_says_why(
    rebuilt, monkeypatch, tmp_path, variable, value, reason
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    assert reason in library.native_notice(CPU)
    assert next(iter(available_methods(CPU, torch.float32))) == "linear"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(rebuilt, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert library.why_unavailable() is None


def test_a_short_lived_tensor_is_aligned_as_pytorchs_are():
    for shape in ((3, 5), (7, 301, 577)):
        room = short_lived(torch.zeros(1), shape)
        assert room.shape == shape and room.is_contiguous() and room.data_ptr() % 64 == 0
