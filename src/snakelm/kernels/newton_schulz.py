"""Muon's orthogonalisation: Keller Jordan's quintic Newton-Schulz iteration."""

import torch
from torch import Tensor

from snakelm.kernels import NEWTON_SCHULZ_STEPS
from snakelm.kernels.native import gemm

# Chosen for a steep start, not to converge: singular values end between about 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor, epsilon: float) -> Tensor:
    """Each of [batch, rows, columns], with its singular values brought near 1."""
    if matrices.size(1) > matrices.size(2):  # then the Gram matrix is the smaller one
        return orthogonalize(matrices.mT, epsilon).mT
    (a, b, c), norms = COEFFICIENTS, torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp(min=epsilon)
    if gemm.supports(x[0], x[0].T):
        return _iterate_in_c(x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, gram, x, beta=a)
    return x


def _iterate_in_c(x: Tensor) -> Tensor:
    """It overwrites `x`, and holds no more at once than PyTorch's way does."""
    (a, b, c), (count, rows, _) = COEFFICIENTS, x.shape
    results = x.new_empty(x.shape)
    gram, factor = x.new_empty(2, count, rows, rows)
    for own, result, own_gram, own_factor in zip(x, results, gram, factor, strict=True):
        for _ in range(NEWTON_SCHULZ_STEPS):
            gemm.multiply(own, own.T, None, own_gram)
            gemm.multiply(own_gram, own_gram, None, own_factor).mul_(c).add_(own_gram, alpha=b)
            own_factor.diagonal().add_(a)
            own.copy_(gemm.multiply(own_factor, own, None, result))
    return x


def plain_orthogonalize(matrix: Tensor, epsilon: float) -> Tensor:
    """The reference, for one matrix: the same polynomial on its singular values, in fp64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values, (a, b, c) = values / values.norm().clamp(min=epsilon), COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).to(matrix.dtype)
