"""The distance between two batches by the library, with the mathematics of linalg/rows.py.

A side is held as its centred rows Z and one scale a row, so the prepared and weighted batch is never formed.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tolerances import F64, PLAIN_NORM, near_share
from . import lapack
from .formulas import centred, squared_distance
from .lapack import times
from .library_plans import LibraryPlan, is_plain, keep, map_to_first, met, without_refused
from .plans import Problem
from .singular_values import decomposed


class Found(NamedTuple):
    traces: Tensor
    nuclear: Tensor
    is_sound: Tensor


class Rows(LibraryPlan):
    """It keeps the gap between the means and each side's scales, and then what its expression needs."""

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
        assert problem.rows is not None
        assert problem.aim is not None
        self.aim, self.means, (self.center, self.eps, _) = problem.aim, problem.rows.means, problem.rows.how[0]
        self.weights = [how.weight for how in problem.rows.how]
        (self.n, self.d), self.m = problem.shapes[0][-2:], problem.shapes[1][-2]
        self.near = near_share(problem.dtype, max(self.n, self.m, self.d)) if self.aim.near else 0

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return (self.d,), (self.n,), (self.m,)

    @abstractmethod
    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        """It may overwrite the rows. The scales are columns."""

    @abstractmethod
    def pull(
        self, side: int, inputs: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor], gain: Tensor
    ) -> Tensor:
        """`gain` times half the gradient for a side's centred rows."""

    def centred(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """New float64 rows, and the mean that was taken off last. It has digits to spare for float32."""
        if self.center and values.dtype == F64:
            return centred(values)
        rows = values.to(F64, copy=True)
        if not self.center:
            return rows, None
        mean = rows.mean(-2)
        return rows.sub_(mean.unsqueeze(-2)), mean

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Tensor | None:
        (x, mean_x), (y, mean_y) = map(self.centred, inputs)
        if self.eps is None:
            scales, has_lengths = [x.new_full((1, 1), weight**0.5) for weight in self.weights], None
        else:
            norms = [torch.linalg.vector_norm(z, dim=-1, keepdim=True) for z in (x, y)]
            both = torch.cat(norms, -2)
            has_lengths = (both.clamp(max(self.eps, 1 / PLAIN_NORM), PLAIN_NORM) == both).all((-2, -1))
            scales = [weight**0.5 / each for weight, each in zip(self.weights, norms, strict=True)]
        if (found := self.meet((x, y), scales, kept[3:])) is None:
            return None
        distance, is_sound = squared_distance(found.traces, found.nuclear), found.is_sound
        if self.near:
            is_sound = is_sound & (distance >= self.near * found.traces)
        if self.means:
            assert mean_x is not None
            gap = mean_x - mean_y
            if inputs[0].dtype == F64:
                gap += inputs[0].select(-2, 0) - inputs[1].select(-2, 0)
            distance = distance + torch.linalg.vecdot(gap, gap)
            keep(kept, gap)
        result.copy_(distance if self.near else distance.clamp_min(0))
        if kept:
            keep(kept[1:], *(each.squeeze(-1) for each in scales))
        return is_sound if has_lengths is None else is_sound & has_lengths

    def slopes(
        self, upstream: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor], room: Sequence[Tensor | None]
    ) -> None:
        gain, scales = 2 * upstream[..., None, None].double(), [t.unsqueeze(-1) for t in kept[1:3]]
        for side, gradient in enumerate(room):
            if gradient is None:
                continue
            slope = self.pull(side, inputs, scales, kept[3:], gain)
            if self.center and self.eps is not None:  # otherwise its rows are sums of centred ones
                slope.sub_(slope.mean(-2, keepdim=True))
            if self.means:
                slope.add_(kept[0].unsqueeze(-2) * gain, alpha=(-1 if side else 1) / slope.shape[-2])
            gradient.copy_(slope)


