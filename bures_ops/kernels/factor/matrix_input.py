"""What comes before and after the Cholesky factor of a matrix input: balancing it, and checking the result.

Tiling: `balance` gives a program one TILE x TILE tile; `reject_misfits` gives it one whole matrix, BLOCK
elements at a time. Cost: a few reads of A, in 2 launches where plain torch needs about 30.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import count, load_tile, locate, reciprocal_or_zero, store_tile, wide


def balance(a: Tensor, lift: float) -> tuple[Tensor, Tensor]:
    """(A + A^T) / 2 over s s^T, and the row s = sqrt(|diag A| + lift max |diag A|), both in float64."""
    d, config = a.shape[-1], tuning.BALANCE
    balanced = a.new_empty(a.shape, dtype=torch.float64)
    sizes = balanced.new_empty((*a.shape[:-2], 1, d))
    launch(_balance, config, a.numel() // (d * d) * config.count("TILE", d) ** 2, a, balanced, sizes, d, lift)
    return balanced, sizes


def reject_misfits(a: Tensor, rebuilt: Tensor, r: Tensor, limit: float) -> None:
    """Overwrite R with NaN unless |A - rebuilt|_F <= limit |A|_F."""
    size = a.shape[-1] ** 2
    launch(_reject_misfits, tuning.MISFIT, a.numel() // size, a, rebuilt, r, size, limit)


@triton.jit
def _balance(
    a: tl.tensor, out: tl.tensor, sizes: tl.tensor, d: tl.tensor, lift: tl.tensor, TILE: tl.constexpr
) -> None:
    entry, i, j = locate(tl.program_id(0), count(d, TILE), count(d, TILE))
    a += entry * d * d
    peaks = tl.full((TILE,), 0, tl.float64)
    for start in range(0, d, TILE):
        peaks = tl.maximum(peaks, _diagonal(a, start + tl.arange(0, TILE), d))
    floor = wide(lift) * tl.max(peaks)
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    down, across = tl.sqrt(_diagonal(a, rows, d) + floor), tl.sqrt(_diagonal(a, columns, d) + floor)
    tile = 0.5 * load_tile(a, rows, columns, d, d).to(tl.float64)
    tile += 0.5 * load_tile(a, rows, columns, d, d, True).to(tl.float64)
    tile = tile * reciprocal_or_zero(down)[:, None] * reciprocal_or_zero(across)[None, :]
    store_tile(out + entry * d * d, rows, columns, d, d, tile)
    if i == 0:
        tl.store(sizes + entry * d + columns, across, columns < d)


@triton.jit
def _diagonal(a: tl.tensor, at: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.abs(tl.load(a + at.to(tl.int64) * (d + 1), at < d, 0.0)).to(tl.float64)


@triton.jit
def _reject_misfits(
    a: tl.tensor, rebuilt: tl.tensor, r: tl.tensor, size: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first, block = tl.program_id(0).to(tl.int64) * size, tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), 0, a.dtype.element_ty)
    for start in range(0, size, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(a + first + start + block, start + block < size, 0.0)))
    shrink = reciprocal_or_zero(tl.max(peaks).to(tl.float64))
    excess = tl.full((BLOCK,), 0, tl.float64)
    for start in range(0, size, BLOCK):
        inside = start + block < size
        given = tl.load(a + first + start + block, inside, 0.0).to(tl.float64)
        missed = (given - tl.load(rebuilt + first + start + block, inside, 0.0)) * shrink
        allowed = given * shrink * wide(limit)
        excess += missed * missed - allowed * allowed
    if not tl.sum(excess) <= 0:  # true for a NaN
        for start in range(0, size, BLOCK):
            tl.store(r + first + start + block, wide(float("nan")), start + block < size)
