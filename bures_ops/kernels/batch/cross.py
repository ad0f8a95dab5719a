"""M = X Y^T of the unit rows, straight from the raw values.

Tiling: a program makes one TILE x TILE tile from its share of the d features; a long d is split so that the
few tiles of M still fill the card. Cost: 2 n m d flops, three times over in float16; 1 or 2 launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.partial_sums import sum_parts
from ..common.products import LIFT, bounded_dot
from ..common.tiles import aligned, count, locate, store_tile
from .operands import operand, operand_scales, overall_scale
from .rows import Rows


def cross(x: Rows, y: Rows, dtype: torch.dtype) -> Tensor:
    values = x.data
    d, entries = values.shape[-1], x.trace.numel()
    config = tuning.product(dtype, max(x.n, y.n))
    tiles = entries * config.count("TILE", x.n) * config.count("TILE", y.n)
    parts, share = tuning.split(d, tiles, values.device)
    m: Tensor = values.new_empty((*values.shape[:-1], y.n), dtype=dtype)
    out = m if parts == 1 else m.new_empty((entries, parts, x.n, y.n))
    launch(_cross, config, tiles * parts, x, y, out, d, parts, share, ALIGN=tuning.alignment(config, d))
    if parts > 1:
        sum_parts(out, m)
    return m


@triton.jit
def _cross(
    x: Rows,
    y: Rows,
    out: tl.tensor,
    d: tl.tensor,
    parts: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    matrix, i, j = locate(tl.program_id(0), count(x.n, TILE), count(y.n, TILE))
    entry, first = matrix // parts, (matrix % parts).to(tl.int32) * aligned(share, DEPTH)
    d = aligned(d, ALIGN)
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    total = tl.full((TILE, TILE), 0, out.dtype.element_ty)
    x_scales = operand_scales(x, entry, rows, overall_scale(x, entry), total.dtype)
    y_scales = operand_scales(y, entry, columns, overall_scale(y, entry), total.dtype)
    for start in range(0, tl.minimum(share, d - first), DEPTH):
        inner = first + start + tl.arange(0, DEPTH)
        left = operand(x, entry, rows, inner, d, x_scales)
        right = operand(y, entry, columns, inner, d, y_scales)
        total += bounded_dot(left, tl.trans(right))
    store_tile(out + matrix * x.n * y.n, rows, columns, x.n, y.n, total * (1 / (LIFT * LIFT)))
