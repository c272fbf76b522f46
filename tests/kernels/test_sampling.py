"""Choosing tokens, against the distributions that transformers draws from."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from snakelm.kernels.sampling import NO_TOKEN, Choice, plain_sample, sample

WAYS = [sample, plain_sample]


def seeds(count):
    return torch.randint(2**32, (count,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (4, 1.0), (0, 0.8), (5, 0.7), (99, 0.01)])
def test_samples_have_the_distribution_that_transformers_draws_from(way, top_k, top_p):
    logits = torch.tensor([[0.5, 2.0, -1.0, 1.0, 0.0, 1.5, -0.5, 0.8]])
    scores = TemperatureLogitsWarper(1.3)(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 8)(None, scores))
    expected = scores.softmax(-1)[0]

    choices = [Choice(1.3, top_k, top_p, seed) for seed in seeds(10_000)]
    shares = way(logits.expand(len(choices), -1), choices).long().bincount(minlength=8) / 10_000
    torch.testing.assert_close(shares, expected, atol=0.02, rtol=0)
    assert torch.equal(shares > 0, expected > 0)


def test_a_long_tail_gets_its_share():
    logits = torch.zeros(1, 20_000)
    logits[0, 7] = torch.tensor(19_999.0).log()
    tokens = sample(logits.expand(4000, -1), [Choice(1.0, seed=seed) for seed in seeds(4000)])
    assert (tokens == 7).float().mean() == pytest.approx(0.5, abs=0.03)
    assert tokens[tokens != 7].mean() == pytest.approx(10_000, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "tied"])
def test_c_and_pytorch_draw_the_same_with_each_row_its_own_settings(each_build, dtype):
    logits = torch.randn(600, 1003, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    logits[::7, 100:] = -torch.inf
    cuts = [(0, 1.0), (1, 1.0), (40, 1.0), (500, 0.9), (0, 0.5), (5000, 1e-9)]
    temperatures = [0.0, 1e-50, 0.3, 1.0, 7.0]
    for used in (cuts, cuts[:3]):
        choices = [
            Choice(temperatures[n % 5], *used[n % len(used)], seed)
            for n, seed in enumerate(seeds(600))
        ]
        assert torch.equal(sample(logits, choices), plain_sample(logits, choices))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("choice", [Choice(), Choice(1.0, 3, 0.9)])
def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other(way, choice):
    logits = torch.zeros(4, 21)
    logits[0, 3], logits[1, 20], logits[2], logits[3, 20] = torch.nan, torch.inf, -torch.inf, 99
    assert way(logits, [choice] * 4).tolist() == [NO_TOKEN] * 3 + [20]
