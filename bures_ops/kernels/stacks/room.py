"""A program's own room in memory, where the matrices wait that its registers cannot hold.

Each is SIZE x SIZE and padded with zeros. `i` is always the range up to SIZE.
"""

import triton
import triton.language as tl

from ..common.tiles import load_tile

# float64 slots, for X A X = B. TARGET holds B, and then G. PRODUCT holds X A, and then A X.
A, TARGET, X, Z, PRODUCT, UPSTREAM, WIDE_SLOTS = map(tl.constexpr, range(7))
# float32 slots: both Cholesky factors, each followed by its inverse, and M P^T and P^T M for M = Ra Rb^T.
RA, RA_INVERSE, RB, RB_INVERSE, H, OTHER_H, NARROW_SLOTS = map(tl.constexpr, range(7))
DEPTH = tl.constexpr(16)


@triton.jit
def get(room: tl.tensor, slot: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.load(_addresses(room, slot, i, i))


@triton.jit
def put(room: tl.tensor, slot: tl.tensor, i: tl.tensor, tile: tl.tensor) -> None:
    tl.debug_barrier()  # other threads may still be reading what was there
    tl.store(_addresses(room, slot, i, i), tile)
    tl.debug_barrier()


@triton.jit
def take(
    room: tl.tensor, slot: tl.tensor, i: tl.tensor, matrix: tl.tensor, d: tl.tensor, gain: tl.tensor
) -> tl.tensor:
    """Stores `gain` times the symmetric part of a d x d matrix, and gives the norm of the rest."""
    rest = 0.0
    tl.debug_barrier()
    for start in tl.range(0, i.shape[0], DEPTH, disable_licm=True):
        rows = start + tl.arange(0, DEPTH)
        given = load_tile(matrix, rows, i, d, d).to(tl.float64)
        mirrored = load_tile(matrix, rows, i, d, d, True).to(tl.float64)
        tl.store(_addresses(room, slot, rows, i), (given + mirrored) * (0.5 * gain))
        skew = ((given - mirrored) * (0.5 * gain)).to(tl.float32)
        rest += tl.sum(skew * skew)
    tl.debug_barrier()
    return tl.sqrt(rest)


@triton.jit
def wide_cross(room: tl.tensor, left: tl.tensor, right: tl.tensor, i: tl.tensor, d: tl.tensor) -> tl.tensor:
    """L R^T in float64, over d columns. A few at a time, or cards without DMMA would run out of registers."""
    total = tl.full((i.shape[0], i.shape[0]), 0, tl.float64)
    for start in range(0, d, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        first, second = tl.load(_addresses(room, left, i, inner)), tl.load(_addresses(room, right, i, inner))
        total = tl.dot(first, tl.trans(second), total, out_dtype=tl.float64)
    return total


@triton.jit
def _addresses(room: tl.tensor, slot: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    SIZE: tl.constexpr = max(rows.shape[0], columns.shape[0])
    return tl.multiple_of(room + slot * (SIZE * SIZE), 16) + (rows[:, None] * SIZE + columns[None, :])


@triton.jit
def symmetric_part(a: tl.tensor) -> tl.tensor:
    return 0.5 * (a + tl.trans(a))


@triton.jit
def norm(a: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(a * a))


@triton.jit
def identity(i: tl.tensor, d: tl.tensor) -> tl.tensor:
    return (i[:, None] == i[None, :]) & (i[:, None] < d)
