"""The polar factor P of M = Ra Rb^T, for two graded factors of unit norm, and the overlap <P, M>."""

from typing import NamedTuple

from torch import Tensor

from ..backends.reference import Backend
from .factor import FAINTEST
from .gap import overlap
from .polar import resolved_polar


class Turn(NamedTuple):
    p: Tensor


def align(backend: Backend, ra: Tensor, rb: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The wide P and overlap, by Newton-Schulz. M has at most that `rank`."""
    m = backend.matmul(ra, rb.mT, ra.dtype)
    p = resolved_polar(backend, m, rank, FAINTEST)
    return p, overlap(p, m)


def residual_operands(
    backend: Backend, ra: Tensor, rb: Tensor, rank: Tensor, p: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What `gap.distance` needs for a small distance. A rational P has too few digits for that."""
    return ra, rb, align(backend, ra, rb, rank)[0] if backend.is_rational else p
