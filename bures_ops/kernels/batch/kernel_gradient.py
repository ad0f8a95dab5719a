"""The backward pass of the kernel expression: H = P Y for the first side, and P^T X for the second.

Tiling: a program makes one TILE x TILE tile of H, preparing the other side's rows as it loads them. Those of
the first tile column also leave the rows' weights. Cost: 2 n m d flops a side, three times over in float16;
with `pull_back`, 2 launches for both sides.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.products import LIFT, bounded_dot
from ..common.tiles import aligned, count, load_tile, locate, store_tile
from .operands import operand, operand_scales, overall_scale
from .pull_back import Side, new_sides, pull_back, store_weights
from .rows import Rows


def kernel_gradients(
    x: Rows, y: Rows, p: Tensor, m: Tensor, upstream: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    sides = new_sides(x, y, needs)
    d = x.data.shape[-1]
    config = tuning.product(p.dtype, max(x.n, y.n))
    strips = upstream.numel() * config.count("TILE", d)
    for_x, for_y = (strips * config.count("TILE", side.n) * needs[i] for i, side in enumerate((x, y)))
    align = tuning.alignment(config, x.n, y.n, d)
    launch(_kernel_products, config, for_x + for_y, *sides, p, m, upstream, for_x, d, ALIGN=align)
    return pull_back(*sides, needs)


@triton.jit
def _kernel_products(
    x: Side,
    y: Side,
    p: tl.tensor,
    m: tl.tensor,
    upstream: tl.tensor,
    x_programs: tl.tensor,
    d: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < x_programs:
        _side(x, y.rows, (p, m, upstream, d), program, TILE, DEPTH, ALIGN, False)
    else:
        _side(y, x.rows, (p, m, upstream, d), program - x_programs, TILE, DEPTH, ALIGN, True)


@triton.jit
def _side(
    own: Side,
    other: Rows,
    shared: tl.tuple,
    program: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    p, m, upstream, d = shared
    n, k, d = aligned(own.rows.n, ALIGN), aligned(other.n, ALIGN), aligned(d, ALIGN)
    entry, i, j = locate(program, count(n, TILE), count(d, TILE))
    p, m = p + entry * n * k, m + entry * n * k
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    total = tl.full((TILE, TILE), 0, p.dtype.element_ty)
    overall = overall_scale(other, entry)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        right = operand(
            other, entry, inner, columns, d, operand_scales(other, entry, inner, overall, total.dtype)
        )
        total += bounded_dot(load_tile(p, rows, inner, n, k, TRANSPOSED) * LIFT, right)
    store_tile(own.h + entry * n * d, rows, columns, n, d, total * (1 / (LIFT * LIFT)))
    if j == 0:  # <U[i], H[i]> is <P[i], M[i]>, so it needs none of the other programs' tiles
        dots = tl.full((TILE,), 0, tl.float64)
        for start in range(0, k, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            terms = load_tile(p, rows, inner, n, k, TRANSPOSED) * load_tile(m, rows, inner, n, k, TRANSPOSED)
            dots += tl.sum(terms, 1).to(tl.float64)
        store_weights(own, other, entry, rows, dots, upstream)
