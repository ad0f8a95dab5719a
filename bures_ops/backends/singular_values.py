"""The singular values and the polar factor of M, by the library. It reads values, and so waits for a GPU.

The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero. Where that could be
too much, the singular values are computed as such.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tolerances import (
    EIGENSOLVER_NOISE,
    FAINT_SHARE,
    NEAR,
    REDUCTION_NOISE,
    ROOT_BOUND_SPAN,
    VALUE_BOUND_SPAN,
    WITNESS_MARGIN,
    Aim,
)
from .lapack import eigenpairs, half_gram, svd, times
from .subsets import FEW_ENTRIES, Either, Seen, every, seen, sent, some, summed, without_refused


class Witnesses(NamedTuple):
    """What a square M's factors tell of it."""

    pivots: Callable[[], Seen]  # their product is its determinant
    inverse: Callable[[], Tensor]


class Singular(NamedTuple):
    """M = U S V^T, as far as the highest rank in its stack."""

    values: Seen  # rising, and zero where `is_live` is false
    left: Tensor  # U^T; it means nothing if it is not wanted
    is_live: Seen  # True if all are

    @property
    def least(self) -> Seen:
        if self.is_live is True:
            return self.values[..., 0][()]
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
        top = self.values[..., -1][()]
        return (self.least > self.faintest(aim, size)) | (aim.floor * top > REDUCTION_NOISE * size)

    def faintest(self, aim: Aim, size: Seen) -> Seen:
        """The least value that an SVD is sure to resolve."""
        return aim.last_span**2 * np.maximum(self.values[..., -1], size / self.values.shape[-1])

    def right(self, turned: Tensor, aim: Aim) -> Tensor:
        """V^T, from U^T M."""
        return turned * sent(self.reciprocals(above_noise(aim))[..., None], turned)

    def is_orthonormal(self, right: Tensor, aim: Aim) -> Seen:
        """Of V^T, at full rank. Grading often leaves U better than `resolves` can know.

        If V^T V = I + E, then U S^2 U^T is within a factor 1 + |E| of M M^T in every direction, however
        faint. Roots and inverses keep that. E may be what `resolves` allows for.
        """
        if every(self.least <= REDUCTION_NOISE * self.values[..., -1]):
            return np.False_
        misfit = times(right, right.mT)
        misfit.diagonal(0, -2, -1).sub_(1)
        return seen(torch.linalg.matrix_norm(misfit)) <= REDUCTION_NOISE / aim.last_span**2

    def polar(self, m: Tensor, aim: Aim) -> Tensor:
        weighted = self.left.mT * sent(self.reciprocals(aim)[..., None, :], m)
        if 2 * m.shape[-2] < m.shape[-1] and _ignores_faint_values(aim):
            return times(times(weighted, self.left), m)
        return times(weighted, times(self.left, m))


def above_noise(aim: Aim) -> Aim:
    return aim._replace(floor=max(aim.floor, REDUCTION_NOISE))


def _ignores_faint_values(aim: Aim) -> bool:
    return aim.floor >= aim.last_span


def decomposed(
    m: Either,
    rank: Seen,
    aim: Aim,
    keeps: bool,
    traces: Seen,
    witnesses: Witnesses | None = None,
    is_wide: Callable[[], bool] = bool,
) -> Singular:
    """Of a finite M that is not tall, and has at most this rank. U is made if it `keeps`.

    The sum of the values is as accurate as the distance with these `traces` needs, unless they are None.
    `is_wide` guesses that their span is too much for squares.
    """

    def found_of(values: Seen, left: Tensor) -> Singular:
        if most < m.shape[-2]:
            values, left = values[..., -most:], left[..., -most:, :]
        return Singular(values if is_live is True else values * is_live, left, is_live)

    most, fewest = (rank, rank) if isinstance(rank, int) else (int(rank.max()), rank.min())
    is_live = True if fewest == most else np.arange(most) >= most - rank[..., None]
    needs_span = keeps and not _ignores_faint_values(aim)
    if math.prod(m.shape) <= FEW_ENTRIES or (needs_span and is_wide()):
        return found_of(*svd(m, keeps))
    squares, left = eigenpairs(half_gram(m), keeps)
    found = found_of(values := np.sqrt(np.maximum(seen(squares), 0)), left)
    suffices = np.True_ if traces is None else _keeps_the_distance(found, aim, traces, witnesses)
    if needs_span:
        suffices = suffices & (found.least >= aim.last_span * found.values[..., -1])
    if every(suffices):
        return found
    if keeps and m.dim() == 2:
        is_strong = values >= max(FAINT_SHARE, aim.last_span) * values[-1]
        count, strong = int((~is_strong).sum()), found._replace(is_live=is_strong[-most:])
        if 0 < 2 * count <= len(m) and (traces is None or _keeps_the_distance(strong, aim, traces, None)):
            values[:count] = _seek_again(m, left[:count], left[count:], squares[count:])
            return found_of(values, left)
    needed = sent(~suffices, m)
    values[~suffices], better = svd(m[needed], keeps)
    if keeps:
        left[needed] = better
    return found_of(values, left)


