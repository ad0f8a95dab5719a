"""Work on stacks of matrices that broadcast, with temporaries of bounded size."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..linalg import pairs

Shape = Sequence[int]
# Up to this size, a kernel's packing costs more than torch's whole product.
SMALL = 32


def joint(first: Shape, second: Shape) -> tuple[int, ...]:
    """The broadcast of two shapes. `torch.broadcast_shapes` takes as long as a small problem."""
    return tuple(first if first == second else torch.broadcast_shapes(first, second))


def spread(t: Tensor, leading: Shape) -> Tensor:
    """A contiguous `t` with these leading dimensions."""
    shape, dims = t.shape, len(leading)
    return (t if shape[:dims] == leading else t.expand((*leading, *shape[dims:]))).contiguous()


def per_block(elements: int) -> int:
    """How many problems of that many elements a block holds. Each has some tens of wide temporaries."""
    return max(pairs.BLOCK_ELEMENTS // 4 // elements, 1)


def summed(
    function: Callable[..., Sequence[Tensor]],
    problems: Shape,
    elements: int,
    inputs: Sequence[Tensor],
    leading: Sequence[Shape],
) -> Sequence[Tensor]:
    """`function` of inputs that broadcast to `problems`, with each result summed to its `leading` shape."""
    dims, most = len(problems), per_block(elements)
    if math.prod(problems) <= most and all(shape == problems for shape in leading):
        return function(*(spread(t, problems) for t in inputs))
    totals: list[Tensor] = []
    for block in pairs.blocks(problems, most):
        shape = [cut.stop - cut.start for cut in block]
        parts = function(*(spread(pairs.within(t, block), shape) for t in inputs))
        totals = totals or [
            part.new_zeros((*own, *part.shape[dims:])) for part, own in zip(parts, leading, strict=True)
        ]
        for total, part in zip(totals, parts, strict=True):
            target = pairs.within(total, block)
            target += part.sum_to_size(target.shape)
    return totals


def product(backend: Backend, first: Tensor, *others: Tensor) -> Tensor:
    """The product of wide matrices, from left to right. Each is contiguous, or the `.mT` of such a one."""
    is_small = first.shape[-1] <= SMALL and first.dtype is torch.float64 and first.is_cpu
    for other in others:
        first = first @ other if is_small else backend.matmul(first, other, first.dtype)
    return first
