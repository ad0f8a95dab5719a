"""Whole operators on matrices by `cholesky_ex` and an eigensolver. They refuse what those cannot vouch for.

With A = Ra^T Ra, B = Rb^T Rb and Ra Rb^T = U S V^T, the distance is Tr A + Tr B - 2 Tr S. The transport map
from B to A is Ra^T U S^-1 U^T Ra, that from A to B is its inverse, and a gradient is I less its side's map.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tolerances import NEAR, PLAIN_NORM, Aim
from . import lapack
from .lapack import half_gram, times
from .plans import Problem
from .singular_values import Singular, decomposed
from .subsets import Seen, seen, sent, without_refused

# What a plan keeps of a problem begins this far into its state, which aligns it.
HEAD = 8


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
            is_sound = self.solve(inputs, result, self._pieces(state) if keeps else ())
        if is_sound.all():
            if keeps:
                state.select(-1, 0).zero_()
            return False
        refused = sent(~is_sound, state) if is_sound.any() else state.new_ones((), dtype=torch.bool)
        state[..., :1] = refused[..., None]
        spoil(result, refused)
        return True

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        flags = state.select(-1, 0)
        count = np.count_nonzero(seen(flags)) if self.can_look(state) else None
        if count != flags.numel():
            self.slopes(upstream, inputs, self._pieces(state), gradients)
        for gradient in gradients if count != 0 else ():
            if gradient is not None:
                spoil(gradient, flags != 0)
        return bool(count != 0)

    def _pieces(self, state: Tensor) -> list[Tensor]:
        shapes, leading = self.kept_shapes(), state.shape[:-1]
        sizes = [math.prod(shape) for shape in shapes]
        parts = state.split_with_sizes([HEAD, *sizes, state.shape[-1] - HEAD - sum(sizes)], -1)[1:]
        return [t if len(own) == 1 else t.view(*leading, *own) for t, own in zip(parts, shapes, strict=False)]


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


def admitted(a: Tensor, skew: float) -> Side:
    """The symmetric part, which is sound if A is finite and surely near it. It may be A itself."""
    gap, wide, d = a - a.mT, a.double(), a.shape[-1]
    widest, trace = seen(gap.amax((-2, -1))), np.einsum("...i->...", seen(wide.diagonal(0, -2, -1)))
    is_sound = (widest <= 2 * skew * d**-1.5 * trace) & is_plain(trace)
    return Side(wide.sub(gap, alpha=0.5) if widest.any() else wide, trace, is_sound)


def add_twins(half: Tensor, out: Tensor) -> None:
    """Exactly symmetric, which no product is sure to be."""
    half = half.to(out.dtype)
    torch.add(half, half.mT, out=out)


class Meeting(NamedTuple):
    ra: Tensor
    rb: Tensor
    singular: Singular
    is_sound: Seen


def met(a: Side, b: Side, margin: float, aim: Aim, keeps: bool, for_value: bool = True) -> Meeting | None:
    """Both must stay definite when their variances are lowered by the `margin`. None if no pair is sound."""

    def pivots() -> Seen:
        return seen(ra.diagonal(0, -2, -1)) * seen(rb.diagonal(0, -2, -1))

    factors = []
    is_sound: Seen = np.True_
    for side in (a, b):
        r, is_factored = lapack.cholesky(side.matrix)
        if not (is_sound := is_sound & (is_own_sound := side.is_sound & is_factored)).any():
            return None
        factors.append(without_refused(r, is_own_sound))
    (ra, rb), square = factors, a.trace * b.trace
    m = lapack.triangle_times(ra, rb.mT)
    traces = np.where(is_sound, a.trace + b.trace, PLAIN_NORM) if for_value else None
    singular = decomposed(m, m.shape[-1], aim, keeps, traces, pivots)
    if keeps:
        is_sound = is_sound & singular.resolves(aim, square**0.5)
    # The least eigenvalue of either matrix is at least that of A B over the other's trace.
    if margin and (is_doubtful := is_sound & (singular.least**2 <= 2 * margin * square)).any():
        is_sound, needed = np.array(is_sound), sent(is_doubtful, m)
        for side in (a, b):
            is_sound[is_doubtful] &= lapack.stays_definite(side.matrix.expand_as(m)[needed], margin)
    return Meeting(ra, rb, singular, is_sound)


def halved_map(ra: Tensor, left: Tensor, weights: Tensor) -> Tensor:
    """Its symmetric part is the map from B to A, given the weights S^(-1/2)."""
    return half_gram(times(left, ra).mul_(weights.unsqueeze(-1)).mT, doubled=True)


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
        distance = traces - 2 * np.einsum("...i->...", values)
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
