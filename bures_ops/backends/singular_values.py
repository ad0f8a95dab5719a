"""The singular values and the polar factor of M, by the library. It reads values, and so waits for a GPU.

The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero. Where that could be
too much, the singular values are computed as such.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tolerances import EIGENSOLVER_NOISE, NEAR, REDUCTION_NOISE, ROOT_BOUND_SPAN, Aim
from .interruptible import interruptible
from .lapack import eigenpairs, half_gram, times
from .subsets import Seen, seen, sent, without_refused

# It gives numbers whose product is the determinant of M.
Pivots = Callable[[], Seen] | None


class Singular(NamedTuple):
    """M = U S V^T, as far as the highest rank in its stack."""

    values: Seen  # rising, and zero where `is_live` is false
    left: Tensor  # U^T; it has no columns if it is not wanted
    is_live: Seen  # True if all are

    @property
    def least(self) -> Seen:
        if self.is_live is True:
            return self.values[..., 0]
        return self.values.min(-1, where=self.is_live, initial=np.inf)

    def reciprocals(self, aim: Aim) -> Seen:
        """Directions below the aim's floor are left out, or short if only their squares were computed."""
        floor = aim.floor * self.values[..., -1:]
        counts = self.is_live if _ignores_faint_values(aim) else self.values > floor
        return counts / np.maximum(self.values, floor)

    def resolves(self, aim: Aim, size: Seen) -> Seen:
        """Whether U serves the aim, for an M whose factors' norms multiply to `size`.

        It does if the floor is above M's rounding. Otherwise an SVD turns a direction by that rounding over
        its value, and `last_span` allows for the rounding of a square.
        """
        top = self.values[..., -1]
        is_above_rounding = self.least > aim.last_span**2 * np.maximum(top, size / self.values.shape[-1])
        return is_above_rounding | (aim.floor * top > REDUCTION_NOISE * size)

    def polar(self, m: Tensor, aim: Aim) -> Tensor:
        weighted = self.left.mT * sent(self.reciprocals(aim)[..., None, :], m)
        if 2 * m.shape[-2] < m.shape[-1] and _ignores_faint_values(aim):
            return times(times(weighted, self.left), m)
        return times(weighted, times(self.left, m))


def _ignores_faint_values(aim: Aim) -> bool:
    return aim.floor >= aim.last_span


def decomposed(m: Tensor, rank: Seen, aim: Aim, keeps: bool, traces: Seen, pivots: Pivots = None) -> Singular:
    """Of a finite M that is not tall, and has at most this rank. U is made if it `keeps`.

    The sum of the values is as accurate as the distance with these `traces` needs, unless they are None.
    """
    most, fewest = (rank, rank) if isinstance(rank, int) else (int(rank.max()), rank.min())
    is_live = True if fewest == most else np.arange(most) >= most - rank[..., None]
    on_device, left = eigenpairs(half_gram(m), keeps)
    squares = np.maximum(seen(on_device)[..., -most:], 0)
    if is_live is not True:
        squares *= is_live
    found = Singular(np.sqrt(squares), left if most == m.shape[-2] else left[..., -most:, :], is_live)
    suffices = np.True_ if traces is None else _keeps_the_distance(found, squares, aim, traces, pivots)
    if keeps and not _ignores_faint_values(aim):
        suffices = suffices & (found.least >= aim.last_span * found.values[..., -1])
    if suffices.all():
        return found
    needed = sent(~suffices, m)
    hard = m[needed].mT
    work = 2 * hard.numel() * m.shape[-2]
    if keeps:
        _, values, left = interruptible(lambda m: torch.linalg.svd(m, full_matrices=False), work, hard)
        found.left[needed] = left[:, :most].flip(1)
    else:
        values = interruptible(torch.linalg.svdvals, work, hard)
    found.values[~suffices] = seen(values)[:, most - 1 :: -1]
    return found._replace(values=found.values * is_live)


def _keeps_the_distance(found: Singular, squares: Seen, aim: Aim, traces: Seen, pivots: Pivots) -> Seen:
    def doubt(noise: Seen) -> Seen:
        # Errors take either sign and mostly cancel, but not where an eigenvalue was clamped to zero.
        doubts = (np.sqrt(squares + noise) - values) * found.is_live
        return np.sqrt((doubts * doubts).sum(-1)) + (doubts * (squares <= noise)).sum(-1)

    values, noise, allowed = found.values, EIGENSOLVER_NOISE * squares[..., -1:], aim.value_error / 2 * traces
    # Most problems pass with every error at its worst, and at the least distance that is not a residual's.
    strictest = min(aim.value_error / 2, (aim.root_error or 1) * NEAR**0.5)
    if (suffices := values.shape[-1] ** 0.5 * noise[..., 0] < strictest * traces * values[..., 0]).all():
        return suffices
    tight = allowed
    if aim.root_error:
        distance = np.maximum(traces - 2 * values.sum(-1), NEAR * traces)
        tight = np.minimum(aim.root_error * np.sqrt(distance * traces), allowed)
    suffices = doubt(noise) <= tight
    if pivots is None or suffices.all():
        return suffices
    # Cholesky factors grade M, which often keeps even its least eigenvalues to many digits. The determinant
    # is their product, and shows how many.
    least_error = np.expm1(2 * abs(np.log(values / pivots()).sum(-1, keepdims=True)))
    noise = np.minimum(noise, 4 * least_error * values[..., :1] * values)
    has_root_bound = squares[..., 0] >= ROOT_BOUND_SPAN * squares[..., -1]
    return suffices | (doubt(noise) <= np.where(has_root_bound, tight, allowed))


@np.errstate(all="ignore")
def polar(m: Tensor, rank: Tensor, aim: Aim, keeps: bool, pivots: Pivots = None) -> Sequence[Tensor]:
    """P if it `keeps`, <P, M> and where they fall short of the aim, for M made of factors with norms of 1."""
    is_tall, is_sound = m.shape[-2] > m.shape[-1], np.isfinite(seen(m.sum((-2, -1))))
    wide = without_refused(m.mT if is_tall else m, is_sound)
    ranks = np.broadcast_to(seen(rank).clip(1, wide.shape[-2]), m.shape[:-2])
    found, p = decomposed(wide, ranks, aim, keeps, 2, pivots), m[..., :0, :0]
    if keeps:
        p, is_sound = found.polar(wide, aim), is_sound & found.resolves(aim, 1)
        p = (p.mT if is_tall else p).contiguous()
    return p, sent(found.values.sum(-1), m).clone(), sent(~is_sound, m)
