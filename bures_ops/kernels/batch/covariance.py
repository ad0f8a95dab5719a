"""X^T X and Y^T Y of the unit rows, in float64, straight from the raw values.

Tiling: a program makes one TILE x TILE tile of the lower half from its share of the rows, and mirrors it.
Cost: (n + m) d^2 flops in float64; 1 launch, or 2 where the rows are split.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.partial_sums import sum_parts
from ..common.tiles import count, locate, store_tile
from .rows import Rows, scaled_tile, unit_scales


def covariances(x: Rows, y: Rows) -> Tensor:
    """Shape (2, ..., d, d)."""
    d, entries = x.data.shape[-1], x.trace.numel()
    config = tuning.covariance(d, x.data.device)
    across = config.count("TILE", d)
    parts, share = tuning.split(max(x.n, y.n), entries * across * (across + 1), x.data.device)
    both: Tensor = x.trace.new_empty((2, *x.trace.shape, d, d))
    out = both if parts == 1 else both.new_empty(2 * entries, parts, d, d)
    launch(_covariance, config, 2 * entries * parts * across**2, x, y, out, entries, d, parts, share)
    if parts > 1:
        sum_parts(out, both)
    return both


@triton.jit
def _covariance(
    x: Rows,
    y: Rows,
    out: tl.tensor,
    entries: tl.tensor,
    d: tl.tensor,
    parts: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    matrix, i, j = locate(tl.program_id(0), count(d, TILE), count(d, TILE))
    if j > i:
        return
    if matrix // parts >= entries:
        x = y
    entry, first = matrix // parts % entries, (matrix % parts).to(tl.int32) * share
    down, across = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    total = tl.full((TILE, TILE), 0, tl.float64)
    for start in range(0, tl.minimum(share, x.n - first), DEPTH):
        rows = first + start + tl.arange(0, DEPTH)
        scales = unit_scales(x, entry, rows)
        left = scaled_tile(x, entry, rows, down, d, scales)
        total = tl.dot(
            tl.trans(left), scaled_tile(x, entry, rows, across, d, scales), total, out_dtype=tl.float64
        )
    store_tile(out + matrix * d * d, down, across, d, d, total)
    if j < i:
        store_tile(out + matrix * d * d, across, down, d, d, tl.trans(total))
