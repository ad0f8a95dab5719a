"""Whole operators on matrices by `cholesky_ex` and an eigensolver. They refuse what those cannot vouch for.

With A = Ra^T Ra, B = Rb^T Rb and Ra Rb^T = U S V^T, the distance is Tr A + Tr B - 2 Tr S. The transport map
from B to A is Ra^T U S^-1 U^T Ra, that from A to B is its inverse, and a gradient is I less its side's map.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tolerances import F64, MAP_SPAN_MARGIN, NEAR, PLAIN_NORM, Aim
from . import lapack
from .formulas import squared_distance
from .lapack import times
from .plans import Problem
from .singular_values import Singular, decomposed
from .subsets import holds_for_all, only_where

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
    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Tensor | None:
        """Fills the result and any `kept`, and says which problems it vouches for. None is none."""

    @abstractmethod
    def slopes(
        self, upstream: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor], room: Sequence[Tensor | None]
    ) -> None:
        """Fills the room for each gradient. It never waits, and nothing that is `kept` can make it raise."""

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        keeps = state.shape[-1] > 0
        is_sound = None
        if self.can_look(result):
            is_sound = self.solve(inputs, result, self._pieces(state) if keeps else ())
        if is_sound is not None and holds_for_all(is_sound):
            if keeps:
                state.select(-1, 0).zero_()
            return False
        refused = state.new_ones(state.shape[:-1], dtype=torch.bool) if is_sound is None else ~is_sound
        state[..., :1] = refused[..., None]
        spoil(result, refused)
        return True

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        flags, can_look = state.select(-1, 0), self.can_look(state)
        count = int(flags.count_nonzero() if flags.dim() else flags != 0) if can_look else None
        if count != flags.numel():
            self.slopes(upstream, inputs, self._pieces(state), gradients)
        for gradient in gradients if count != 0 else ():
            if gradient is not None:
                spoil(gradient, flags != 0)
        return count != 0

    def _pieces(self, state: Tensor) -> list[Tensor]:
        shapes, leading = self.kept_shapes(), state.shape[:-1]
        sizes = [math.prod(shape) for shape in shapes]
        parts = state.split_with_sizes([HEAD, *sizes, state.shape[-1] - HEAD - sum(sizes)], -1)[1:]
        return [t if len(own) == 1 else t.view(*leading, *own) for t, own in zip(parts, shapes, strict=False)]


def spoil(t: Tensor, refused: Tensor) -> None:
    t.masked_fill_(refused[(..., *[None] * (t.dim() - refused.dim()))], torch.nan)


def keep(kept: Sequence[Tensor], *tensors: Tensor) -> None:
    for place, t in zip(kept, tensors, strict=False):
        place.copy_(t)


def is_plain(norms: Tensor) -> Tensor:
    """Whether products of matrices of this size neither overflow nor underflow. A NaN is not."""
    return norms.clamp(1 / PLAIN_NORM, PLAIN_NORM) == norms


def without_refused(a: Tensor, is_sound: Tensor) -> Tensor | None:
    """A stack that an eigensolver can take, with the identity for each unsound matrix. None if all are."""
    if holds_for_all(is_sound):
        return a
    if not is_sound.any():
        return None
    return a.where(is_sound[..., None, None], torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device))


def _admitted(a: Tensor, skew: float) -> tuple[Tensor, Tensor, Tensor]:
    """The symmetric part in float64, its norm, and whether A is near it."""
    gap = a - a.mT
    symmetric = a.to(F64, copy=True).sub_(gap, alpha=0.5) if a.dtype != F64 else a.sub(gap, alpha=0.5)
    norm = torch.linalg.vector_norm(symmetric, dim=(-2, -1))
    skewness = torch.linalg.vector_norm(gap, dim=(-2, -1), dtype=F64)
    return symmetric, norm, (skewness <= (2 * skew) * norm) & is_plain(norm)


def _add_twins(half: Tensor, out: Tensor) -> None:
    """Exactly symmetric, which no product is sure to be."""
    half = half.to(out.dtype)
    torch.add(half, half.mT, out=out)


class Roots(LibraryPlan):
    """It also takes a singular matrix in like units, if a wide gap parts its null space from its range."""

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
        assert problem.reach is not None
        self.reach, self.d = problem.reach, problem.shapes[0][-1]

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return (self.d, self.d), (self.d,)

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Tensor | None:
        reach, rule = self.reach, self.problem.rule
        symmetric, _, is_sound = _admitted(inputs[0], rule.skew)
        if (a := without_refused(symmetric, is_sound)) is None:
            return None
        values, vectors = lapack.eigenpairs(a)
        # No variance is above the largest eigenvalue, so this bounds the correlations' eigenvalues too.
        share = max(2 * rule.sure, reach.least, reach.definite_cut)
        is_clear = values[..., 0] > share * values[..., -1]
        if not holds_for_all(is_clear):
            values, is_clear = only_where(~is_clear, (values, is_clear), self._look_again, a, values)
            if not is_clear.any():
                return None
        roots = values.sqrt_()
        halves = (0.5 / roots).nan_to_num_(posinf=0) if reach.inverse else 0.5 * roots
        _add_twins(times(vectors.mT, vectors * halves.unsqueeze(-1)), result)
        keep(kept, vectors, roots)
        return is_sound & is_clear

    def _look_again(self, a: Tensor, values: Tensor) -> list[Tensor]:
        """The eigenvalues with zeros for any noise, and whether the rank rule is sure to agree."""
        reach, rule, top = self.reach, self.problem.rule, values[..., -1]
        smallest, largest = a.diagonal(dim1=-2, dim2=-1).aminmax(dim=-1)
        is_resolved = values[..., 0] > max(reach.least, reach.definite_cut) * top
        is_definite = is_resolved & lapack.stays_definite(a, rule.sure)
        if self.problem.only_definite or holds_for_all(is_definite):
            return [values, is_definite]
        # No pivot of the range can fall to the level of rounding if its eigenvalues are d times that.
        is_null = values <= (self.d * rule.level * largest).maximum(reach.least_singular * top)[..., None]
        noise, least = (values * is_null).abs().amax(-1), values.where(~is_null, top[..., None]).amin(-1)
        is_singular = ~is_null[..., -1] & (reach.even * smallest >= largest) & (noise <= rule.level * smallest)
        is_singular &= (noise <= reach.left_out * least) & ~lapack.stays_definite(a, rule.margin)
        if reach.inverse:
            is_singular &= (least > reach.singular_cut * top) & (3 * noise <= reach.singular_cut * top)
        return [values.masked_fill(is_null & ~is_definite[..., None], 0), is_definite | is_singular]

    def slopes(
        self, upstream: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor], room: Sequence[Tensor | None]
    ) -> None:
        """The table in linalg/roots.py."""
        (vectors, roots), (gradient,) = kept, room
        assert gradient is not None
        column, row = roots.unsqueeze(-1), roots.unsqueeze(-2)
        divisors = column + row
        if self.reach.inverse:
            both = column * row
            divisors.mul_(torch.where(both == 0, divisors.square(), -both))
        weights = divisors.reciprocal_().nan_to_num_(0, 0, 0).mul_(0.5)
        turned = times(times(vectors, upstream.double()), vectors.mT).mul_(weights)
        _add_twins(times(times(vectors.mT, turned), vectors), gradient)


class Meeting(NamedTuple):
    """Of a stack with A in its first place and B in its second."""

    factors: Tensor
    singular: Singular
    traces: Tensor
    is_sound: Tensor


def met(
    pair: Tensor, is_sound: Tensor, margin: float, aim: Aim, keeps: bool, for_value: bool = True
) -> Meeting | None:
    """Both must stay definite when their variances are lowered by the `margin`, and are `is_sound` so far."""
    r, is_factored = lapack.cholesky(pair)
    is_sound = (is_sound & is_factored).all(0)
    if (factors := without_refused(r, is_sound)) is None:
        return None
    (ra, rb), (first, second) = factors, pair.diagonal(dim1=-2, dim2=-1).sum(-1)
    traces, square = first + second, first * second
    pivots = None if keeps else factors.diagonal(dim1=-2, dim2=-1).prod(0)
    m = lapack.triangle_times(ra, rb.mT)
    singular = decomposed(m, m.shape[-1], aim, keeps, traces if for_value else None, pivots)
    # The least eigenvalue of either matrix is at least that of A B over the other's trace.
    if margin and not holds_for_all(is_clear := singular.values[..., 0].square() > (2 * margin) * square):
        (is_clear,) = only_where(
            is_sound & ~is_clear,
            [is_clear],
            lambda pair: [lapack.stays_definite(pair.movedim(-3, 0), margin).all(0)],
            pair.movedim(0, -3),
        )
        is_sound = is_sound & is_clear
    if keeps:
        is_sound = is_sound & singular.resolves(aim, square.sqrt_())
    return Meeting(factors, singular, traces, is_sound)


def map_to_first(ra: Tensor, left: Tensor, reciprocals: Tensor) -> Tensor:
    half = times(left, ra).mul_(reciprocals.sqrt().unsqueeze(-1))
    return times(half.mT, half)


class Covariances(LibraryPlan):
    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        d = self.problem.shapes[0][-1]
        return (d, d), (d, d), (d,)

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Tensor | None:
        rule, aim = self.problem.rule, self.problem.aim
        assert aim is not None
        pair, _, is_sound = _admitted(torch.stack(list(inputs)), rule.skew)
        if (meeting := met(pair, is_sound, rule.sure, aim, bool(kept))) is None:
            return None
        factors, (values, left, total), traces, is_sound = meeting
        distance = squared_distance(traces, total)
        result.copy_(distance)
        if kept:
            keep(kept, factors[0], left, values)
        return is_sound & (distance >= NEAR * traces)

    def slopes(
        self, upstream: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor], room: Sequence[Tensor | None]
    ) -> None:
        def finish(transport: Tensor, gradient: Tensor) -> None:
            transport.diagonal(dim1=-2, dim2=-1).sub_(1)
            _add_twins(transport.mul_(gain), gradient)

        (ra, left, values), gain = kept, -0.5 * upstream[..., None, None]
        if room[0] is not None:
            half = lapack.back_substituted(ra, left.mT * values.sqrt().unsqueeze(-2))
            finish(times(half, half.mT), room[0])
        if room[1] is not None:
            finish(map_to_first(ra, left, values.reciprocal()), room[1])


class Maps:
    """The weighted sum of each first matrix's transport maps, which is asked for as a gradient."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        assert problem.aim is not None
        self.rule, self.can_look = problem.rule, can_look
        self.aim = problem.aim._replace(last_span=MAP_SPAN_MARGIN * problem.aim.last_span)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        raise NotImplementedError("maps have only a backward pass")

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        total, meeting = gradients[0], None
        assert total is not None
        if self.can_look(total):
            pair, _, is_sound = _admitted(torch.stack(torch.broadcast_tensors(*inputs)[::-1]), self.rule.skew)
            meeting = met(pair, is_sound, self.rule.sure, self.aim, keeps=True, for_value=False)
        if meeting is None:
            total.fill_(torch.nan)
            return True
        factors, (values, left, _), _, is_sound = meeting
        maps = map_to_first(factors[0], left, values.reciprocal()).mul_(-0.5 * upstream[..., None, None])
        if any_refused := not holds_for_all(is_sound):
            spoil(maps, ~is_sound)
        _add_twins(maps.sum_to_size(total.shape), total)
        return any_refused
