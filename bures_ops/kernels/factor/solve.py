"""R W = B for a pivoted Cholesky factor R, in float64.

Tiling: a program owns COLUMNS columns of W and fills them BLOCK pivots at a time, last first. Each diagonal
block is inverted by products, so no step works on a single row. Cost: 2 d^2 flops a column; 1 launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.products import any_scale_dot, product_tile
from ..common.tiles import count, load_tile, locate, store_tile
from .panels import Pivoted


def solve(factor: Pivoted, b: Tensor) -> Tensor:
    w: Tensor = factor.r.new_empty(b.shape)
    d, width = b.shape[-2:]
    config = tuning.solve(d, w.device)
    programs = b.numel() // (d * width) * config.count("COLUMNS", width)
    launch(_solve, config, programs, factor, b, w, d, width)
    return w


def transports(x: Pivoted, y: Pivoted, p: Tensor, first: int, sides: int) -> Tensor:
    """Rx^+ P Ry for side 0 and Ry^+ P^T Rx for side 1, stacked for `sides` sides from `first` on."""
    d = p.shape[-1]
    b, w = (x.r.new_empty((sides, *p.shape)) for _ in range(2))
    entries = p.numel() // (d * d)
    config = tuning.solve(d, w.device)
    programs = sides * entries * config.count("COLUMNS", d)
    launch(_transport, config, programs, x, y, p, b, w, first, entries, d)
    result: Tensor = w
    return result


@triton.jit
def _solve(
    factor: Pivoted,
    b: tl.tensor,
    w: tl.tensor,
    d: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, _, strip = locate(tl.program_id(0), 1, count(width, COLUMNS))
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    _substitute(factor, entry, b + entry * d * width, w + entry * d * width, columns, d, width, BLOCK)


@triton.jit
def _transport(
    x: Pivoted,
    y: Pivoted,
    p: tl.tensor,
    b: tl.tensor,
    w: tl.tensor,
    first: tl.tensor,
    entries: tl.tensor,
    d: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    matrix, _, strip = locate(tl.program_id(0), 1, count(d, COLUMNS))
    entry, side = matrix % entries, first + matrix // entries
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    p, b, w = p + entry * d * d, b + matrix * d * d, w + matrix * d * d
    for top in range(0, d, BLOCK):
        rows = top + tl.arange(0, BLOCK)
        if side == 0:
            tile = product_tile(p, y.r + entry * d * d, rows, columns, (d, d, d), BLOCK)
        else:
            tile = product_tile(p, x.r + entry * d * d, rows, columns, (d, d, d), BLOCK, True)
        store_tile(b, rows, columns, d, d, tile)
    if side == 1:
        x = y
    _substitute(x, entry, b, w, columns, d, d, BLOCK)


@triton.jit
def _substitute(
    factor: Pivoted,
    entry: tl.tensor,
    b: tl.tensor,
    w: tl.tensor,
    columns: tl.tensor,
    d: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The rows of W that are not yet known are zero, so whole rows of R can be used as they are stored."""
    r, pivots = factor.r + entry * d * d, factor.pivots + entry * d
    for top in range(0, d, BLOCK):
        zeros = tl.full((BLOCK, columns.shape[0]), 0, tl.float64)
        store_tile(w, top + tl.arange(0, BLOCK), columns, d, width, zeros)
    blocks = count(d, BLOCK)
    for done in range(blocks):
        tl.debug_barrier()
        rows = (blocks - 1 - done) * BLOCK + tl.arange(0, BLOCK)
        order = tl.load(pivots + rows, rows < d, -1)
        # Pivots come from the caller and become addresses. As unsigned, a negative one is past the end too.
        live = order.to(tl.uint32) < d
        rest = load_tile(b, rows, columns, d, width).to(tl.float64)
        rest -= product_tile(r, w, rows, columns, (d, d, width), BLOCK)
        triangle = tl.load(
            (r + rows.to(tl.int64) * d)[:, None] + order[None, :], live[:, None] & live[None, :], 0.0
        )
        diagonal = tl.load(r + rows.to(tl.int64) * d + order, live, 1.0)
        found = any_scale_dot(_inverse(triangle, diagonal), tl.where(live[:, None], rest, 0.0))
        tl.debug_barrier()
        targets = (w + order.to(tl.int64) * width)[:, None] + columns[None, :]
        tl.store(targets, found, live[:, None] & (columns < width)[None, :])


@triton.jit
def _inverse(triangle: tl.tensor, diagonal: tl.tensor) -> tl.tensor:
    """Each round joins the inverses of neighbouring diagonal blocks into that of a block twice the size."""
    BLOCK: tl.constexpr = diagonal.shape[0]
    apart = tl.arange(0, BLOCK)[:, None] ^ tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(apart == 0, (1.0 / diagonal)[:, None], 0.0)
    size = 1
    while size < BLOCK:
        corners = tl.where((apart >= size) & (apart < 2 * size), triangle, 0.0)
        inverse -= any_scale_dot(inverse, any_scale_dot(corners, inverse))
        size *= 2
    return inverse
