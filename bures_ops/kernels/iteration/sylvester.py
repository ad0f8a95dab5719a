"""S Z + Z S = G by Newton-Schulz on the block matrix [[X, E], [0, -X]], for the gradients of the roots.

A step is X <- a X + b X^3 and E <- a E + b (X W + W^T X), with W = X E - E X / 2. E grows as far as S is
ill-conditioned, so the products are those for any scale. Each step ends exactly symmetric.
An S of zeros takes no step.

Tiling: a small matrix stays in one program for all steps (1 launch). Otherwise a program makes one TILE x
TILE tile, with the symmetric results' upper halves mirrored (2 launches a step). Cost: 9 d^3 flops a step.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import bind, launch
from ..common.products import any_scale_dot, product_tile
from ..common.tiles import aligned, count, load_tile, locate, reciprocal_or_zero, store_tile, wide
from ..common.tuning import Config
from .steps import Steps, coefficients, flat


def sylvester_on_chip(s: Tensor, g: Tensor, schedule: Steps, config: Config) -> Tensor:
    z, d = g.new_empty(g.shape), g.shape[-1]
    launch(_sylvester_on_chip, config, g.numel() // (d * d), s, g, z, d, STEPS=flat(schedule))
    return z


def sign_corner(x: Tensor, e: Tensor, scales: Tensor, schedule: Steps) -> Tensor:
    """The last E, which is 2 Z for an X of norm at most 1. It is not written where `scales` is zero."""
    d = x.shape[-1]
    config = tuning.sylvester(x.dtype, d)
    align = tuning.alignment(config, d)
    programs = x.numel() // (d * d) * config.count("TILE", d) ** 2
    square, w, *spares = (x.new_empty(x.shape) for _ in range(6))
    inner = bind(_inner_products, config, x, e, square, w, scales, d, ALIGN=align)
    outer = bind(
        _outer_products, config, x, e, square, w, spares[0], spares[1], scales, d, 0.0, 0.0, ALIGN=align
    )
    for a, b, _ in schedule:
        inner(programs, x, e, square, w, scales, d)
        outer(programs, x, e, square, w, spares[0], spares[1], scales, d, a, b)
        x, e, spares = spares[0], spares[1], spares[2:] + spares[:2]
    return e


@triton.jit
def _sylvester_on_chip(
    s: tl.tensor, g: tl.tensor, z: tl.tensor, d: tl.tensor, SIZE: tl.constexpr, STEPS: tl.constexpr
) -> None:
    first, i = tl.program_id(0).to(tl.int64) * d * d, tl.arange(0, SIZE)
    x, e = load_tile(s + first, i, i, d, d), load_tile(g + first, i, i, d, d)
    shrink = reciprocal_or_zero(tl.max(tl.abs(x)))
    shrink *= reciprocal_or_zero(tl.sqrt(tl.sum((x * shrink) * (x * shrink))))
    x *= shrink
    for step in range(tl.where(shrink == 0, 0, len(STEPS) // 3)):
        a, b, _c = coefficients(STEPS, step, x.dtype)
        x, e = sylvester_step(x, e, a, b)
    store_tile(z + first, i, i, d, d, e * (0.5 * shrink))


@triton.jit
def sylvester_step(x: tl.tensor, e: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    xe = any_scale_dot(x, e)
    half = any_scale_dot(x, xe - 0.5 * tl.trans(xe))
    cube = any_scale_dot(x, any_scale_dot(x, x))
    x, e = 0.5 * (a * x + b * cube), 0.5 * a * e + b * half
    return x + tl.trans(x), e + tl.trans(e)


@triton.jit
def _inner_products(
    x: tl.tensor,
    e: tl.tensor,
    square: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    d: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    d = aligned(d, ALIGN)
    entry, i, j = locate(tl.program_id(0), count(d, TILE), count(d, TILE))
    if tl.load(scales + entry) == 0:
        return
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    first, shape = entry * d * d, (d, d, d)
    x, e = x + first, e + first
    # X and E are symmetric, and tensor cores prefer a transposed second operand.
    tile = product_tile(x, e, rows, columns, shape, DEPTH, False, True)
    tile -= 0.5 * product_tile(e, x, rows, columns, shape, DEPTH, False, True)
    store_tile(w + first, rows, columns, d, d, tile)
    if j <= i:
        _store_symmetric(
            square + first,
            rows,
            columns,
            d,
            i == j,
            product_tile(x, x, rows, columns, shape, DEPTH, False, True),
        )


@triton.jit
def _outer_products(
    x: tl.tensor,
    e: tl.tensor,
    square: tl.tensor,
    w: tl.tensor,
    x_out: tl.tensor,
    e_out: tl.tensor,
    scales: tl.tensor,
    d: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    d = aligned(d, ALIGN)
    entry, i, j = locate(tl.program_id(0), count(d, TILE), count(d, TILE))
    if (j > i) | (tl.load(scales + entry) == 0):
        return
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    first, shape = entry * d * d, (d, d, d)
    x, w = x + first, w + first
    linear, cubic = wide(a).to(x.dtype.element_ty), wide(b).to(x.dtype.element_ty)
    tile = cubic * product_tile(x, square + first, rows, columns, shape, DEPTH, False, True)
    tile += linear * load_tile(x, rows, columns, d, d)
    _store_symmetric(x_out + first, rows, columns, d, i == j, tile)
    tile = product_tile(x, w, rows, columns, shape, DEPTH) + product_tile(
        w, x, rows, columns, shape, DEPTH, True, True
    )
    tile = cubic * tile + linear * load_tile(e + first, rows, columns, d, d)
    _store_symmetric(e_out + first, rows, columns, d, i == j, tile)


@triton.jit
def _store_symmetric(
    out: tl.tensor, rows: tl.tensor, columns: tl.tensor, d: tl.tensor, on_diagonal: tl.tensor, tile: tl.tensor
) -> None:
    store_tile(out, rows, columns, d, d, tl.where(on_diagonal, 0.5 * (tile + tl.trans(tile)), tile))
    if not on_diagonal:
        store_tile(out, columns, rows, d, d, tl.trans(tile))
