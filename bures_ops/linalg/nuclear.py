"""The sum of a large matrix's singular values, by LAPACK. It reads values on the host, so it is for a CPU."""

import math

import torch
from torch import Tensor

from ..backends.interruptible import interruptible
from ..backends.operands import Polar
from ..backends.reference import Backend
from ..tolerances import EIGENSOLVER_NOISE, NEAR, ROOT_BOUND_SPAN, ROOT_ERROR, VALUE_ERROR
from .covariance import Factored
from .route import Task


def by_eigenvalues(task: Task, x: Factored, y: Factored) -> Polar | None:
    """|M|_* for M = Rx Ry^T, as accurately as the distance needs it. It hands on a call that needs P."""
    if task.options.keeps:
        return None
    backend, a, b = task.backend, x.size, y.size
    weights = (2 * a * b / (a * a + b * b)).nan_to_num(0).flatten().tolist()

    def live_rows(side: Factored) -> list[Tensor]:
        stack, ranks = side.r.reshape(-1, *side.r.shape[-2:]), side.factor.rank.flatten().tolist()
        return [r[: max(rank, 1)] for r, rank in zip(stack, ranks, strict=True)]

    norms = [
        _nuclear_norm(backend, backend.matmul(rx, ry.mT, a.dtype), weight, x.values.dtype)
        for rx, ry, weight in zip(live_rows(x), live_rows(y), weights, strict=True)
    ]
    return Polar(a.new_empty(*a.shape, 0, 0), a.new_tensor(norms).view(a.shape), is_iterated=False)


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
    noise = EIGENSOLVER_NOISE * squares[-1]
    squares = squares.clamp_min(0)
    total = float(squares.sqrt().sum())
    share, allowed = 1 - weight * peak * total, VALUE_ERROR[dtype]
    # A small distance is taken from its residual, and a root is held to its bound up to a condition of 1e6.
    if share >= NEAR / 2 and not (rows == columns and squares[0] < ROOT_BOUND_SPAN * squares[-1]):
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
