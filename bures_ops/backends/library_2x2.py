"""Definite 2 x 2 matrices in closed form, on one tensor for each entry.

With s the root of det A and t that of Tr A + 2 s, the root of A is (A + s I) / t. Likewise Tr (A B)^(1/2) is
the root of Tr A B + 2 sa sb, and the map from B to A is (A + adj(B) sa / sb) over that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tolerances import F32, F64, NARROW_NEAR, NARROW_THICKNESS, NEAR, PLAIN_SQUARE, ROOT_BOUND_SPAN
from .formulas import squared_distance
from .library_plans import spoil
from .plans import Problem

# The most input that a CPU takes at once. The temporaries of more would be fresh pages at every call.
BLOCK_BYTES = 2**21

Entries = Sequence[Tensor]  # the first variance, the covariance and the second variance
Room = Sequence[Tensor | None]
Slacks = list[Tensor]  # a problem is refused unless each of these is plainly positive for it


def _entries(a: Tensor, dtype: torch.dtype) -> Tensor:
    """With a third dimension, the copy avoids torch's own transposition, which is five times as slow."""
    return a.view(1, -1, 4).mT.to(dtype, copy=True, memory_format=torch.contiguous_format)[0]


def _write(entries: Entries, out: Tensor | None) -> None:
    assert out is not None
    for place, index in zip(out.unbind(1), (0, 1, 1, 2), strict=True):
        place.copy_(entries[index])


def _each(function: Callable[[Tensor], Any], tensors: Room) -> list[Any]:
    return [None if t is None else function(t) for t in tensors]


def _sandwich(bread: Entries, filling: Entries) -> Entries:
    (p, q, r), (u, v, w) = bread, filling
    first, second = (p * u).addcmul_(q, v), (p * v).addcmul_(q, w)
    last = (q * u).addcmul_(r, v, value=2).mul_(q).addcmul_(r * r, w)
    return (first * p).addcmul_(second, q), first.mul_(q).addcmul_(second, r), last


