"""Work on stacks that broadcast, a block of problems at a time, so that memory does not grow with them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# A block's problems hold about this many elements. Its temporaries are a few times that.
BLOCK_ELEMENTS = 2**21

Shape = Sequence[int]
Block = tuple[slice, ...]


def joint(first: Shape, second: Shape) -> tuple[int, ...]:
    """The broadcast of two shapes. `torch.broadcast_shapes` takes as long as a small problem."""
    return tuple(first if first == second else torch.broadcast_shapes(first, second))


def spread(t: Tensor, leading: Shape) -> Tensor:
    """A contiguous `t` with these leading dimensions."""
    shape, dims = t.shape, len(leading)
    return (t if shape[:dims] == leading else t.expand((*leading, *shape[dims:]))).contiguous()


def per_block(elements: int) -> int:
    return max(BLOCK_ELEMENTS // max(elements, 1), 1)


def blockwise(
    function: Callable[..., Sequence[Tensor]],
    problems: Shape,
    elements: int,
    inputs: Sequence[Tensor],
    leading: Sequence[Shape] | None = None,
) -> Sequence[Tensor]:
    """`function` of inputs that broadcast to `problems`, which have so many `elements` each.

    With `leading`, each result is summed down to those leading dimensions.
    """
    dims, most = len(problems), per_block(elements)
    if not elements or math.prod(problems) <= most:
        parts = function(*(spread(t, problems) for t in inputs))
        if leading is None:
            return parts
        return [
            t if own == problems else t.sum_to_size((*own, *t.shape[dims:]))
            for t, own in zip(parts, leading, strict=True)
        ]
    totals: list[Tensor] = []
    for block in blocks(problems, most):
        shape = [cut.stop - cut.start for cut in block]
        parts = function(*(spread(_within(t, block), shape) for t in inputs))
        totals = totals or [
            part.new_zeros((*own, *part.shape[dims:]))
            for part, own in zip(parts, leading or [problems] * len(parts), strict=True)
        ]
        for total, part in zip(totals, parts, strict=True):
            target = _within(total, block)
            target += part.sum_to_size(target.shape)
    return totals


def blocks(shape: Shape, most: int) -> Iterator[Block]:
    """Boxes that tile `shape`, each with at most `most` cells, or with one."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = max(min(size, most), 1)
        cuts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        most //= step
    return itertools.product(*cuts)


def _within(t: Tensor, block: Block) -> Tensor:
    return t[tuple(slice(None) if size == 1 else part for size, part in zip(t.shape, block, strict=False))]
