"""The matmuls of inference in C, their look-ups, and candidate pruning."""

import pytest
import torch
import torch.nn.functional as F

from snakelm.kernels.native import gemv, library
from snakelm.kernels.quantized import Quantized, quantize

each_dtype = pytest.mark.parametrize("dtype", library.FLOATS)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


def held_and_exact(weight, bits, groups):
    if not bits:
        return weight, weight.double()
    held = quantize(weight, bits, groups)
    held = Quantized(held.values, held.scales.to(weight.dtype), bits)  # files have any dtype
    return held, held.dequantize(torch.float64)


@each_dtype
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_row_gets_the_same_right_result_among_any_number_of_rows(each_build, bits, dtype):
    for outputs, inputs, groups in ((1, 7, 1), (29, 60, 5), (301, 256, 8), (40, 1100, 2)):
        weight, bias = (random(outputs, inputs) / inputs**0.5).to(dtype), random(outputs).to(dtype)
        held, exact = held_and_exact(weight, bits, groups)
        packed, x = gemv.pack(held), random(200, inputs).to(dtype)
        found = gemv.multiply(x, packed, bias, torch.float32)
        # Beside integers, x is rounded to 16 bits.
        half_steps = x.double().abs().unflatten(1, (groups, -1)).amax(2) / 65534
        rounding = half_steps @ exact.abs().unflatten(1, (groups, -1)).sum(2).T if bits else 0
        assert ((found - F.linear(x.double(), exact, bias.double())).abs() <= 1e-5 + rounding).all()
        for rows in range(27):
            assert torch.equal(gemv.multiply(x[:rows], packed, bias), found[:rows].to(dtype))


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_integers_do_not_overflow_in_a_long_row(each_build, bits):
    lowest, width = -(2 ** (bits - 1)), 12288
    weight = Quantized(torch.full((3, width), lowest, dtype=torch.int8), torch.ones(3, 1), bits)
    found = gemv.multiply(torch.ones(2, width), gemv.pack(weight), None)
    torch.testing.assert_close(found, torch.full((2, 3), 1.0 * lowest * width))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_the_input_hides_no_overflow(value):
    x = random(3, 64)
    x[1, 40], x[2] = value, 0
    found = gemv.multiply(x, gemv.pack(quantize(random(20, 64), 8, 2)), None)
    assert found[0].isfinite().all() and found[1].isnan().all() and not found[2].any()


def test_an_input_of_another_width_is_refused():
    with pytest.raises(ValueError, match="does not fit 64 columns"):
        gemv.multiply(random(1, 65), gemv.pack(random(20, 64)), None)


@each_dtype
@pytest.mark.parametrize("bits", [None, 8])
def test_rows_are_looked_up_in_a_packed_table(each_build, bits, dtype):
    held, exact = held_and_exact(random(50, 100).to(dtype), bits, 5)
    table, ids = gemv.pack(held), torch.tensor([[49, 0, 17], [16, 15, 49]]).T
    assert torch.equal(gemv.look_up(ids, table, dtype), exact.float()[ids].to(dtype))
    assert gemv.look_up(torch.tensor([-1, 50]), table, dtype).isnan().all()
    if bits:
        assert torch.equal(held.look_up(ids, dtype), gemv.look_up(ids, table, dtype))


@each_dtype
def test_pruning_finds_the_largest_logit_among_rows_that_int8_cannot_tell_apart(each_build, dtype):
    table = random(1000, 60)
    table[::10] = table[0] + 1e-3 * random(100, 60)
    table[7] = 9 * table[0]  # it would win, but is excluded
    packed = gemv.pack(table.to(dtype))
    pruner = gemv.PrunedLogits(packed.values, [7])
    for seed in range(20):
        x = (table[0] * (seed % 2) + random(3, 60, seed=seed)).to(dtype)
        pruned, exact = pruner(x)[:, :1000], gemv.multiply(x, packed, None)
        pruned[:, 7] = exact[:, 7] = -torch.inf
        assert all(map(torch.equal, pruned.max(1), exact.max(1)))
        assert pruned.isfinite().float().mean() < 0.15


def test_the_zeros_that_fill_a_panel_do_not_outdo_negative_logits():
    packed, x = gemv.pack(random(20, 32).abs()), -torch.ones(1, 32)
    pruned = gemv.PrunedLogits(packed.values, [])(x)[:, :20]
    assert pruned.max() == gemv.multiply(x, packed, None).max() < 0


@pytest.mark.parametrize("spoiled", ["table", "input"])
def test_pruning_passes_a_nan_on(spoiled):
    tensors = {"table": random(100, 32), "input": random(1, 32)}
    tensors[spoiled][-1, 5] = torch.nan
    pruner = gemv.PrunedLogits(gemv.pack(tensors["table"]).values, [])
    assert pruner(tensors["input"]).isnan().any()
