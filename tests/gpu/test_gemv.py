"""The kernel in CUDA and HIP, through its wrapper. Without a device it runs on CPU threads."""

import unittest
from contextlib import nullcontext
from itertools import product
from unittest.mock import patch

import torch
import torch.nn.functional as F
from gpu import shim
from gpu.on_device import DEVICE, KIND, Case

from snakelm.infer.graph import record
from snakelm.kernels.gpu import gemv
from snakelm.kernels.linear import METHODS, available_methods
from snakelm.kernels.quantized import Quantized, quantize

NAMES = {16: "gemv", 8: "int8-gemv", 4: "int4-gemv"}
# On a CPU, fp16 takes a Z100's path, and bf16 that of the others. A device takes its own.
WAYS = ((torch.float16, "gfx906"), (torch.bfloat16, "sm_90"))
# (rows, width, outputs, group size): less than a block; ragged ends; GLM-130B's widths at TP 8.
SHAPES = [(1, 32, 1, 32), (2, 96, 13, 32), (3, 4160, 9, 64), (7, 1536, 17, 1536)]
SHAPES += [(1, 12288, 8, 12288), (8, 4096, 3, 128)]
if KIND == "cuda":
    SHAPES += [(m, 12288, 4608, 12288) for m in (1, 5)] + [
        (1, 1536, 12288, 32),
        (4, 768, 50257, 64),
    ]


def random(*shape, dtype):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return noise.to(DEVICE, dtype)


def weight_of(outputs, width, dtype, bits, group_size):
    """As a method takes it, and in fp64."""
    weight = random(outputs, width, dtype=dtype) / width**0.5
    if bits == 16:
        return weight, weight.double()
    weight = quantize(weight, bits, width // group_size)
    return weight, weight.dequantize(torch.float64)


def launched(method, x, weight, bias=None):
    """Its result, which must not come from the plain way."""
    with patch.object(gemv, "multiply", wraps=gemv.multiply) as kernel:
        result = method.multiply(x, weight, bias)
    assert kernel.called
    return result


def assert_rounded_once(found, x, exact, bias=None):
    expected = F.linear(x.double(), exact, None if bias is None else bias.double())
    assert found.dtype == x.dtype
    half_a_step = torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(found.double(), expected, rtol=half_a_step, atol=1e-5)


class Gemv(Case):
    is_slow = True

    def for_each_kernel(self, check):
        for (dtype, architecture), (bits, name) in product(WAYS, NAMES.items()):
            device = shim.running_on(shim.toolkit(architecture)) if KIND == "cpu" else nullcontext()
            with self.subTest(name, dtype=str(dtype)), device:
                assert name in available_methods(DEVICE, dtype, METHODS[name].bits, [name])
                check(METHODS[name], dtype, bits)

    def test_it_gives_the_matmul_in_fp64_rounded_once(self):
        def check(method, dtype, bits):
            for number, (rows, width, outputs, group_size) in enumerate(SHAPES):
                weight, exact = weight_of(outputs, width, dtype, bits, group_size)
                x = random(1, rows, width, dtype=dtype)
                bias = random(outputs, dtype=dtype) if number % 2 else None
                assert method.takes(weight, dtype)
                found = launched(method, x, method.prepare(weight), bias)
                assert_rounded_once(found, x, exact, bias)

        self.for_each_kernel(check)

    def test_every_integer_is_read_at_every_place_with_scales_of_either_type_and_sign(self):
        def check(method, dtype, bits):
            if bits == 16:
                return
            count = 2**bits
            values = (torch.arange(count)[:, None] + 7 * torch.arange(32)) % count - count // 2
            scales = torch.tensor([[1], [-2]]).repeat(count // 2, 1)
            expected = (values * scales).T
            scales = scales.to(dtype if dtype == torch.float16 else torch.float32)
            weight = Quantized(values.to(DEVICE, torch.int8), scales.to(DEVICE), bits)
            picks = torch.eye(32, dtype=dtype, device=DEVICE)[: 128 // bits].split(16)
            found = torch.cat([launched(method, x, method.prepare(weight)) for x in picks])
            assert torch.equal(found.cpu().long(), expected[: len(found)])

        self.for_each_kernel(check)

    def test_a_rows_result_does_not_depend_on_the_other_rows_or_on_its_place_in_memory(self):
        def check(method, dtype, bits):
            weight = method.prepare(weight_of(11, 1024, dtype, bits, 64)[0])
            x = random(gemv.MOST_ROWS[bits], 1027, dtype=dtype)[:, 3:]
            x[-1, 0] = torch.nan
            together = launched(method, x, weight)
            assert together[-1].isnan().all() and not together[:-1].isnan().any()
            for rows in (slice(0, 1), slice(1, 3), slice(2, 7)):
                assert torch.equal(launched(method, x[rows], weight), together[rows])

        self.for_each_kernel(check)

    def test_many_rows_and_odd_widths_go_the_plain_way_from_the_same_weight(self):
        def check(method, dtype, bits):
            for rows, width, group_size in ((17, 64, 32), (1, 35, 35), (2, 36, 12)):
                weight, exact = weight_of(5, width, dtype, bits, group_size)
                assert method.takes(weight, dtype) == (width == 64)
                x, bias = random(rows, width, dtype=dtype), random(5, dtype=dtype)
                expected = F.linear(x.double(), exact, bias.double())
                error = method.multiply(x, method.prepare(weight), bias) - expected
                assert error.norm() <= torch.finfo(dtype).eps * expected.norm()

        self.for_each_kernel(check)

    @unittest.skipUnless(KIND == "cuda", "only a device has streams")
    def test_a_graph_captures_it(self):
        def check(method, dtype, bits):
            weight, exact = weight_of(40, 256, dtype, bits, 64)
            x, prepared = random(3, 256, dtype=dtype), method.prepare(weight)
            replay, found = record(lambda: launched(method, x, prepared), DEVICE)
            assert isinstance(getattr(replay, "__self__", None), torch.cuda.CUDAGraph)
            x.neg_()
            replay()
            assert_rounded_once(found, x, exact)

        self.for_each_kernel(check)
