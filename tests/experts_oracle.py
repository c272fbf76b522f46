"""Sorting, the grouped matmuls and combining, against picking each token's weights out."""

import torch

from snakelm.kernels.grouped import grouped_linear
from snakelm.kernels.permutation import Permutation, count_choices

TOKENS, EXPERTS = 37, 5
ROUTINGS = {
    "uneven": lambda noise: noise.topk(2).indices,
    "one idle": lambda noise: noise.index_fill(1, torch.tensor([2]), -9).topk(3).indices,
    "all to the last": lambda noise: torch.full((TOKENS, 1), EXPERTS - 1),
}


def assert_like_each_token(kind, routing, dtype, device):
    random = torch.Generator().manual_seed(0)
    chosen = ROUTINGS[routing](torch.randn(TOKENS, EXPERTS, generator=random)).to(device)
    x, weights, gradient = (
        torch.randn(shape, generator=random).to(device, dtype)
        for shape in ((TOKENS, 32), (EXPERTS, 24, 32), (TOKENS, 24))
    )
    shares = torch.rand(chosen.shape, generator=random).to(device)

    def ours(x, weights, shares):
        permutation, groups = Permutation.sorting(chosen), kind(count_choices(chosen, EXPERTS))
        rows = grouped_linear(permutation.dispatch(x), groups, weights.unbind())
        return permutation.combine(rows, shares)

    def textbook(x, weights, shares):
        return torch.einsum("ti,tkoi,tk->to", x, weights[chosen], shares)

    results = []
    for function, cast in ((ours, torch.clone), (textbook, torch.Tensor.double)):
        inputs = [cast(each).requires_grad_() for each in (x, weights, shares)]
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output, inputs, cast(gradient))])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()
    idle = count_choices(chosen, EXPERTS) == 0
    assert not results[0][2][idle].any()
