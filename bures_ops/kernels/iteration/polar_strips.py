"""A whole Newton-Schulz step in one launch, for float32 matrices too small to fill the card.

Tiling: a program owns a strip s of WIDTH columns of X. It forms X X^T s in one pass over X, as the sum over
chunks C of TILE columns of C (C^T s), so it needs nothing from another program. A quintic step is two passes.
Cost for a k x l matrix: 8 k l^2 flops a step, three times over in float16.
"""

import triton
import triton.language as tl

from ..common.products import LIFT, dot_of_parts, halves
from ..common.tiles import count, locate, wide
from .planes import Planes, load_planes
from .polar_steps import Wide, inverse_norm, store_step, store_zeros


@triton.jit
def strip_step(
    x: Planes,
    out: Planes,
    p: Wide,
    busy: tl.tensor,
    squares: tl.tensor,
    first_gain: tl.tensor,
    last: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    ratio: tl.tensor,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """a X + b G (X + ratio G X), with G = X X^T. In this order no operand exceeds 4.

    `first_gain` and `last` are as in `update`.
    """
    # The planes are HEIGHT x LENGTH whatever M's size. Addresses that the compiler knows need no registers.
    down, across = tl.full((), HEIGHT // TILE, tl.int32), tl.full((), LENGTH // TILE, tl.int32)
    x, out, chunks = Planes(x.data, down, across), Planes(out.data, down, across), count(p.long, TILE)
    entry, _, strip = locate(tl.program_id(0), 1, chunks * (TILE // WIDTH))
    rows, columns = tl.arange(0, HEIGHT), strip * WIDTH + tl.arange(0, WIDTH)
    if tl.load(busy + entry) == 0:
        store_zeros(p, entry, rows, columns, last)
        return
    shrink = tl.full((), 1, tl.float32)
    if first_gain != 0:
        shrink = (wide(first_gain) * inverse_norm(squares, entry, x.down)).to(tl.float32)
    gain, planes = tl.sqrt_rn(shrink), x.data + entry * (2 * HEIGHT * LENGTH)
    v = load_planes(x, entry, rows, columns, TILE) * gain
    if ratio != 0:
        v += wide(ratio).to(tl.float32) * _gram_times(planes, chunks, v, shrink, LENGTH, TILE)
    tile = wide(b).to(tl.float32) * _gram_times(planes, chunks, v, shrink, LENGTH, TILE)
    tl.debug_barrier()  # or the compiler would hold the strip through both passes, and spill
    tile += wide(a).to(tl.float32) * gain * load_planes(x, entry, rows, columns, TILE)
    store_step(out, p, entry, rows, columns, tile, last, TILE)


@triton.jit
def _gram_times(
    planes: tl.tensor,
    chunks: tl.tensor,
    v: tl.tensor,
    shrink: tl.tensor,
    LENGTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """shrink X X^T V. Like V, it carries LIFT."""
    HEIGHT: tl.constexpr = v.shape[0]
    v_high, v_low = halves(v)
    total = tl.full(v.shape, 0, tl.float32)
    for chunk in range(chunks):
        high = (planes + chunk * TILE + tl.arange(0, HEIGHT) * LENGTH)[:, None] + tl.arange(0, TILE)[None, :]
        c_high, c_low = tl.load(high), tl.load(high + HEIGHT * LENGTH)
        w = dot_of_parts(tl.trans(c_high), tl.trans(c_low), v_high, v_low)
        w_high, w_low = halves(w * (shrink * (1 / LIFT)))
        total += dot_of_parts(c_high, c_low, w_high, w_low)
    return total * (1 / LIFT)
