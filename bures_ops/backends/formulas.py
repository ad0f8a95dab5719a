"""Formulas that every layer shares. None overflows or divides by zero, and each keeps a NaN."""

import torch
from torch import Tensor


def reciprocal_or_zero(x: Tensor) -> Tensor:
    return torch.where(x < torch.finfo(x.dtype).tiny, 0, x.reciprocal())


def safe_norm(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The Euclidean norm over `dims`, which are kept."""
    peak = x.abs().amax(dims, keepdim=True)
    return peak * torch.linalg.vector_norm(x * reciprocal_or_zero(peak), dim=dims, keepdim=True)


def frobenius(x: Tensor) -> Tensor:
    """|X|_F with shape (..., 1, 1)."""
    return safe_norm(x, (-2, -1))


def inner(x: Tensor, y: Tensor) -> Tensor:
    """<X, Y>, a row at a time, which drifts less than one long sum."""
    return (x * y).sum(-1).sum(-1)


def centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 rows less their mean, and that mean less the first row.

    Taking the first row off first centres equal rows to exactly zero, and loses no digit to a large mean.
    """
    moved = rows - rows[..., :1, :].detach().double()
    offset = moved.mean(-2)
    return moved.sub_(offset[..., None, :]), offset


def mean_less(rows: Tensor, point: Tensor) -> Tensor:
    """The mean of float64 rows less a point near it, with digits that the mean itself would round away."""
    return (rows - point[..., None, :]).mean(-2)


def squared_distance(traces: Tensor, nuclear: Tensor) -> Tensor:
    """The squared Bures distance, from Tr A + Tr B and Tr (A B)^(1/2). Rounding can leave it below zero."""
    return torch.sub(traces, nuclear, alpha=2)