def _seek_again(m: Tensor, faint: Tensor, strong: Tensor, squares: Tensor) -> Seen:
    """The faint values, by an SVD among their own vectors. Both kinds of vector are corrected in place."""
    leak = times(times(times(faint, m), m.mT), strong.mT).div_(squares)
    clean = faint - times(leak, strong)
    strong += times(leak.mT, faint)
    values, turn = svd(times(clean, m), with_vectors=True)
    faint.copy_(times(turn, clean))
    return values


def _keeps_the_distance(found: Singular, aim: Aim, traces: Seen, witnesses: Witnesses | None) -> Seen:
    def doubt(noise: Seen) -> Seen:
        # Errors take either sign and mostly cancel, but not where an eigenvalue was clamped to zero.
        doubts = (np.sqrt(squares + noise) - values) * found.is_live
        return np.sqrt(summed(doubts * doubts)) + summed(doubts * (squares <= noise))

    values, allowed = found.values, aim.value_error / 2 * traces
    least, top = values[..., 0][()], values[..., -1][()]
    # Most problems pass with every error at its worst, and at the least distance that is not a residual's.
    strictest = min(aim.value_error / 2, (aim.root_error or 1) * NEAR**0.5)
    if every(suffices := values.shape[-1] ** 0.5 * EIGENSOLVER_NOISE * top**2 < strictest * traces * least):
        return suffices
    squares = values * values
    noise = EIGENSOLVER_NOISE * squares[..., -1:]
    tight = allowed
    if aim.root_error:
        distance = np.maximum(traces - 2 * summed(values), NEAR * traces)
        tight = np.minimum(aim.root_error * np.sqrt(distance * traces), allowed)
    suffices = doubt(noise) <= tight
    if witnesses is None or every(suffices):
        return suffices
    # Cholesky factors grade M, which often keeps even its least eigenvalues to many digits. The determinant
    # and the inverse's norm show how many. Errors may cancel in either, but seldom in both.
    span, misfit = (least / top) ** 2, abs(np.log(values / witnesses.pivots()).sum(-1))
    if some(needs_margin := span >= VALUE_BOUND_SPAN):
        inverse_norm = seen(torch.linalg.matrix_norm(witnesses.inverse()))
        misfit = np.maximum(misfit, abs(np.log(summed(1 / squares) ** 0.5 / inverse_norm)))
    least_error = np.where(needs_margin, WITNESS_MARGIN, 2) * np.expm1(2 * misfit)
    noise = np.minimum(noise, (2 * least_error * least)[..., None] * values)
    return suffices | (doubt(noise) <= np.where(span >= ROOT_BOUND_SPAN, tight, allowed))


@np.errstate(all="ignore")
def polar(
    m: Tensor, rank: Tensor, aim: Aim, keeps: bool, witnesses: Witnesses | None = None
) -> Sequence[Tensor]:
    """P if it `keeps`, <P, M> and where they fall short of the aim, for M made of factors with norms of 1."""
    is_tall, is_sound = m.shape[-2] > m.shape[-1], np.isfinite(seen(m.sum((-2, -1))))
    wide = without_refused(m.mT if is_tall else m, is_sound)
    ranks = np.broadcast_to(seen(rank).clip(1, wide.shape[-2]), m.shape[:-2])
    found, p = decomposed(wide, ranks, aim, keeps, 2, witnesses), m[..., :0, :0]
    if keeps:
        p, is_sound = found.polar(wide, aim), is_sound & found.resolves(aim, 1)
        p = (p.mT if is_tall else p).contiguous()
    return p, sent(found.values.sum(-1), m).clone(), sent(~is_sound, m)
