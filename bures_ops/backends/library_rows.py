"""The distance between two batches by the library, with the mathematics of linalg/rows.py.

A side is held as its centred rows Z and one scale a row, so the prepared and weighted batch is never formed.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tolerances import F64, PLAIN_NORM, near_share
from . import lapack
from .lapack import times
from .library_plans import LibraryPlan, Side, halved_map, is_plain, keep, met
from .plans import Problem
from .singular_values import Singular, above_noise, decomposed
from .subsets import Seen, seen, sent, some, summed, without_refused


class Found(NamedTuple):
    traces: Seen
    singular: Singular
    is_sound: Seen


class Rows(LibraryPlan):
    """It keeps both means, their gap and each side's scales, and then what its expression needs."""

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
        assert problem.rows is not None
        assert problem.aim is not None
        self.aim, self.means, (self.center, self.eps, _) = (
            problem.aim,
            problem.rows.means,
            problem.rows.how[0],
        )
        self.weights = [how.weight for how in problem.rows.how]
        (self.n, self.d), self.m = problem.shapes[0][-2:], problem.shapes[1][-2]
        # The float32 training loss leaves faint directions short, so a pivot that is noise does it no harm.
        self.margin = problem.rows.least_pivot or (problem.rule.margin if self.aim.near else 0)
        self.near = near_share(problem.dtype, max(self.n, self.m, self.d)) if self.aim.near else 0

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return *[(1, self.d)] * 3, (self.n, 1), (self.m, 1)

    @abstractmethod
    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        """It may overwrite the rows. The scales are columns, which only normalised rows have."""

    @abstractmethod
    def pull(
        self,
        side: int,
        centred: Callable[[int], Tensor],
        scales: Sequence[Tensor],
        kept: Sequence[Tensor],
        gain: Tensor,
    ) -> Tensor:
        """`gain` times half the gradient for a side's centred rows."""

    def centred(self, values: Tensor, mean: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """New float64 rows, and the mean that their last centring took off. float32 has digits to spare."""
        rows = (
            values - values[..., :1, :] if self.center and values.dtype == F64 else values.to(F64, copy=True)
        )
        if not self.center:
            return rows, rows
        mean = rows.mean(-2, True) if mean is None else mean
        return rows.sub_(mean), mean

    def solve(self, inputs: Sequence[Tensor], result: Tensor, kept: Sequence[Tensor]) -> Seen:
        (x, mean_x), (y, mean_y) = map(self.centred, inputs)
        scales, is_sound = [], np.True_
        for z, weight in zip((x, y), self.weights, strict=True) if self.eps is not None else ():
            norms = seen(torch.linalg.vector_norm(z, dim=-1, keepdim=True))
            is_sound = is_sound & (is_plain(norms) & (norms >= self.eps)).all((-2, -1))
            scales.append(sent(weight**0.5 / norms, z))
        if not some(is_sound) or (found := self.meet((x, y), scales, kept[5:])) is None:
            return np.False_
        distance = found.traces - 2 * summed(found.singular.values)
        if self.near:
            is_sound = is_sound & (distance >= self.near * found.traces)
        if self.means:
            gap = mean_x - mean_y
            if inputs[0].dtype == F64:
                gap += inputs[0][..., :1, :] - inputs[1][..., :1, :]
            distance = distance + (seen(gap) ** 2).sum((-2, -1))
            keep(kept[2:], gap)
        keep([result], np.maximum(distance, 0))
        keep(kept[: 2 * self.center], mean_x, mean_y)
        keep(kept[3:], *scales)
        return is_sound & found.is_sound

    def slopes(
        self,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        room: Sequence[Tensor | None],
    ) -> None:
        def centred(side: int) -> Tensor:
            return self.centred(inputs[side], kept[side])[0]

        gain = 2 * upstream[..., None, None].double()
        for side, gradient in enumerate(room):
            if gradient is None:
                continue
            slope = self.pull(side, centred, kept[3:5], kept[5:], gain)
            if self.center and self.eps is not None:  # otherwise its rows are sums of centred ones
                slope.sub_(slope.mean(-2, True))
            if self.means:
                slope.addcmul_(kept[2], gain, value=(-1 if side else 1) / slope.shape[-2])
            gradient.copy_(slope)


class KernelRows(Rows):
    """It keeps P, and the sums of P times M along its rows and its columns."""

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return *super().kept_shapes(), (self.n, self.m), (self.n,), (self.m,)

    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        short, (first, second) = int(self.m < self.n), self.weights
        m = times(rows[short], rows[1 - short].mT)
        if scales:
            m, first, second = (
                m.mul_(scales[short]).mul_(scales[1 - short].mT),
                self.n * first,
                self.m * second,
            )
        else:
            sizes = [seen(torch.linalg.vector_norm(z, dim=(-2, -1))) for z in rows]
            m, first, second = m.mul_((first * second) ** 0.5), first * sizes[0] ** 2, second * sizes[1] ** 2
        if not some(is_sound := is_plain(seen(torch.linalg.vector_norm(m, dim=(-2, -1))))):
            return None
        m, traces = without_refused(m, is_sound), np.where(is_sound, first + second, PLAIN_NORM)
        singular = decomposed(m, max(min(m.shape[-2] - self.center, self.d), 1), self.aim, bool(kept), traces)
        if kept:
            p = singular.polar(m, self.aim)
            keep(kept, p.mT if short else p)
            if scales:
                terms = p.mul_(m).mT if short else p.mul_(m)
                keep(kept[1:], terms.sum(-1), terms.sum(-2))
            is_sound = is_sound & singular.resolves(self.aim, (first * second) ** 0.5)
        return Found(traces, singular, is_sound & np.isfinite(traces))

    def pull(
        self,
        side: int,
        centred: Callable[[int], Tensor],
        scales: Sequence[Tensor],
        kept: Sequence[Tensor],
        gain: Tensor,
    ) -> Tensor:
        own, other = centred(side), centred(1 - side)
        turn, weight = kept[0].mT if side else kept[0], self.weights[side]
        if self.eps is None:
            mixing, stretch = turn * (gain * (weight * self.weights[1 - side]) ** 0.5), gain * weight
        else:  # a normalised row cannot move along itself
            stretch = scales[side] * gain
            mixing = (turn * stretch).mul_(scales[1 - side].mT)
            stretch.mul_(scales[side]).mul_(kept[1 + side].unsqueeze(-1)).div_(weight)
        return lapack.less_product(own.mul_(stretch), mixing, other)


class FeatureRows(Rows):
    """It keeps both factors, U^T and the roots of the reciprocals of S."""

    def kept_shapes(self) -> Sequence[tuple[int, ...]]:
        return *super().kept_shapes(), *[(self.d, self.d)] * 3, (self.d,)

    def meet(self, rows: Sequence[Tensor], scales: Sequence[Tensor], kept: Sequence[Tensor]) -> Found | None:
        def side(index: int) -> Side:
            z, weight = rows[index], self.weights[index]
            if scales:
                z, weight = z.mul_(scales[index]), 1
            gram = lapack.half_gram(z.mT)
            gram = gram if weight == 1 else gram.mul_(weight)
            trace = summed(variances := seen(gram.diagonal(0, -2, -1)))
            return Side(
                gram, trace, is_plain(trace), variances, z if self.problem.dtype == F64 else None, weight
            )

        a, b = side(0), side(1)
        if (meeting := met(a, b, self.margin, self.aim, bool(kept), by_column=True)) is None:
            return None
        ra, rb, singular, is_sound = meeting
        if kept:
            keep(kept, ra, rb, singular.left, np.sqrt(singular.reciprocals(above_noise(self.aim))))
        return Found(a.trace + b.trace, singular, is_sound)

    def pull(
        self,
        side: int,
        centred: Callable[[int], Tensor],
        scales: Sequence[Tensor],
        kept: Sequence[Tensor],
        gain: Tensor,
    ) -> Tensor:
        ra, rb, left, weights = kept
        if side:
            half = halved_map(ra, left, weights)
            transport = half.lerp(half.mT, 0.5)
        else:  # as Ra^-1 P Rb, since two solves would magnify what is left unresolved
            right = times(times(times(left, ra), rb.mT), rb).mul_(weights.square().unsqueeze(-1))
            transport = lapack.back_substituted(ra, times(left.mT, right))
        transport.diagonal(0, -2, -1).sub_(1)
        rows = centred(side)
        if self.eps is None:
            return times(rows, transport.mul_(-self.weights[side] * gain))
        slope, squares = times(rows, transport), scales[side].square()
        along = torch.linalg.vecdot(rows, slope).unsqueeze(-1).mul_(squares)
        return slope.addcmul_(rows, along, value=-1 / self.weights[side]).mul_(squares * -gain)
