"""The squared Bures distance from C = past + Z^T Z to a fixed R^T R, and its gradient for the new rows Z.

With C = L^T L, Z = Q L and P the polar factor of L R^T, that gradient is 2 (Z - Q P R). Only Z's few rows
pass through L's inverse and P, so the d x d gradient for C is never formed.
"""

import functools

import torch
from torch import Tensor

from ..backends.operands import Cutoff, Factor
from ..backends.reference import Backend
from . import gap
from .aims import measuring
from .alignment import align, residual_operands
from .covariance import Factored
from .factor import FAINTEST
from .symmetric import diagonal

# Below this share of its variance, what remains of a variable is the rounding of float64 sums.
CUTOFF = Cutoff(1e-13, FAINTEST)
# Pivoted factors grade L R^T, so one round usually resolves singular values this far apart.
BOLD_SPAN = 1e-13
# By the features' dtype: how far the squared lengths of that round's P may be from 1, all together.
STRETCH = {torch.float32: 1e-2, torch.float64: 1e-4}


def distance_and_slope(
    backend: Backend, rows: Tensor, past: Tensor, fixed: Factor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The distance, its gradient and C. All are wide, and as accurate as features of `dtype` need."""
    wide = rows.dtype
    covariance = backend.matmul(rows.mT, rows, wide).add_(past)
    a, b = Factored.of(covariance, backend.cholesky(covariance, CUTOFF)), Factored.of(fixed.r, fixed)
    rank = a.factor.rank.minimum(b.factor.rank)
    p, overlap = _turn(backend, a, b, dtype) if backend.is_rational else align(backend, a.r, b.r, rank)
    nan_if_spoilt = 0 * diagonal(covariance).sum(-1)
    value = gap.distance(
        backend,
        gap.Terms(a.size, b.size, overlap, nan_if_spoilt),
        gap.trust_of(dtype, wide, not backend.is_rational),
        (covariance, fixed.r[..., :0]),  # of two shapes, since C and R cannot be compared for equality
        functools.partial(residual_operands, backend),
        *(a.r, b.r, rank, p),
    )
    aligned = backend.matmul(backend.matmul(_coordinates(rows, a.factor), p, wide), b.r, wide)
    ratio = torch.where(a.size > 0, b.size / a.size, 0)[..., None, None]
    return value, 2 * rows.addcmul(aligned, ratio, value=-1), covariance


def _turn(backend: Backend, a: Factored, b: Factored, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    aim = measuring(dtype, FAINTEST)

    def carefully(ra: Tensor, pivots_a: Tensor, rb: Tensor, pivots_b: Tensor) -> tuple[Tensor, Tensor]:
        return backend.meet(Factor(ra, pivots_a), Factor(rb, pivots_b), aim, True)

    def stretch(squares: Tensor, side: Factored) -> Tensor:
        return ((squares - 1).abs() * (side.pivots >= 0)).sum(-1)

    p, overlap = backend.meet(a.factor, b.factor, aim._replace(last_span=BOLD_SPAN), True)
    # Along the side of lower rank, a polar factor has orthonormal rows or columns.
    squares = p.square()
    error = torch.where(
        a.factor.rank < b.factor.rank, stretch(squares.sum(-1), a), stretch(squares.sum(-2), b)
    )
    p, overlap = backend.amend(error > STRETCH[dtype], (p, overlap), carefully, *a.factor, *b.factor)
    return p, overlap


def _coordinates(rows: Tensor, factor: Factor) -> Tensor:
    """The Q with Q R = rows, for rows in the range of R. It is zero past the rank."""
    live, order = factor.pivots >= 0, factor.pivots.clamp_min(0).long()[..., None, :]
    triangle, picked = (t.gather(-1, order.expand_as(t)).mul_(live[..., None, :]) for t in (factor.r, rows))
    diagonal(triangle).add_(~live)
    solved: Tensor = torch.linalg.solve_triangular(triangle, picked, upper=True, left=False)
    return solved.contiguous()
