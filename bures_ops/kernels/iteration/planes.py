"""The tiled iteration's matrices: padded with zeros to whole tiles, and multiplied by LIFT.

A float32 matrix is kept as two float16 planes, its high and low parts. It is split once, when it is stored,
and then loads need no mask and go straight to the tensor cores. A float64 matrix is one plane.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.products import dot_of_parts, halves


class Planes(NamedTuple):
    data: Any  # (entries, 1 or 2, down * TILE, across * TILE)
    down: Any
    across: Any


def new_planes(like: Tensor, entries: int, down: int, across: int, tile: int) -> Planes:
    planes, dtype = (2, torch.float16) if like.dtype == torch.float32 else (1, like.dtype)
    return Planes(like.new_empty((entries, planes, down * tile, across * tile), dtype=dtype), down, across)


@triton.jit
def plane_pointers(
    a: Planes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Into the first plane and into the last."""
    width = a.across * TILE
    plane = a.down.to(tl.int64) * TILE * width
    extra = plane if a.data.dtype.element_ty == tl.float16 else 0
    high = (a.data + entry * (plane + extra) + rows.to(tl.int64) * width)[:, None] + columns[None, :]
    return high, high + extra


@triton.jit
def load_planes(
    a: Planes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    high, low = plane_pointers(a, entry, rows, columns, TILE)
    tile = tl.load(high)
    if tile.dtype == tl.float16:
        tile = tile.to(tl.float32) + tl.load(low).to(tl.float32)
    return tile


@triton.jit
def store_planes(
    a: Planes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> None:
    high, low = plane_pointers(a, entry, rows, columns, TILE)
    if tile.dtype == tl.float32:
        tile, rest = halves(tile)
        tl.store(low, rest)
    tl.store(high, tile)


@triton.jit
def planes_product(
    a: Planes,
    b: Planes,
    entry: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Entries [rows, columns] of A B or A B^T. They carry LIFT twice."""
    TILE: tl.constexpr = rows.shape[0]
    SPLIT: tl.constexpr = a.data.dtype.element_ty == tl.float16
    inner = tl.arange(0, DEPTH)
    a_high, a_low = plane_pointers(a, entry, rows, inner, TILE)
    if B_TRANSPOSED:
        b_high, b_low = plane_pointers(b, entry, columns, inner, TILE)
        stride = DEPTH
    else:
        b_high, b_low = plane_pointers(b, entry, inner, columns, TILE)
        stride = b.across.to(tl.int64) * (TILE * DEPTH)
    total = tl.full((TILE, TILE), 0, tl.float32 if SPLIT else tl.float64)
    for trip in range(a.across * (TILE // DEPTH)):
        left, right = tl.load(a_high + trip * DEPTH), _operand(b_high + trip * stride, B_TRANSPOSED)
        if SPLIT:
            right_low = _operand(b_low + trip * stride, B_TRANSPOSED)
            total += dot_of_parts(left, tl.load(a_low + trip * DEPTH), right, right_low)
        else:
            total = tl.dot(left, right, total, out_dtype=tl.float64)
    return total


@triton.jit
def _operand(pointers: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    tile = tl.load(pointers)
    return tl.trans(tile) if TRANSPOSED else tile
