"""The singular values and the polar factor of M, by the library. It reads values, and so waits for a GPU.

The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero. Where that could be
too much, the singular values are computed as such.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tolerances import EIGENSOLVER_NOISE, NEAR, ROOT_BOUND_SPAN, SVD_SPAN, Aim
from .formulas import squared_distance
from .interruptible import interruptible
from .lapack import eigenpairs, times, upper_gram
from .subsets import holds_for_all, only_where


class Singular(NamedTuple):
    """The non-zero part of M = U S V^T."""

    values: Tensor  # rising
    left: Tensor  # U^T; it has no columns if it is not wanted
    total: Tensor

    def reciprocals(self, aim: Aim) -> Tensor:
        """Values below the aim's floor are raised to it, which leaves their directions short."""
        return self.values.maximum(aim.floor * self.values[..., -1:]).reciprocal_()

    def resolves(self, aim: Aim, size: Tensor | float) -> Tensor:
        """Whether U serves the aim, for an M whose factors' norms multiply to `size`."""
        return self.values[..., -1 if _ignores_faint_values(aim) else 0] > SVD_SPAN * size

    def polar(self, m: Tensor, aim: Aim) -> Tensor:
        weighted = self.left.mT * self.reciprocals(aim)[..., None, :]
        if 2 * m.shape[-2] < m.shape[-1] and not aim.is_double:
            return times(times(weighted, self.left), m)
        return times(weighted, times(self.left, m))


def _ignores_faint_values(aim: Aim) -> bool:
    return aim.floor >= aim.last_span


def decomposed(
    m: Tensor, rank: int, aim: Aim, keeps: bool, traces: Tensor | None, pivots: Tensor | None = None
) -> Singular:
    """Of a finite M that is not tall, and has at most this rank. U is made if it `keeps`.

    The total is as accurate as the distance `traces` - 2 total needs, if there is one. M's determinant is
    the product of `pivots`, if they are given.
    """

    def directly(m: Tensor) -> list[Tensor]:
        work = 2 * m.numel() * m.shape[-2]
        if not keeps:
            values = interruptible(torch.linalg.svdvals, work, m)[..., :rank].flip(-1)
            return [values, m[..., :rank, :0], values.sum(-1)]
        _, values, left = interruptible(lambda m: torch.linalg.svd(m.mT, full_matrices=False), work, m)
        return [values[..., :rank].flip(-1), left[..., :rank, :].flip(-2), values[..., :rank].sum(-1)]

    squares, left = eigenpairs(upper_gram(m), keeps)
    if rank < m.shape[-2]:
        squares, left = squares[..., -rank:], left[..., -rank:, :]
    values = squares.clamp_min_(0).sqrt()
    found = Singular(values, left, values.sum(-1))
    verdicts = [] if traces is None else [_keeps_the_distance(found, squares, aim, traces, pivots)]
    if keeps and not _ignores_faint_values(aim):
        verdicts.append(values[..., 0] >= aim.last_span * values[..., -1])
    suffices = verdicts[0] if len(verdicts) == 1 else verdicts[0] & verdicts[1]
    return found if holds_for_all(suffices) else Singular(*only_where(~suffices, found, directly, m))


def _keeps_the_distance(
    found: Singular, squares: Tensor, aim: Aim, traces: Tensor, pivots: Tensor | None
) -> Tensor:
    def doubt(noise: Tensor) -> Tensor:
        # Errors take either sign and mostly cancel, but not where an eigenvalue was clamped to zero.
        doubts = (squares + noise).sqrt_().sub_(found.values)
        total: Tensor = torch.linalg.vector_norm(doubts, dim=-1) + doubts.mul_(squares <= noise).sum(-1)
        return total

    noise, allowed = EIGENSOLVER_NOISE * squares[..., -1:], (aim.value_error / 2) * traces
    tight = allowed
    if aim.root_error:
        # A smaller distance is taken from its residual.
        distance = squared_distance(traces, found.total).maximum(NEAR * traces)
        tight = distance.mul_(traces).sqrt_().mul_(aim.root_error).minimum(allowed)
    suffices = doubt(noise) <= tight
    if pivots is None or holds_for_all(suffices):
        return suffices
    # Cholesky factors grade M, which often keeps even its least eigenvalues to many digits. The determinant
    # is their product, and shows how many.
    least_error = (found.values / pivots).log_().sum(-1, keepdim=True).abs_().mul_(2).expm1_()
    noise = noise.minimum(least_error.mul_(4 * found.values[..., :1]) * found.values)
    has_root_bound = squares[..., 0] >= ROOT_BOUND_SPAN * squares[..., -1]
    return suffices | (doubt(noise) <= tight.where(has_root_bound, allowed))


def polar(m: Tensor, rank: Tensor, aim: Aim, keeps: bool, pivots: Tensor | None = None) -> Sequence[Tensor]:
    """P if it `keeps`, <P, M> and whether they serve the aim, for M made of factors with norms of 1."""

    def of_rank(m: Tensor, pivots: Tensor | None = None) -> list[Tensor]:
        is_tall = m.shape[-2] > m.shape[-1]
        finite = (m.mT if is_tall else m).nan_to_num(0, 0, 0)
        traces = m.new_full((), 2)
        own = decomposed(finite, count, aim, keeps, traces, pivots if count == m.shape[-1] else None)
        is_finite = m.sum((-2, -1)).isfinite()
        if not keeps:
            return [m[..., :0, :0], own.total, is_finite]
        p = own.polar(finite, aim)
        return [(p.mT if is_tall else p).contiguous(), own.total, is_finite & own.resolves(aim, 1)]

    leading, given = m.shape[:-2], [m] if pivots is None else [m, pivots]
    rank = rank.long().clamp(1, min(m.shape[-2:])).expand(leading)
    found: Sequence[Tensor] = (
        m if keeps else m[..., :0, :0],
        m.new_empty(leading),
        m.new_empty(leading, dtype=torch.bool),
    )
    least, most = map(int, rank.aminmax())
    for count in [most] if least == most else rank.unique().tolist():
        found = only_where(rank == count, found, of_rank, *given)
    return found