class ClosedForm(ABC):
    """It works in the input's dtype. Where float32 has too few digits, it tries again in float64."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        reach, self.can_look, self.skew = problem.reach, can_look, problem.rule.skew
        self.count = math.prod(problem.shapes[0][:-2])
        self.is_inverse = reach is not None and reach.inverse
        least = ROOT_BOUND_SPAN if reach is None else max(reach.least, reach.definite_cut)
        least = max(2 * problem.rule.sure, least)
        self.least = {F32: max(least, NARROW_THICKNESS), F64: least}

    @abstractmethod
    def solve(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks: ...

    @abstractmethod
    def slopes(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks:
        """The last input is the upstream gradient."""

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        return self._in_blocks(self.solve, inputs, [result])

    def backward(self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Room) -> bool:
        return self._in_blocks(self.slopes, [*inputs, upstream.contiguous()], gradients)

    @torch.inference_mode()
    def _in_blocks(self, work: Callable[..., Slacks], inputs: Sequence[Tensor], room: Room) -> bool:
        def block(tensors: Room, start: int) -> Room:
            return _each(lambda t: t.view(self.count, -1)[start : start + size], tensors)

        first, refuses = inputs[0], False
        dtype = first.dtype if self.can_look(first) else F64
        size = math.ceil(self.count / math.ceil(first.nbytes / BLOCK_BYTES)) if first.is_cpu else self.count
        for start in range(0, self.count, size):
            refuses |= self._refuses(work, dtype, block(inputs, start), block(room, start))
        return refuses

    def _refuses(self, work: Callable[..., Slacks], dtype: torch.dtype, inputs: Room, room: Room) -> bool:
        def is_plain(slacks: Sequence[Tensor]) -> Tensor:
            least, most = torch.stack([*slacks]).aminmax(dim=0)
            return (least > 1 / PLAIN_SQUARE[dtype]) & (most < PLAIN_SQUARE[dtype])

        slacks = work(dtype, inputs, room)
        if self.can_look(slacks[0]) and is_plain([end for t in slacks for end in t.aminmax()]):
            return False
        refused = ~is_plain(slacks)
        if dtype == F64:
            _each(lambda t: spoil(t, refused), room)
            return True
        index = refused.nonzero()[:, 0]
        inputs, own = (_each(lambda t: t.index_select(0, index), each) for each in (inputs, room))
        refuses = self._refuses(work, F64, inputs, own)
        for place, t in zip(room, own, strict=True):
            if place is not None:
                place.index_copy_(0, index, t)
        return refuses

    def admitted(self, a: Tensor, dtype: torch.dtype) -> tuple[Entries, Tensor, Tensor, Slacks]:
        """The symmetric part, its trace, and its determinant."""
        p, q, twin, r = _entries(a, dtype)
        trace, gap = p + r, twin.sub_(q)
        determinant = (p * r).addcmul_(q.add_(gap, alpha=0.5), q, value=-1)
        thickness = torch.addcmul(determinant, trace, trace, value=-self.least[dtype])
        symmetry = torch.sub(trace, gap.abs_(), alpha=1 / self.skew, out=gap)
        return (p, q, r), trace, determinant, [thickness, symmetry]


class Roots(ClosedForm):
    def _root(self, a: Tensor, dtype: torch.dtype, inverse: bool) -> tuple[Entries, Tensor, Tensor, Slacks]:
        """Then s and 1 / t."""
        (p, q, r), trace, determinant, slacks = self.admitted(a, dtype)
        shrink = trace.add_(s := determinant.sqrt_(), alpha=2).rsqrt_()
        scale, entries = (shrink / s, (r, q.neg_(), p)) if inverse else (shrink, (p, q, r))
        p.add_(s), r.add_(s)
        return [t.mul_(scale) for t in entries], s, shrink, slacks

    def solve(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks:
        root, *_, slacks = self._root(inputs[0], dtype, self.is_inverse)
        _write(root, room[0])
        return slacks

    def slopes(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks:
        """With W the inverse root, S Z + Z S = G has Z = (G + s W G W) / (2 t)."""
        u, v, twin, w = _entries(inputs[1], dtype)
        inverse, s, shrink, slacks = self._root(inputs[0], dtype, True)
        g: Entries = u, v.lerp_(twin, 0.5), w
        g, gain = (_sandwich(inverse, g), shrink.div_(-2)) if self.is_inverse else (g, shrink.div_(2))
        _write(
            [t.addcmul_(s, other).mul_(gain) for t, other in zip(g, _sandwich(inverse, g), strict=True)],
            room[0],
        )
        return slacks


class Covariances(ClosedForm):
    def _met(
        self, dtype: torch.dtype, inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Any], Tensor, Tensor, Tensor, Slacks]:
        """Each side with its determinant, sa sb, Tr (A B)^(1/2) and the distance."""
        (a, traces, first, slacks), (b, trace, second, more) = (self.admitted(t, dtype) for t in inputs[:2])
        both = (first * second).sqrt_()
        square = torch.addcmul(both, a[1], b[1]).mul_(2).addcmul_(a[0], b[0]).addcmul_(a[2], b[2])
        distance = squared_distance(traces.add_(trace), nuclear := square.sqrt_())
        apart = torch.sub(distance, traces, alpha=NEAR if dtype == F64 else NARROW_NEAR, out=traces)
        return [(a, first), (b, second)], both, nuclear, distance, [*slacks, *more, apart]

    def solve(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks:
        *_, distance, slacks = self._met(dtype, inputs)
        _each(lambda t: t.view(-1).copy_(distance), room)
        return slacks

    def slopes(self, dtype: torch.dtype, inputs: Sequence[Tensor], room: Room) -> Slacks:
        sides, both, nuclear, gain, slacks = self._met(dtype, inputs)
        shrink = torch.div(gain.copy_(inputs[2].view(-1)), nuclear, out=nuclear).neg_()
        for ((p, q, r), own), ((u, v, w), _), gradient in zip(sides, sides[::-1], room, strict=True):
            if gradient is not None:
                ratio = torch.div(both, own, out=own)
                first, last = (gain.addcmul(t.addcmul(ratio, twin), shrink) for t, twin in ((u, r), (w, p)))
                _write([first, v.addcmul(ratio, q, value=-1).mul_(shrink), last], gradient)
        return slacks
