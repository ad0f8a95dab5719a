"""Whole operators on matrices by `cholesky_ex` and an eigensolver. They refuse what those cannot vouch for.

With A = Ra^T Ra, B = Rb^T Rb and Ra Rb^T = U S V^T, the distance is Tr A + Tr B - 2 Tr S. The transport map
from B to A is Ra^T U S^-1 U^T Ra, that from A to B is its inverse, and a gradient is I less its side's map.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..tolerances import CORRECTION, F64, FAINT_SHARE, LEFT_OUT, NEAR, PLAIN_NORM, THIN_PIVOT, Aim
from . import lapack
from .lapack import half_gram, times, times_triangle
from .plans import Problem
from .singular_values import Singular, Witnesses, decomposed
from .subsets import FEW_ENTRIES, Either, Seen, every, hosted, seen, sent, some, summed, without_refused

# What a plan keeps of a problem begins this far into its state, which aligns it.
HEAD = 8
# From this size on, a CPU looks at the pivots to see whether squares are worth trying.
FORESEEN_FROM = 128
# From this size on, it looks at the symmetry of one matrix so many columns at a time.
STRIPS_FROM, STRIP = 1024, 256


class LibraryPlan(ABC):
    """An eigensolver waits for a GPU, so under the capture of a graph it refuses every problem."""

    needs_state = True

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        self.problem, self.can_look = problem, can_look

    @abstractmethod
    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        """Of one problem."""

    @abstractmethod
    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Seen:
        """Fills the result and any `kept`, and says which problems it vouches for."""

    @abstractmethod
    def slopes(
        self,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        room: Sequence[Tensor | None],
    ) -> None:
        """Fills the room for each gradient. It never waits, and nothing that is `kept` can make it raise."""

    @np.errstate(all="ignore")
    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        keeps, is_sound = state.shape[-1] > 0, np.False_
        if self.can_look(result):
            with torch.inference_mode():  # which shortens each call
                is_sound = self.solve(inputs, result, self._pieces(state) if keeps else ())
        if every(is_sound):
            if keeps:
                hosted(state)[..., 0] = 0
            return False
        refused = sent(~is_sound, state) if some(is_sound) else state.new_ones((), dtype=torch.bool)
        state[..., :1] = refused[..., None]
        spoil(result, refused)
        return True

    @np.errstate(all="ignore")
    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        count = np.count_nonzero(seen(hosted(state)[..., 0])) if self.can_look(state) else None
        if count != math.prod(state.shape[:-1]):
            with torch.inference_mode():
                self.slopes(upstream, inputs, self._pieces(state), gradients)
        for gradient in gradients if count != 0 else ():
            if gradient is not None:
                spoil(gradient, state[..., 0] != 0)
        return bool(count != 0)

    def _pieces(self, state: Tensor) -> list[Tensor]:
        return [
            state.as_strided(size, strides, state.storage_offset() + start)
            for size, strides, start in self._places
        ]

    @functools.cached_property
    def _places(self) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
        """Each piece's shape, strides and start in a contiguous state."""
        leading, places, start = tuple(self.problem.shapes[0][:-2]), [], HEAD
        outer = [self.problem.state_size * math.prod(leading[i + 1 :]) for i in range(len(leading))]
        for own in self.kept_shapes():
            places.append((leading + own, (*outer, *own[1:], 1), start))
            start += math.prod(own)
        assert start <= self.problem.state_size
        return places


def spoil(t: Tensor, refused: Tensor) -> None:
    t.masked_fill_(refused[(..., *[None] * (t.dim() - refused.dim()))], torch.nan)


def keep(places: Sequence[Tensor], *values: Tensor | Seen) -> None:
    for place, t in zip(places, values, strict=False):
        place.copy_(t if isinstance(t, Tensor) else torch.from_numpy(np.asarray(t)))


def is_plain(sizes: Seen) -> Seen:
    """Whether products of matrices of this size neither overflow nor underflow. A NaN is not."""
    return (sizes > 1 / PLAIN_NORM) & (sizes < PLAIN_NORM)


class Side(NamedTuple):
    matrix: Tensor  # float64, and whole in its upper triangle
    trace: Seen
    is_sound: Seen
    variances: Seen
    rows: Tensor | None = None  # an X with more digits than A, which is X^T X times the weight
    weight: float = 1


