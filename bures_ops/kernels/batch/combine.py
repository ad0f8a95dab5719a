"""The distance from the traces and <P, M>.

Tiling: one program per batch entry, BLOCK elements at a time. Cost: one read of P and M.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from .rows import Rows, size_of


def combine(x: Rows, y: Rows, p: Tensor, m: Tensor) -> Tensor:
    out = m.new_empty(m.shape[:-2])
    size = m.shape[-2] * m.shape[-1]
    launch(_combine, tuning.overlap(m.dtype, size), out.numel(), x, y, p, m, out, size)
    return out


@triton.jit
def _combine(
    x: Rows, y: Rows, p: tl.tensor, m: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    entry = tl.program_id(0).to(tl.int64)
    p, m = p + entry * size, m + entry * size
    overlap = tl.full((), 0, tl.float64)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        overlap += tl.sum(tl.load(p + at, at < size, 0.0) * tl.load(m + at, at < size, 0.0)).to(tl.float64)
    a, b = size_of(x, entry), size_of(y, entry)
    distance = a * a + b * b - 2 * a * b * overlap
    tl.store(out + entry, tl.where(distance < 0, 0.0, distance))  # tl.maximum would drop a NaN
