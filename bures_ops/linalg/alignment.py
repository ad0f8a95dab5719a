"""The polar factor P of M = Ra Rb^T, for two graded factors of unit norm, and the overlap <P, M>.

Grading spares the iteration the condition of either factor, but not of both: where they are thin in
different directions, the steps mix entries of different sizes. So float32 serves while one is not too thin.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference import Backend
from .factor import FAINTEST, shortest_row
from .gap import overlap
from .polar import iteration_dtype, resolved_polar

# A float32 P is right to about 1e-3 while a factor has no row shorter than this.
SHORTEST_FLOAT32_ROW = 1e-4


class Turn(NamedTuple):
    p: Tensor


def align(backend: Backend, ra: Tensor, rb: Tensor, rank: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """P, at least as precise as `dtype`, and the wide overlap. M has at most that `rank`."""
    wide, kept = ra.dtype, iteration_dtype(backend, dtype, ra.dtype)

    def iterated(precision: torch.dtype, ra: Tensor, rb: Tensor, rank: Tensor) -> list[Tensor]:
        m = backend.matmul(ra, rb.mT, precision)
        p = resolved_polar(backend, m, rank, FAINTEST)
        return [p.to(kept), overlap(p, m, wide)]

    if kept == wide:
        return iterated(wide, ra, rb, rank)
    thin = shortest_row(ra).maximum(shortest_row(rb)) < SHORTEST_FLOAT32_ROW
    found: Sequence[Tensor] = [
        ra.new_empty((*ra.shape[:-1], rb.shape[-2]), dtype=kept),
        ra.new_empty(rank.shape),
    ]
    for chosen, precision in ((~thin, kept), (thin, wide)):
        found = backend.amend(chosen, found, functools.partial(iterated, precision), ra, rb, rank)
    return found
