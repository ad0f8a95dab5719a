"""Routes for a distance: each side is described once, however many pairs it is in, and then pairs meet.

Where leading dimensions broadcast, the pairs are taken a block at a time, so memory does not grow with them.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.reference import Backend
from .route import Route, Spec

# A block's copies of both sides hold about this many elements. Its temporaries are a few times that.
BLOCK_ELEMENTS = 2**21
# Broadcast pairs keep what backward needs of them up to this many elements.
KEPT_ELEMENTS = 2**23

Block = tuple[slice, ...]


def are_matched(x: Tensor, y: Tensor) -> bool:
    """Whether the problems pair off one to one."""
    return x.ndim == 2 or x.shape[:-2] == y.shape[:-2]


class PairRoute(Route):
    """`Side` and `Meeting` are named tuples. A side begins with its input, `values`.

    With `options.keeps` false, the meetings are stored empty and `backward` makes them again.
    """

    inputs, needs_result = ("x", "y"), False
    Side: Any
    Meeting: Any

    def __init__(self) -> None:
        kept = self.Side._fields[1:]
        self.state = (*(f"{side}_{name}" for side in self.inputs for name in kept), *self.Meeting._fields)

    @abstractmethod
    def side_layout(self, values: Spec, wide: torch.dtype) -> list[Spec]:
        """The fields of a side, after `values`."""

    @abstractmethod
    def meeting_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        """The shape of each matrix in one pair's meeting."""

    @abstractmethod
    def describe(self, backend: Backend, x: Tensor, y: Tensor, options: Any) -> tuple[Any, Any]:
        """Both sides. Their leading dimensions may differ."""

    @abstractmethod
    def meet(self, backend: Backend, x: Any, y: Any, options: Any) -> tuple[Tensor, Any]:
        """The distances and meetings of sides with the same leading dimensions.

        Without `options.keeps`, a meeting may hold anything.
        """

    @abstractmethod
    def slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Any,
    ) -> list[Tensor]:
        """For each side that `needs` asks for, a term that adds up over pairs."""

    def gradients(
        self, backend: Backend, x: Any, y: Any, slopes: list[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients, from the sums of the slopes."""
        return slopes

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        """Without broadcasting, the meetings are no larger than the inputs."""
        x, y = inputs
        if not wanted or x.shape[:-2] == y.shape[:-2]:
            return wanted
        pairs = math.prod(map(torch.sym_max, x.shape[:-2], y.shape[:-2]))
        return bool(pairs * len(self.Meeting._fields) * math.prod(self.meeting_shape(x, y)) <= KEPT_ELEMENTS)

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        x, y = inputs
        return [x, Spec((*y.shape[:-1], x.shape[-1]), x.dtype)]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> list[Spec]:
        x, y = inputs
        pairs = tuple(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
        meeting = Spec((*pairs, *(self.meeting_shape(x, y) if options.keeps else (0, 0))), x.dtype)
        sides = [*self.side_layout(x, wide), *self.side_layout(y, wide)]
        return [Spec(pairs, x.dtype), *sides, *[meeting] * len(self.Meeting._fields)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
        first, second = inputs
        x, y = self.describe(backend, first, second, options)
        if are_matched(first, second):
            value, meeting = self.meet(backend, x, y, options)
            meeting = meeting if options.keeps else [value.new_empty(*value.shape, 0, 0) for _ in meeting]
            return [value, *x[1:], *y[1:], *meeting]
        specs = self.layout([Spec(t.shape, t.dtype) for t in inputs], first.dtype, options)
        value, *kept = (
            first.new_empty(s.shape) for s in (specs[0], *specs[len(specs) - len(self.Meeting._fields) :])
        )
        for block, part_x, part_y in self._parts(value.shape, x, y):
            value[block], meeting = self.meet(backend, part_x, part_y, options)
            for whole, part in zip(kept, meeting, strict=True) if options.keeps else ():
                whole[block] = part
        return [value, *x[1:], *y[1:], *kept]

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Any,
    ) -> list[Tensor]:
        count = len(self.Side._fields) - 1
        x, y = self.Side(inputs[0], *state[:count]), self.Side(inputs[1], *state[count : 2 * count])
        kept = self.Meeting(*state[2 * count :])
        if options.keeps and are_matched(x.values, y.values):
            slopes = self.slopes(backend, upstream, x, y, kept, needs, options)
        else:
            slopes = self._summed_slopes(backend, upstream, x, y, kept, needs, options)
        return self.gradients(backend, x, y, slopes, needs)

    def _summed_slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        kept: Any,
        needs: Sequence[bool],
        options: Any,
    ) -> list[Tensor]:
        totals: list[Tensor] = []
        for block, part_x, part_y in self._parts(upstream.shape, x, y):
            if options.keeps:
                meeting = self.Meeting(*(t[block].contiguous() for t in kept))
            else:
                meeting = self.meet(backend, part_x, part_y, options._replace(keeps=True))[1]
            parts = self.slopes(
                backend, upstream[block].contiguous(), part_x, part_y, meeting, needs, options
            )
            sides = itertools.compress((x, y), needs)
            totals = totals or [
                part.new_zeros(*side.values.shape[:-2], *part.shape[-2:])
                for part, side in zip(parts, sides, strict=True)
            ]
            for total, part in zip(totals, parts, strict=True):
                target = within(total, block)
                target += part.sum_to_size(target.shape)
        return totals

    def _parts(self, pairs: Sequence[int], x: Any, y: Any) -> Iterator[tuple[Block, Any, Any]]:
        """Each block of pairs, with a contiguous copy of both sides for every pair in it."""
        per_pair = sum(math.prod(t.shape[len(pairs) :]) for t in (*x, *y))
        per_pair += math.prod(
            self.meeting_shape(*(Spec(side.values.shape, side.values.dtype) for side in (x, y)))
        )
        for block in blocks(pairs, BLOCK_ELEMENTS // per_pair):
            shape = [part.stop - part.start for part in block]
            copies = (
                self.Side(
                    *(within(t, block).expand((*shape, *t.shape[len(pairs) :])).contiguous() for t in side)
                )
                for side in (x, y)
            )
            yield block, next(copies), next(copies)


def in_blocks(function: Callable[..., Sequence[Tensor]], stack: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """`function` of a stack of matrices and of tensors that go with it, with temporaries of bounded size."""
    if stack.ndim == 2 or stack.numel() <= BLOCK_ELEMENTS:
        return function(stack, *others)
    leading, found = stack.shape[:-2], list[Tensor]()
    for block in blocks(leading, BLOCK_ELEMENTS // stack.shape[-2:].numel()):
        parts = function(*(t[block].contiguous() for t in (stack, *others)))
        found = found or [part.new_empty((*leading, *part.shape[len(leading) :])) for part in parts]
        for whole, part in zip(found, parts, strict=True):
            whole[block] = part
    return found


def blocks(shape: Sequence[int], most: int) -> Iterator[Block]:
    """Boxes that tile `shape`, each with at most `most` cells, or with one."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = max(min(size, most), 1)
        cuts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        most //= step
    return itertools.product(*cuts)


def within(t: Tensor, block: Block) -> Tensor:
    return t[tuple(slice(None) if size == 1 else part for size, part in zip(t.shape, block, strict=False))]
