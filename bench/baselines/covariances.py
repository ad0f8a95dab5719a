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


def cut_factor(a: Tensor, rtol: float) -> Tensor:
    """The same for an unknown rank. One matrix sheds its variables with no variance first."""
    if a.dim() > 2:
        values, vectors = torch.linalg.eigh(a)
        return vectors * values.where(values > rtol * values[..., -1:], 0).sqrt()[..., None, :]
    live = a.diagonal() > 0
    values, vectors = torch.linalg.eigh(a[live][:, live])
    kept = values > rtol * values[-1]
    return a.new_zeros(len(a), int(kept.sum())).index_put_((live,), vectors[:, kept] * values[kept].sqrt())


def eigvalsh(a: Tensor, b: Tensor, factorise: Factoriser = torch.linalg.cholesky) -> Tensor:
    factor = factorise(a)
    return _distance(a, b, factor, nuclear.by_eigh(factor.mT @ b.detach() @ factor, b.requires_grad))


def svdvals(a: Tensor, b: Tensor, factorise: Factoriser = torch.linalg.cholesky) -> Tensor:
    factor = factorise(a)
    return _distance(a, b, factor, nuclear.by_svd(factor.mT @ factorise(b.detach()), b.requires_grad))


def polar(a: Tensor, b: Tensor) -> Tensor:
    """The map from B to A is La U Lb^-1, for the polar factor U of La^T Lb."""
    first, second = torch.linalg.cholesky(a), torch.linalg.cholesky(b.detach())
    norm, turn = nuclear.by_polar(first.mT @ second)
    transport = torch.linalg.solve_triangular(second, first @ turn, upper=False, left=False)
    value = nuclear.trace(a) + nuclear.trace(b.detach()) - 2 * norm
    return nuclear.with_gradient(b, value, _identity_less(transport))


def table(a: Tensor, factorise: Factoriser, by_svd: bool) -> Tensor:
    """The values of all pairs of one stack, each taken once."""
    factors, traces = factorise(a), nuclear.trace(a)
    i, j = torch.triu_indices(len(a), len(a), 1, device=a.device)
    m = factors[i].mT @ factors[j]
    root = nuclear.by_svd(m, False) if by_svd else nuclear.by_eigh(m @ m.mT, False)
    half = a.new_zeros(len(a), len(a)).index_put_((i, j), traces[i] + traces[j] - 2 * root.value)
    return half + half.mT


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
