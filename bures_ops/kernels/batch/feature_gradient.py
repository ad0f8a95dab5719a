"""The backward pass of the feature expression: H = U T, with T = R^+ P R' the side's transport matrix.

T can be 1e8 times H, so the product is taken in float64.

Tiling: a program makes ROWS whole rows of H, COLUMNS columns at a time, and leaves their weights.
Cost: 2 n d^2 flops a side; with the transports and `pull_back`, 3 launches for both sides.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import count, load_tile, locate, store_tile
from ..factor.panels import Pivoted
from ..factor.solve import transports
from .pull_back import Side, new_sides, pull_back, store_weights
from .rows import Rows, scaled_tile, unit_scales


def feature_gradients(
    x: Rows, y: Rows, p: Tensor, factors: Sequence[Pivoted], upstream: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    t = transports(factors[0], factors[1], p, first=0 if needs[0] else 1, sides=sum(needs))
    sides = new_sides(x, y, needs)
    config, entries = tuning.feature_product(p.shape[-1]), upstream.numel()
    for_x, for_y = (entries * config.count("ROWS", side.n) * needs[i] for i, side in enumerate((x, y)))
    launch(
        _feature_products, config, for_x + for_y, *sides, t, upstream, for_x, entries * needs[0], p.shape[-1]
    )
    return pull_back(*sides, needs)


@triton.jit
def _feature_products(
    own: Side,
    other: Side,
    t: tl.tensor,
    upstream: tl.tensor,
    x_programs: tl.tensor,
    x_matrices: tl.tensor,
    d: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program >= x_programs:
        own, other, program = other, own, program - x_programs
        t += x_matrices.to(tl.int64) * d * d
    x = own.rows
    entry, _, block = locate(program, 1, count(x.n, ROWS))
    rows = block * ROWS + tl.arange(0, ROWS)
    scales = unit_scales(x, entry, rows)
    dots = tl.full((ROWS,), 0, tl.float64)
    for left in range(0, d, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        h = tl.full((ROWS, COLUMNS), 0, tl.float64)
        for start in range(0, d, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            right = load_tile(t + entry * d * d, inner, columns, d, d)
            h = tl.dot(scaled_tile(x, entry, rows, inner, d, scales), right, h, out_dtype=tl.float64)
        dots += tl.sum(h * scaled_tile(x, entry, rows, columns, d, scales), 1)
        store_tile(own.h + entry * x.n * d, rows, columns, x.n, d, h)
    store_weights(own, other.rows, entry, rows, dots, upstream)
