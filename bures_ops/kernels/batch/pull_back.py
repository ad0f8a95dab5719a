"""From H, the gradient of <P, M> for the unit rows U, to the distance's gradient for the raw values.

Row i of that gradient, before centring, is `along[i] * U[i] + against[i] * H[i]`. The kernel that makes H
also leaves those weights, and this one applies them and takes out the column means.

Tiling: a program owns COLUMNS columns of one side and walks down them twice. Cost: 1 launch for both sides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import aligned, count, load_tile, locate, store_tile, wide
from .rows import Rows, row_scales, scaled_tile, size_of, unit_scales


class Side(NamedTuple):
    rows: Rows
    h: Any  # (..., n, d)
    weights: Any  # (..., 3, n), float64: each row's unit scale, `along` and `against`


def new_sides(x: Rows, y: Rows, needs: Sequence[bool]) -> tuple[Side, Side]:
    """A side that needs no gradient gets no programs, and borrows the other's space to fill its arguments."""
    space = [
        (side.data.new_empty(side.data.shape), side.norms.new_empty(3 * side.norms.numel()))
        for side, needed in zip((x, y), needs, strict=True)
        if needed
    ]
    return Side(x, *space[0]), Side(y, *space[-1])


def pull_back(x: Side, y: Side, needs: Sequence[bool]) -> list[Tensor]:
    gradients = [side.h.new_empty(side.h.shape) for side, needed in zip((x, y), needs, strict=True) if needed]
    d, dtype = x.h.shape[-1], x.h.dtype
    config = tuning.strip(dtype, max(x.rows.n, y.rows.n), d)
    each = x.rows.trace.numel() * config.count("COLUMNS", d)
    arguments = x, y, gradients[0], gradients[-1], each * needs[0], d
    launch(_pull_back, config, each * len(gradients), *arguments, ALIGN=tuning.alignment(config, d))
    return gradients


@triton.jit
def store_weights(
    own: Side, other: Rows, entry: tl.tensor, rows: tl.tensor, dots: tl.tensor, upstream: tl.tensor
) -> None:
    """Given dots[i] = <U[i], H[i]>. A row that is normalised loses its gradient's component along itself."""
    x = own.rows
    inside, eps = rows < x.n, wide(x.eps)
    norms = tl.load(x.norms + entry * x.n + rows, inside, 0.0)
    gain = 2 * tl.sqrt(wide(x.weight)) * tl.load(upstream + entry).to(tl.float64) * row_scales(norms, eps)
    other_size = size_of(other, entry)
    radial = other_size * tl.load(x.trace + entry) * dots
    normalised = tl.where(eps == 0, 0.0, norms) > eps
    weights = own.weights + entry * 3 * x.n + rows
    tl.store(weights, unit_scales(x, entry, rows), inside)
    tl.store(weights + x.n, gain * tl.where(normalised, radial, size_of(x, entry)), inside)
    tl.store(weights + x.n + x.n, -gain * other_size, inside)


@triton.jit
def _pull_back(
    x: Side,
    y: Side,
    out: tl.tensor,
    y_out: tl.tensor,
    x_programs: tl.tensor,
    d: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program >= x_programs:
        x, out, program = y, y_out, program - x_programs
    d, n = aligned(d, ALIGN), x.rows.n
    entry, _, strip = locate(program, 1, count(d, COLUMNS))
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0, tl.float64)
    for top in range(0, n * x.rows.center, ROWS):
        total += tl.sum(_uncentred(x, entry, top + tl.arange(0, ROWS), columns, d), 0)
    mean = total / n.to(tl.float64)
    for top in range(0, n, ROWS):
        rows = top + tl.arange(0, ROWS)
        store_tile(
            out + entry * n * d, rows, columns, n, d, _uncentred(x, entry, rows, columns, d) - mean[None, :]
        )


@triton.jit
def _uncentred(x: Side, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, d: tl.tensor) -> tl.tensor:
    n = x.rows.n
    weights, inside = x.weights + entry * 3 * n + rows, rows < n
    unit = scaled_tile(x.rows, entry, rows, columns, d, tl.load(weights, inside, 0.0))
    h = load_tile(x.h + entry * n * d, rows, columns, n, d).to(tl.float64)
    along, against = tl.load(weights + n, inside, 0.0), tl.load(weights + n + n, inside, 0.0)
    return along[:, None] * unit + against[:, None] * h
