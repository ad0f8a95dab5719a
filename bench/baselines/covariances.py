"""Rivals of `covariance_distance`, with a hand-written gradient for B. All pairs factor each side once."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import nuclear

Factoriser = Callable[[Tensor], Tensor]


def eigh_factor(a: Tensor, rank: int) -> Tensor:
    """A thin L with L L^T = A, for a singular A whose rank is known."""
    values, vectors = torch.linalg.eigh(a)
    return vectors[..., -rank:] * values[..., None, -rank:].sqrt()


def eigvalsh(a: Tensor, b: Tensor, factorise: Factoriser = torch.linalg.cholesky) -> Tensor:
    factor = factorise(a)
    return _distance(a, b, factor, nuclear.by_eigh(factor.mT @ b.detach() @ factor, b.requires_grad))


def svdvals(a: Tensor, b: Tensor, factorise: Factoriser = torch.linalg.cholesky) -> Tensor:
    factor = factorise(a)
    return _distance(a, b, factor, nuclear.by_svd(factor.mT @ factorise(b.detach()), b.requires_grad))


def _distance(a: Tensor, b: Tensor, factor: Tensor, root: nuclear.RootTrace) -> Tensor:
    gradient = None if root.half is None else _identity_less(nuclear.transport(factor, root.half))
    return nuclear.with_gradient(b, nuclear.trace(a) + nuclear.trace(b.detach()) - 2 * root.value, gradient)


def _identity_less(matrix: Tensor) -> Tensor:
    matrix.neg_().diagonal(dim1=-2, dim2=-1).add_(1)
    return matrix


def closed_form(a: Tensor, b: Tensor) -> Tensor:
    """At 2 x 2, the trace of the root is sqrt(Tr A B + 2 sqrt(det A det B))."""
    (p, q, _, r), (u, v, _, w) = a.flatten(-2).unbind(-1), b.detach().flatten(-2).unbind(-1)
    b_determinant = u * w - v * v
    both = ((p * r - q * q) * b_determinant).sqrt()
    root = (p * u + r * w + 2 * (q * v + both)).sqrt()
    gradient = None
    if b.requires_grad:
        ratio = both / b_determinant
        corner = (ratio * v - q) / root
        entries = [1 - (p + ratio * w) / root, corner, corner, 1 - (r + ratio * u) / root]
        gradient = torch.stack(entries, -1).unflatten(-1, (2, 2))
    return nuclear.with_gradient(b, p + r + u + w - 2 * root, gradient)