def admitted(a: Tensor, skew: float) -> Side:
    """The symmetric part, which is sound if A is finite and surely near it. It may be A's memory."""
    # A storage that NumPy has seen can never be resized, so the caller's own is kept from it.
    wide = torch.from_dlpack(to_dlpack(a)) if a.dtype is F64 and a.is_cpu else a.double()
    if not isinstance(entries := hosted(wide), Tensor):
        gap, variances = entries - entries.swapaxes(-2, -1), entries.diagonal(0, -2, -1)
        widest = np.maximum.reduce(gap, (-2, -1))
    else:
        gap = a[:1, :1] * 0 if _is_large_and_symmetric(a) else a - a.mT
        variances, widest = seen(wide.diagonal(0, -2, -1)), seen(gap.amax((-2, -1)))
    trace = summed(variances)
    is_sound = (widest <= 2 * skew * a.shape[-1] ** -1.5 * trace) & is_plain(trace)
    if some(widest != 0):
        wide = wide.sub(torch.as_tensor(gap, device=a.device), alpha=0.5)
    return Side(wide, trace, is_sound, variances)


def _is_large_and_symmetric(a: Tensor) -> bool:
    """And finite. On a CPU, strips stay in the cache and need no fresh pages."""
    if a.dim() > 2 or len(a) < STRIPS_FROM or not a.is_cpu:
        return False
    strips = (a[i:, i : i + STRIP] - a[i : i + STRIP, i:].mT for i in range(0, len(a), STRIP))
    return not any(map(torch.count_nonzero, strips))


def add_twins(half: Either, out: Tensor) -> None:
    """Exactly symmetric, which no product is sure to be."""
    if isinstance(half, Tensor):
        half = half.to(out.dtype)
        torch.add(half, half.mT, out=out)
    else:
        out.copy_(torch.from_numpy(half + half.swapaxes(-2, -1)))


class Meeting(NamedTuple):
    """Its tensors are there only if they are kept."""

    ra: Tensor
    rb: Tensor
    singular: Singular
    is_sound: Seen


def met(
    a: Side, b: Side, margin: float, aim: Aim, keeps: bool, for_value: bool = True, by_column: bool = False
) -> Meeting | None:
    """Both must stay definite when their variances are lowered by the `margin`. None if no pair is sound.

    U serves the maps, or if `by_column` only each column of a gradient for rows.
    """

    def pivots() -> Seen:
        return seen(ra.diagonal(0, -2, -1)) * seen(rb.diagonal(0, -2, -1))

    def inverse() -> Tensor:
        identity = torch.eye(m.shape[-1], dtype=m.dtype, device=m.device)
        inverse_a, inverse_b = (lapack.back_substituted(r, identity) for r in (ra, rb))
        return times_triangle(inverse_b.mT, inverse_a)

    def is_wide() -> bool:
        """The pivots have the geometric mean of the singular values."""
        if margin and not unproven:
            return True
        if not m.is_cpu or m.shape[-1] < FORESEEN_FROM:
            return False
        return every(np.exp(np.log(pivots()).mean(-1)) < FAINT_SHARE * seen(torch.linalg.matrix_norm(m)))

    factors, unproven, most = [], [], FEW_ENTRIES * (a.matrix.dim() == b.matrix.dim() == 2)
    is_sound: Seen = np.True_
    for side, other in ((a, b), (b, a)):
        r, is_factored = lapack.cholesky(hosted(side.matrix, most))
        if not some(is_sound := is_sound & (is_own_sound := side.is_sound & is_factored)):
            return None
        r, is_proven = _corrected(without_refused(r, is_own_sound), side)
        factors.append(r)
        unproven += [] if is_proven or not margin else [(side, other.trace)]
    ra, rb = factors
    m, traces = lapack.triangles_times(ra, rb), a.trace + b.trace
    traces = traces if every(is_sound) else np.where(is_sound, traces, PLAIN_NORM)
    witnesses = Witnesses(pivots, inverse)
    singular = decomposed(m, m.shape[-1], aim, keeps, traces if for_value else None, witnesses, is_wide)
    if keeps and not isinstance(m, Tensor):
        ra, rb, m = map(torch.from_numpy, (ra, rb, m))
    if keeps and some(
        is_sound & ~(is_resolved := singular.resolves(aim, size := (a.trace * b.trace) ** 0.5))
    ):
        turned = times_triangle(singular.left, ra)
        right = singular.right(times(turned, rb.mT), aim)
        is_resolved |= singular.is_orthonormal(right, aim)
        if by_column and some(is_sound & ~is_resolved):
            # What M cannot resolve may be left out, if it is faint in both factors.
            counts = is_resolved[..., None] | (singular.values > singular.faintest(aim, size)[..., None])
            singular.left.mul_(mask := sent(1.0 * counts[..., None], m)), right.mul_(mask)
            lost = lapack.less_product(rb.clone(), right.mT, times(right, rb))
            is_resolved |= _is_slight(seen(turned) * ~counts[..., None], ra) & _is_slight(lost, rb)
        is_sound = is_sound & is_resolved
    # The least eigenvalue of either matrix is at least that of A B over the other's trace.
    room = singular.least**2
    for side, trace in unproven:
        if some(is_doubtful := is_sound & (room <= 2 * margin * trace * side.trace)):
            is_doubtful &= room <= 2 * margin * trace * side.variances.max(-1)
        if every(is_doubtful):
            is_sound = is_sound & lapack.stays_definite(side.matrix, margin)
        elif some(is_doubtful):
            is_sound[is_doubtful] = lapack.stays_definite(
                side.matrix.expand_as(m)[sent(is_doubtful, m)], margin
            )
    return Meeting(ra, rb, singular, is_sound)


