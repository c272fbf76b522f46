"""experts.c, against picking each token's weights out in fp64."""

import pytest
import torch

from snakelm.kernels.elementwise import plain_swiglu
from snakelm.kernels.native import gemv
from snakelm.kernels.native.experts import PackedExperts, Routing
from snakelm.kernels.quantized import default_groups, quantize


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


class Mixture:
    def __init__(self, count, per_token, width, units, dtype=torch.float32, bits=None):
        self.router, self.per_token, self.routing = random(count, width) / 4, per_token, Routing()
        self.exact, packed = [], []
        for shape in ((2 * units, width), (width, units)):
            held = list((random(count, *shape, seed=1) / shape[1] ** 0.5).to(dtype))
            if bits:
                held = [quantize(each, bits, default_groups(shape[1], bits)) for each in held]
            floats = [each.dequantize(torch.float32) for each in held] if bits else held
            self.exact.append(torch.stack(floats).double())
            packed.append([*map(gemv.pack, held)])
        self.ours = PackedExperts(gemv.pack(self.router), *packed, per_token, False, self.routing)

    def textbook(self, x):
        x, (ups, downs) = x.double(), self.exact
        shares, chosen = (x @ self.router.double().T).softmax(-1).topk(self.per_token)
        units = plain_swiglu(torch.einsum("ti,tkoi->tko", x, ups[chosen]))
        return torch.einsum("tku,tkou,tk->to", units, downs[chosen], shares)


@pytest.mark.parametrize(
    ("dtype", "bits", "bound"),
    [
        (torch.float32, None, 2e-6),
        (torch.float16, None, 5e-4),
        (torch.bfloat16, None, 4e-3),
        (torch.float32, 8, 1e-4),
        (torch.float32, 4, 1e-4),
    ],
)
@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [(1, (8, 2, 320, 96)), (450, (3, 2, 21, 5)), (40, (70, 9, 8, 1)), (5, (1, 1, 16, 16))],
    ids=["one token", "several blocks an expert", "many small experts", "one expert"],
)
def test_each_token_gets_the_weighted_sum_of_its_experts(
    each_build, tokens, sizes, dtype, bits, bound
):
    mixture, x = Mixture(*sizes, dtype, bits), random(tokens, sizes[2], seed=2).to(dtype)
    expected = mixture.textbook(x)
    assert (mixture.ours(x) - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize("bits", [None, 4])
def test_a_tokens_bits_depend_neither_on_the_others_nor_on_the_threads(bits):
    mixture, x = Mixture(6, 3, 160, 96, bits=bits), random(420, 160)
    x[7] = torch.nan
    together, before = mixture.ours(x), torch.get_num_threads()
    assert together.isnan().any(1).nonzero().tolist() == [[7]] and together[7].isnan().all()
    try:
        for threads, rows in ((1, slice(8, None)), (3, slice(8, 30)), (2, slice(419, None))):
            torch.set_num_threads(threads)
            assert mixture.ours(x[rows]).equal(together[rows])
    finally:
        torch.set_num_threads(before)


def test_an_expert_may_get_all_tokens():
    mixture, x = Mixture(4, 1, 16, 8), random(1, 16).expand(400, 16)
    torch.testing.assert_close(mixture.ours(x), mixture.textbook(x).float())
    assert mixture.routing.bytes_read == 4 * 16 * (16 + 8)
