"""One panel of a float64 pivoted Cholesky factor. `panels` holds the method.

Tiling: one program per matrix makes the panel's rows one after another, COLUMNS columns at a time, and reads
its earlier rows back through the cache. Cost: a barrier and a search for the next pivot per row.
"""

import triton
import triton.language as tl

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import load_tile, wide
from .panels import Panel

USED = tl.constexpr(float("-inf"))


def run_panel(matrices: int, panel: Panel) -> None:
    launch(_cholesky_panel, tuning.panel(panel.d), matrices, panel)


@triton.jit
def _cholesky_panel(panel: Panel, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    matrix, d = tl.program_id(0).to(tl.int64), panel.d
    out = panel.first
    if matrix >= panel.entries:
        out = panel.second
    r, pivots = out.r + matrix % panel.entries * d * d, out.pivots + matrix % panel.entries * d
    a, diagonal = panel.a + matrix * d * d, panel.state + matrix * 2 * d
    if panel.start == 0:
        _start(a, diagonal, d, wide(panel.own), wide(panel.largest), COLUMNS)
    tl.debug_barrier()

    square, j = wide(0.0), tl.full((), -1, tl.int32)
    for left in range(0, d, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        remaining = tl.load(diagonal + columns, columns < d, USED)
        square, j = _better(square, j, remaining, tl.load(diagonal + d + columns, columns < d, 0.0), left)
    for i in range(panel.start, panel.stop):
        tl.store(pivots + i, j)
        row_out = r + d.to(tl.int64) * i
        pivot, at = tl.sqrt(square), j
        square, j = wide(0.0), tl.full((), -1, tl.int32)
        for left in range(0, d, COLUMNS):
            columns = left + tl.arange(0, COLUMNS)
            inside = columns < d
            row = tl.full((COLUMNS,), 0, tl.float64)
            if at >= 0:
                row = tl.load(a + d.to(tl.int64) * at + columns, inside, 0.0)
                remaining = tl.load(diagonal + columns, inside, USED)
                floor = tl.load(diagonal + d + columns, inside, 0.0)
                for top in range(panel.start, i, ROWS):
                    above = top + tl.arange(0, ROWS)
                    weights = tl.load(r + above.to(tl.int64) * d + at, above < i, 0.0)
                    row -= tl.sum(weights[:, None] * load_tile(r, above, columns, i, d), 0)
                # No true entry exceeds the pivot. The clamp keeps noise and bad input from growing.
                row = tl.minimum(tl.maximum(row / pivot, -pivot), pivot)
                row = tl.where(columns == at, pivot, tl.where(remaining == USED, 0.0, row))
                remaining = tl.where(columns == at, USED, remaining - row * row)
                square, j = _better(square, j, remaining, floor, left)
                tl.debug_barrier()  # several threads may hold one element: all have read it by now
                tl.store(diagonal + columns, remaining, inside)
            tl.store(row_out + columns, row, inside)
        tl.debug_barrier()


@triton.jit
def _start(
    a: tl.tensor, diagonal: tl.tensor, d: tl.tensor, own: tl.tensor, largest: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    peak = wide(USED)
    for left in range(0, d, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        peak = tl.maximum(peak, tl.max(tl.load(a + columns.to(tl.int64) * (d + 1), columns < d, USED)))
    for left in range(0, d, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        entries = tl.load(a + columns.to(tl.int64) * (d + 1), columns < d, 0.0)
        tl.store(diagonal + columns, entries, columns < d)
        tl.store(diagonal + d + columns, own * tl.abs(entries) + largest * tl.abs(peak), columns < d)


@triton.jit
def _better(
    square: tl.tensor, j: tl.tensor, remaining: tl.tensor, floor: tl.tensor, left: tl.tensor
) -> tl.tuple:
    """The best pivot so far and its column, after seeing the columns from `left` on."""
    best, where = tl.max(tl.where(remaining > floor, remaining, 0.0), 0, return_indices=True)
    return tl.maximum(square, best), tl.where(best > square, left + where, j)