def _corrected(r: Either, side: Side) -> tuple[Either, bool]:
    """A thin factor gets the digits of its rows, which that also proves to have full rank. It says if so."""
    if side.rows is None or not some(seen(r.diagonal(0, -2, -1)) ** 2 < THIN_PIVOT * side.variances):
        return r, False
    first = torch.as_tensor(r)
    identity = torch.eye(r.shape[-1], dtype=first.dtype, device=first.device)
    whitened = times(side.rows, lapack.back_substituted(first, identity * side.weight**0.5))
    second, is_near = lapack.cholesky(half_gram(whitened.mT))
    is_near &= seen(torch.linalg.matrix_norm(second - identity)) < CORRECTION
    better = times(without_refused(second, is_near), first)
    return better if first is r else seen(better), every(is_near)


def _is_slight(part: Either, whole: Tensor) -> Seen:
    """In every column."""
    squares = [np.einsum("...ij,...ij->...j", t, t) for t in map(seen, (part, whole))]
    return (squares[0] <= LEFT_OUT**2 * squares[1]).all(-1)


def halved_map(ra: Tensor, left: Tensor, weights: Tensor) -> Tensor:
    """Its symmetric part is the map from B to A, given the weights S^(-1/2)."""
    return half_gram(times_triangle(left, ra).mul_(weights.unsqueeze(-1)).mT, doubled=True)


class Covariances(LibraryPlan):
    """It keeps Ra, U^T and S^(-1/2)."""

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        d = self.problem.shapes[0][-1]
        return (d, d), (d, d), (d,)

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Seen:
        rule, aim = self.problem.rule, self.problem.aim
        assert aim is not None
        a, b = admitted(inputs[0], rule.skew), admitted(inputs[1], rule.skew)
        if (meeting := met(a, b, rule.sure, aim, bool(kept))) is None:
            return np.False_
        (values, left, _), traces = meeting.singular, a.trace + b.trace
        distance = traces - 2 * summed(values)
        keep([result], distance)
        if kept:
            keep(kept, meeting.ra, left, 1 / np.sqrt(values))
        return meeting.is_sound & (distance >= NEAR * traces)

    def slopes(
        self,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        room: Sequence[Tensor | None],
    ) -> None:
        def finish(transport: Tensor, gradient: Tensor) -> None:
            transport.diagonal(0, -2, -1).sub_(1)
            add_twins(transport.mul_(gain), gradient)

        (ra, left, weights), gain = kept, -0.5 * upstream[..., None, None]
        if room[0] is not None:
            half = lapack.back_substituted(ra, left.mT / weights.unsqueeze(-2))
            finish(half_gram(half, doubled=True), room[0])
        if room[1] is not None:
            finish(halved_map(ra, left, weights), room[1])
