"""Column means, row norms and traces of both batches, in float64.

Tiling: a program owns a group of columns of one batch. It walks down them once for the means and once, from
the cache, for each row's norm within the group. With several groups, a second launch of the same kernel takes
the norms of those partial norms. Cost: two reads of the input, 1 or 2 launches.
"""

import torch
import triton
import triton.language as tl

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import aligned, load_tile, locate, wide
from .rows import Rows, from_origin


def statistics(x: Rows, y: Rows) -> None:
    """Fill `mean`, `norms` and `trace` of both sides."""
    d, rows = x.data.shape[-1], max(x.n, y.n)
    config = tuning.strip(x.data.dtype, rows, d)
    alone = rows * d <= tuning.STATISTICS_ALONE
    groups = 1 if alone else min(config.count("COLUMNS", d), tuning.STATISTICS_GROUPS)
    entries = x.trace.numel()
    align = tuning.alignment(config, d)
    if groups == 1:
        launch(_statistics, config, 2 * entries, x, y, d, 1, ALIGN=align)
        return
    # These take the first launch's traces and the second's means.
    unused = [x.trace.new_empty(entries * groups) for _ in (x, y)]
    parts = [x.trace.new_empty(entries * side.n * groups) for side in (x, y)]
    first = [Rows(s.data, s.mean, parts[i], unused[i], *s[4:]) for i, s in enumerate((x, y))]
    launch(_statistics, config, 2 * entries * groups, *first, d, groups, ALIGN=align)
    second = [Rows(parts[i], unused[i], s.norms, s.trace, s.n, 0, *s[6:]) for i, s in enumerate((x, y))]
    launch(_statistics, tuning.strip(torch.float64, rows, groups), 2 * entries, *second, groups, 1, ALIGN=1)


@triton.jit
def _statistics(
    x: Rows,
    y: Rows,
    d: tl.tensor,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    entry, side, group = locate(tl.program_id(0), 2, groups)
    if side == 1:
        x = y
    d = aligned(d, ALIGN)
    data, mean = x.data + entry * x.n * d, x.mean + entry * d
    for left in range(group * COLUMNS, d, groups * COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        means = tl.full((COLUMNS,), 0, tl.float64)
        if x.center:
            means = _column_means(data, columns, x.n, d, ROWS)
        tl.store(mean + columns, means, columns < d)
    tl.debug_barrier()

    eps = wide(x.eps)
    trace = wide(0.0)
    for top in range(0, x.n, ROWS):
        rows = top + tl.arange(0, ROWS)
        squares = tl.full((ROWS,), 0, tl.float64)
        peaks = tl.full((ROWS,), 1e-300 if data.dtype.element_ty == tl.float64 else 1, tl.float64)
        for left in range(group * COLUMNS, d, groups * COLUMNS):
            columns = left + tl.arange(0, COLUMNS)
            means = tl.load(mean + columns, columns < d, 0.0)
            z = from_origin(x, entry, rows, columns, d) - means[None, :]
            if data.dtype.element_ty == tl.float64:  # only these squares can leave float64's range
                higher = tl.maximum(peaks, tl.max(tl.abs(z), 1))
                shrink = 1.0 / higher
                squares *= (peaks * shrink) * (peaks * shrink)
                z, peaks = z * shrink[:, None], higher
            squares += tl.sum(z * z, 1)
        norms = tl.where(rows < x.n, peaks * tl.sqrt(squares), 0.0)
        tl.store(x.norms + (entry * x.n + rows) * groups + group, norms, rows < x.n)
        lengths = tl.where(eps == 0, norms, norms / tl.maximum(norms, eps))
        trace += tl.sum(lengths * lengths)
    tl.store(x.trace + entry * groups + group, trace)


@triton.jit
def _column_means(
    data: tl.tensor, columns: tl.tensor, n: tl.tensor, d: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Taken relative to the first row, so that equal rows have exactly that mean."""
    first = tl.load(data + columns, columns < d, 0.0).to(tl.float64)
    total = tl.full(first.shape, 0, tl.float64)
    for top in range(0, n, ROWS):
        rows = top + tl.arange(0, ROWS)
        shifted = load_tile(data, rows, columns, n, d).to(tl.float64) - first[None, :]
        total += tl.sum(tl.where((rows < n)[:, None], shifted, 0.0), 0)
    mean = total / n.to(tl.float64)
    if data.dtype.element_ty != tl.float64:
        mean += first
    return mean
