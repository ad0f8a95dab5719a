"""The sum of the parts of a split reduction, in a fixed order, so that results repeat bit for bit.

Tiling: a program adds BLOCK neighbouring elements, PARTS parts at a time. Cost: one read of the parts.
"""

import triton
import triton.language as tl
from torch import Tensor

from . import tuning
from .launch import launch
from .tiles import count, load_tile, locate


def sum_parts(parts: Tensor, out: Tensor) -> None:
    """(matrices, parts, rows, columns) into (matrices, rows, columns)."""
    matrices, number, rows, columns = parts.shape
    config = tuning.PARTIAL_SUMS
    launch(
        _sum_parts,
        config,
        matrices * config.count("BLOCK", rows * columns),
        parts,
        out,
        number,
        rows * columns,
    )


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    matrix, _, block = locate(tl.program_id(0), 1, count(size, BLOCK))
    elements = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((PARTS, BLOCK), 0, out.dtype.element_ty)
    for start in range(0, number, PARTS):
        total += load_tile(
            parts + matrix * number * size, start + tl.arange(0, PARTS), elements, number, size
        )
    tl.store(out + matrix * size + elements, tl.sum(total, 0), elements < size)
