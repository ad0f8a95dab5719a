"""The kernels of the tiled Newton-Schulz iteration. `polar_tiled` holds their order.

Tiling: a program makes one TILE x TILE tile, DEPTH terms at a time. G and H are symmetric, so only their
lower tiles are computed, and mirrored. Cost for a k x l matrix: 3 k^2 l + k^3 flops a step, three times over
in float16.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.products import LIFT
from ..common.tiles import locate, reciprocal_or_zero, wide
from .planes import Planes, load_planes, planes_product, store_planes


class Wide(NamedTuple):
    """A contiguous matrix, seen with its shorter side first."""

    data: Any
    short: Any
    long: Any
    short_stride: Any
    long_stride: Any


@triton.jit
def _entries(m: Wide, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    down, across = rows.to(tl.int64) * m.short_stride, columns.to(tl.int64) * m.long_stride
    pointers = (m.data + entry * m.short * m.long + down)[:, None] + across[None, :]
    return pointers, (rows < m.short)[:, None] & (columns < m.long)[None, :]


@triton.jit
def pack(
    m: Wide, x: Planes, busy: tl.tensor, programs: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """X = M / max |M|. Each program finds that maximum for itself, which saves a launch.

    A matrix of zeros is marked as not `busy`, and the programs of its steps end at once.
    """
    entry, _, share = locate(tl.program_id(0), 1, programs)
    size = m.short.to(tl.int64) * m.long
    peaks = tl.full((BLOCK,), 0, m.data.dtype.element_ty)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        sizes = tl.abs(tl.load(m.data + entry * size + at, at < size, 0.0))
        peaks = tl.maximum(peaks, tl.where(sizes == sizes, sizes, 1.0))  # a NaN is not idle
    shrink = reciprocal_or_zero(tl.max(peaks))
    tl.store(busy + entry, (tl.max(peaks) != 0).to(tl.int32), share == 0)
    for tile in range(share, x.down * x.across, programs):
        rows = tile // x.across * TILE + tl.arange(0, TILE)
        columns = tile % x.across * TILE + tl.arange(0, TILE)
        pointers, inside = _entries(m, entry, rows, columns)
        store_planes(x, entry, rows, columns, tl.load(pointers, inside, 0.0) * shrink * LIFT, TILE)


@triton.jit
def symmetric_step(
    a: Planes,
    out: Planes,
    busy: tl.tensor,
    squares: tl.tensor,
    role: tl.tensor,
    constant: tl.tensor,
    linear: tl.tensor,
    quadratic: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """constant I + linear A + quadratic A A^T.

    Role 1 also leaves each tile's sum of squares in `squares`. Role 2 first divides A by the norm they add up
    to.
    """
    entry, i, j = locate(tl.program_id(0), out.down, out.down)
    if (j > i) | (tl.load(busy + entry) == 0):
        return
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    tile = planes_product(a, a, entry, rows, columns, DEPTH, True)
    shrink = wide(1.0)
    if role == 2:
        shrink = inverse_norm(squares, entry, out.down)
    tile *= (wide(quadratic) * shrink * shrink * (1 / LIFT)).to(tile.dtype)
    if linear != 0:
        tile += (wide(linear) * shrink).to(tile.dtype) * load_planes(a, entry, rows, columns, TILE)
    tile = tl.where(rows[:, None] == columns[None, :], tile + (wide(constant) * LIFT).to(tile.dtype), tile)
    store_planes(out, entry, rows, columns, tile, TILE)
    if j < i:
        store_planes(out, entry, columns, rows, tl.trans(tile), TILE)
    if role == 1:
        total = tl.sum(tile * tile) * (1 / (LIFT * LIFT))
        tl.store(squares + (entry * out.down + i) * out.down + j, total)
        tl.store(squares + (entry * out.down + j) * out.down + i, total, j < i)


@triton.jit
def update(
    h: Planes,
    x: Planes,
    out: Planes,
    p: Wide,
    busy: tl.tensor,
    squares: tl.tensor,
    first_gain: tl.tensor,
    last: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """H X, into P if this is the last step. Given a `first_gain`, times the root of that over G's norm."""
    entry, i, j = locate(tl.program_id(0), x.down, x.across)
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    if tl.load(busy + entry) == 0:
        store_zeros(p, entry, rows, columns, last)
        return
    tile = planes_product(h, x, entry, rows, columns, DEPTH, False) * (1 / LIFT)
    if first_gain != 0:
        tile *= tl.sqrt(wide(first_gain) * inverse_norm(squares, entry, x.down)).to(tile.dtype)
    store_step(out, p, entry, rows, columns, tile, last, TILE)


@triton.jit
def store_step(
    out: Planes,
    p: Wide,
    entry: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    last: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if last:
        pointers, inside = _entries(p, entry, rows, columns)
        tl.store(pointers, tile * (1 / LIFT), inside)
    else:
        store_planes(out, entry, rows, columns, tile, TILE)


@triton.jit
def store_zeros(p: Wide, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, last: tl.tensor) -> None:
    if last:
        pointers, inside = _entries(p, entry, rows, columns)
        tl.store(pointers, 0.0, inside)


@triton.jit
def inverse_norm(squares: tl.tensor, entry: tl.tensor, down: tl.tensor) -> tl.tensor:
    size = down * down
    total = tl.full((128,), 0, tl.float64)
    for start in range(0, size, 128):
        at = start + tl.arange(0, 128)
        total += tl.load(squares + entry * size + at, at < size, 0.0)
    return reciprocal_or_zero(tl.sqrt(tl.sum(total)))
