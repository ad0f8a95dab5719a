"""Definite 2 x 2 matrices in closed form, on one tensor for each entry.

With s the root of det A and t that of Tr A + 2 s, the root of A is (A + s I) / t. Likewise Tr (A B)^(1/2) is
the root of Tr A B + 2 sa sb, and the map from B to A is (A + adj(B) sa / sb) over that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..tolerances import F64, NEAR, PLAIN_NORM, ROOT_BOUND_SPAN
from .formulas import squared_distance
from .plans import Problem

Entries = Sequence[Tensor]  # the first variance, the covariance and the second variance


def _entries(a: Tensor) -> Tensor:
    return a.view(-1, 4).mT.to(F64, copy=True, memory_format=torch.contiguous_format)


def _write(entries: Entries, out: Tensor) -> None:
    for place, index in zip(out.view(-1, 4).unbind(1), (0, 1, 1, 2), strict=True):
        place.copy_(entries[index])


def _sandwich(bread: Entries, filling: Entries) -> Entries:
    (p, q, r), (u, v, w) = bread, filling
    first, second = (p * u).addcmul_(q, v), (p * v).addcmul_(q, w)
    last = (q * u).addcmul_(r, v, value=2).mul_(q).addcmul_(r * r, w)
    return (first * p).addcmul_(second, q), first.mul_(q).addcmul_(second, r), last


class ClosedForm(ABC):
    """What it refuses becomes NaN on the way."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        reach, self.can_look, self.skew = problem.reach, can_look, problem.rule.skew
        self.is_inverse = reach is not None and reach.inverse
        least = ROOT_BOUND_SPAN if reach is None else max(reach.least, reach.definite_cut)
        self.least = max(2 * problem.rule.sure, least)

    @abstractmethod
    def solve(self, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        """Gives numbers that are NaN if any problem is refused."""

    @abstractmethod
    def slopes(self, upstream: Tensor, inputs: Sequence[Tensor], room: Sequence[Tensor | None]) -> Tensor: ...

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        return self._refuses(self.solve(inputs, result))

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        return self._refuses(self.slopes(upstream.contiguous(), inputs, gradients))

    def _refuses(self, numbers: Tensor) -> bool:
        return not self.can_look(numbers) or bool(numbers.sum().isnan())

    def admitted(self, a: Tensor) -> tuple[Entries, Tensor, Tensor]:
        """The symmetric part, its trace, and s."""
        p, q, twin, r = _entries(a)
        trace, gap = p + r, twin.sub_(q)
        determinant = (p * r).addcmul_(q.add_(gap, alpha=0.5), q, value=-1)
        # Each of these is negative or NaN for a matrix that is refused, and so is their root.
        slack = torch.addcmul(determinant, trace, trace, value=-self.least).sub_(PLAIN_NORM**-2).sqrt_()
        slack.add_(gap.abs_().sub_(trace, alpha=self.skew).neg_().sqrt_())
        return (p, q, r), trace, determinant.sqrt_().add_(slack, alpha=0)


class Roots(ClosedForm):
    def _root(self, a: Tensor, inverse: bool) -> tuple[Entries, Tensor, Tensor]:
        """Then s and 1 / t."""
        (p, q, r), trace, s = self.admitted(a)
        shrink = trace.add_(s, alpha=2).rsqrt_()
        scale, entries = (shrink / s, (r, q.neg_(), p)) if inverse else (shrink, (p, q, r))
        p.add_(s), r.add_(s)
        return [t.mul_(scale) for t in entries], s, shrink

    def solve(self, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        root, s, _ = self._root(inputs[0], self.is_inverse)
        _write(root, result)
        return s

    def slopes(self, upstream: Tensor, inputs: Sequence[Tensor], room: Sequence[Tensor | None]) -> Tensor:
        """With W the inverse root, S Z + Z S = G has Z = (G + s W G W) / (2 t)."""
        (u, v, twin, w), (inverse, s, shrink) = _entries(upstream), self._root(inputs[0], True)
        g: Entries = u, v.lerp_(twin, 0.5), w
        g, gain = (_sandwich(inverse, g), shrink.div_(-2)) if self.is_inverse else (g, shrink.div_(2))
        assert room[0] is not None
        _write(
            [t.addcmul_(s, other).mul_(gain) for t, other in zip(g, _sandwich(inverse, g), strict=True)],
            room[0],
        )
        return s


class Covariances(ClosedForm):
    def _met(self, inputs: Sequence[Tensor]) -> tuple[Sequence[tuple[Entries, Tensor]], Tensor, Tensor]:
        """Each side with its s, Tr (A B)^(1/2) and the distance."""
        (a, traces, sa), (b, trace, sb) = map(self.admitted, inputs)
        nuclear = (a[1] * b[1]).addcmul_(sa, sb).mul_(2).addcmul_(a[0], b[0]).addcmul_(a[2], b[2]).sqrt_()
        distance = squared_distance(traces.add_(trace), nuclear)
        slack = torch.sub(distance, traces, alpha=NEAR, out=traces).sqrt_()
        return [(a, sa), (b, sb)], nuclear.add_(slack, alpha=0), distance.add_(slack, alpha=0)

    def solve(self, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        return result.view(-1).copy_(self._met(inputs)[2])

    def slopes(self, upstream: Tensor, inputs: Sequence[Tensor], room: Sequence[Tensor | None]) -> Tensor:
        sides, nuclear, _ = self._met(inputs)
        gain = upstream.view(-1).double()
        shrink = (gain / nuclear).neg_()
        for ((p, q, r), own), ((u, v, w), other), gradient in zip(sides, sides[::-1], room, strict=True):
            if gradient is not None:
                ratio = other / own
                first, last = (t.addcmul(ratio, twin).mul_(shrink).add_(gain) for t, twin in ((u, r), (w, p)))
                _write([first, v.addcmul(ratio, q, value=-1).mul_(shrink), last], gradient)
        return nuclear
