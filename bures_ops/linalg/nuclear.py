"""The sum of a large matrix's singular values, by LAPACK. It reads values on the host, so it is for a CPU."""

import math

import torch
from torch import Tensor

from ..backends.interruptible import interruptible
from ..backends.operands import Factor
from ..backends.reference import Backend
from .aims import ROOT_ERROR, VALUE_ERROR
from .gap import TRUST

# What the eigensolver itself may add to an eigenvalue, relative to the largest.
SOLVER_NOISE = 8 * torch.finfo(torch.float64).eps


def nuclear_norms(backend: Backend, x: Factor, y: Factor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """|M|_* for M = Rx Ry^T, as accurately as a^2 + b^2 - 2 a b |M|_* needs it for input of `dtype`."""
    weights = (2 * a * b / (a * a + b * b)).nan_to_num(0).flatten().tolist()

    def live_rows(factor: Factor) -> list[Tensor]:
        stack, ranks = factor.r.reshape(-1, *factor.r.shape[-2:]), factor.rank.flatten().tolist()
        return [r[: max(rank, 1)] for r, rank in zip(stack, ranks, strict=True)]

    norms = [
        _nuclear_norm(backend, backend.matmul(rx, ry.mT, a.dtype), weight, dtype)
        for rx, ry, weight in zip(live_rows(x), live_rows(y), weights, strict=True)
    ]
    return a.new_tensor(norms).view(a.shape)


def _nuclear_norm(backend: Backend, m: Tensor, weight: float, dtype: torch.dtype) -> float:
    """The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero.

    Where that could be too much, the singular values are computed as such.
    """
    peak = float(torch.maximum(m.amax(), -m.amin()))
    if not 0 < peak < math.inf:
        return peak
    (rows, columns), m = m.shape, m / peak
    short, work = m if rows <= columns else m.mT, rows * columns * min(rows, columns)
    squares = interruptible(torch.linalg.eigvalsh, work, backend.matmul(short, short.mT, m.dtype))
    noise = SOLVER_NOISE * squares[-1]
    squares = squares.clamp_min(0)
    total = float(squares.sqrt().sum())
    share, allowed = 1 - weight * peak * total, VALUE_ERROR[dtype]
    # A small distance is taken from its residual, and a root is held to its bound up to a condition of 1e6.
    if share >= TRUST[m.dtype].near / 2 and not (rows == columns and squares[0] < 1e-13 * squares[-1]):
        allowed = min(allowed, 2 * ROOT_ERROR[dtype] * math.sqrt(share))

    def suffices(noise: Tensor) -> bool:
        # Errors take either sign and mostly cancel, but not where an eigenvalue was clamped to zero.
        doubts = (squares + noise).sqrt() - squares.sqrt()
        return weight * peak * float(doubts.norm() + (doubts * (squares <= noise)).sum()) <= allowed

    if suffices(noise):
        return peak * total
    if rows == columns and squares[0] > 0:
        # Pivoted factors grade M, which usually keeps even its least eigenvalues to many digits. The
        # determinant is their product, and shows how many.
        logarithm = interruptible(torch.linalg.slogdet, work // 4, m)[1]
        least_error = (squares.log().sum() - 2 * logarithm).abs().expm1() * squares[0].sqrt()
        if suffices(torch.minimum(noise, 4 * least_error * squares.sqrt())):
            return peak * total
    return peak * float(interruptible(torch.linalg.svdvals, 2 * work, m).sum())
