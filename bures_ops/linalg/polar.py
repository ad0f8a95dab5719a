"""The polar factor, iterated until the rank is resolved.

A schedule takes the singular values above its floor to 1, and multiplies those below by about one over the
floor. So |P|_F^2 counts the values that are resolved, and another round on P itself goes that much deeper.
This reaches far below the dtype's rounding when M is graded, with rows and columns that fall in size: each
entry of a product is then a sum of terms of its own size, and keeps its own digits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.interruptible import qr
from ..backends.operands import Schedule, wide_dtype
from ..backends.reference import Backend
from .schedule import polar_rounds

# How far rounding can move one resolved singular value's square from 1.
ROUNDING = {torch.float32: 5e-7, torch.float64: 1e-13}


def iteration_dtype(backend: Backend, dtype: torch.dtype, wide: torch.dtype) -> torch.dtype:
    """What a graded matrix is iterated in, for a result of `dtype`."""
    return dtype if backend.grades_float32 else wide


def resolved_polar(backend: Backend, m: Tensor, rank: Tensor, floor: float) -> Tensor:
    """The polar factor of M, whose rank is at most `rank`. No round begins below `floor` of its norm."""
    return _rounds(backend, m, rank, polar_rounds(m.dtype, floor))


def shortened_polar(backend: Backend, m: Tensor, rank: Tensor, floor: float) -> Tensor:
    """The same, for an M with one long side: with M = Q R, only the small square R is iterated."""
    is_tall = m.shape[-2] >= m.shape[-1]
    q, r = qr(m if is_tall else m.mT)
    p = resolved_polar(backend, r.contiguous(), rank, floor)
    return backend.matmul(q, p, m.dtype) if is_tall else backend.matmul(p.mT, q.mT, m.dtype)


def unresolved(p: Tensor, rank: Tensor) -> Tensor:
    """Whether fewer than `rank` singular values of P have reached 1. False for NaN."""
    # A row at a time, since a long float32 sum would drift by more than is looked for.
    count = torch.linalg.vector_norm(p, dim=-1).to(wide_dtype(p.device)).square().sum(-1)
    return count / (1 - ROUNDING[p.dtype]) < rank


def _rounds(backend: Backend, m: Tensor, rank: Tensor, schedules: Sequence[Schedule]) -> Tensor:
    p = backend.polar(m, schedules[0])
    if len(schedules) == 1:
        return p

    def go_on(p: Tensor, rank: Tensor) -> list[Tensor]:
        return [_rounds(backend, p, rank, schedules[1:])]

    return backend.amend(unresolved(p, rank), [p], go_on, p, rank)[0]