class KernelRows(Rows):
    """It keeps P, and the sums of P times M along its rows and its columns."""

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return *super().kept_shapes(), (self.n, self.m), (self.n,), (self.m,)

    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        if self.eps is None:
            first, second = (
                torch.linalg.vector_norm(z, dim=(-2, -1)).square_().mul_(weight)
                for z, weight in zip(rows, self.weights, strict=True)
            )
            traces, size = first + second, (first * second).sqrt_()
        else:
            own = self.n * self.weights[0], self.m * self.weights[1]
            traces, size = rows[0].new_full((), own[0] + own[1]), rows[0].new_full((), (own[0] * own[1]) ** 0.5)
        short = int(self.m < self.n)
        cross = times(rows[short], rows[1 - short].mT).mul_(scales[short]).mul_(scales[1 - short].mT)
        is_sound = is_plain(torch.linalg.vector_norm(cross, dim=(-2, -1)))
        if (m := without_refused(cross, is_sound)) is None:
            return None
        rank = max(min(m.shape[-2] - self.center, self.d), 1)
        singular = decomposed(m, rank, self.aim, bool(kept), traces)
        if kept:
            p = singular.polar(m, self.aim)
            keep(kept, p.mT if short else p)
            if self.eps is not None:
                terms = p.mul_(m).mT if short else p.mul_(m)
                keep(kept[1:], terms.sum(-1), terms.sum(-2))
            is_sound = is_sound & singular.resolves(self.aim, size)
        return Found(traces, singular.total, is_sound)

    def pull(
        self, side: int, inputs: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor], gain: Tensor
    ) -> Tensor:
        own, other = (self.centred(inputs[each])[0] for each in (side, 1 - side))
        turn, stretch = kept[0].mT if side else kept[0], scales[side] * gain
        mixing = (turn * stretch).mul_(scales[1 - side].mT)
        stretch.mul_(scales[side])
        if self.eps is not None:  # a normalised row cannot move along itself
            stretch.mul_(kept[1 + side].unsqueeze(-1)).div_(self.weights[side])
        return lapack.less_product(own.mul_(stretch), mixing, other)


class FeatureRows(Rows):
    """It keeps both factors, U^T and the reciprocals of S."""

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return *super().kept_shapes(), *[(self.d, self.d)] * 3, (self.d,)

    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        if self.eps is None:
            grams = [lapack.upper_gram(z.mT).mul_(w) for z, w in zip(rows, self.weights, strict=True)]
        else:
            grams = [lapack.upper_gram(z.mul_(each).mT) for z, each in zip(rows, scales, strict=True)]
        pair = torch.stack(grams)
        # The float32 training loss leaves faint directions short, so a pivot that is noise does it no harm.
        margin = self.problem.rule.margin if self.aim.near or self.aim.is_double else 0
        is_sound = is_plain(pair.diagonal(dim1=-2, dim2=-1).sum(-1))
        if (meeting := met(pair, is_sound, margin, self.aim, bool(kept))) is None:
            return None
        if kept:
            keep(kept, *meeting.factors, meeting.singular.left, meeting.singular.reciprocals(self.aim))
        return Found(meeting.traces, meeting.singular.total, meeting.is_sound)

    def pull(
        self, side: int, inputs: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor], gain: Tensor
    ) -> Tensor:
        ra, rb, left, reciprocals = kept
        if side:
            transport = map_to_first(ra, left, reciprocals)
        else:  # as Ra^-1 P Rb, since two solves would magnify what is left unresolved
            right = times(times(times(left, ra), rb.mT), rb).mul_(reciprocals.unsqueeze(-1))
            transport = lapack.back_substituted(ra, times(left.mT, right))
        transport.diagonal(dim1=-2, dim2=-1).sub_(1)
        rows = self.centred(inputs[side])[0]
        if self.eps is None:
            return times(rows, transport.mul_(-self.weights[side] * gain))
        slope, squares = times(rows, transport), scales[side].square()
        along = torch.linalg.vecdot(rows, slope).unsqueeze(-1).mul_(squares)
        return slope.addcmul_(rows, along, value=-1 / self.weights[side]).mul_(squares * -gain)
