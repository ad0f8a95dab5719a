"""Jacobi's rotations, which keep the digits of small eigenvalues and singular values in any units.

A program sweeps until none of its threads turns. A thread that has finished rotates by exactly nothing.
"""

import triton
import triton.language as tl

from .algebra import (
    added,
    cross,
    diagonal,
    dot,
    identity,
    in_any_thread,
    mirrored,
    product,
    reciprocals,
    rows_scaled,
    transposed,
)

# The squared cosine below which two rows count as orthogonal.
ORTHOGONAL = tl.constexpr(4e-30)
# Input has a norm near 1, so a row with a smaller squared length is what rounding leaves of a dependent one.
NEGLIGIBLE = tl.constexpr(1e-80)
# Five usually suffice, and a dependent row takes three more to vanish.
MOST_SWEEPS = tl.constexpr(30)


@triton.jit
def singular_values(m: tl.tuple) -> tl.tuple:
    """U, s and V with U M = diag(s) V. U is orthogonal, and so is V, but for zero rows where s is zero."""
    u, sweeps = identity(m), tl.full((), 0, tl.int32)
    while sweeps < MOST_SWEEPS:
        moved = tl.full(m[0][0].shape, 0, tl.int1)
        for j in tl.static_range(1, len(m)):
            for i in tl.static_range(j):
                first, second = _squared_length(m[i]), _squared_length(m[j])
                inner = tl.where((first > 0) & (second > 0), dot(m[i], m[j]), 0.0)
                turns, cosine, sine = _rotation(first, second, inner)
                m, u = _rotated(m, i, j, cosine, sine), _rotated(u, i, j, cosine, sine)
                moved |= turns
        sweeps = tl.where(in_any_thread(moved), sweeps + 1, MOST_SWEEPS)
    s = [tl.sqrt(_squared_length(row)) for row in m]
    v = rows_scaled(m, reciprocals(s))
    # A small value's vector gets the digits of its entries in large columns from being perpendicular.
    overlaps, faults = mirrored(cross(v, v)), []
    for i in tl.static_range(len(m)):
        row = []
        for j in tl.static_range(len(m)):
            row += [tl.where(s[j] > s[i], overlaps[i][j], 0.0)]
        faults += [row]
    return u, s, added(v, product(faults, v), -1)


@triton.jit
def eigenvalues(a: tl.tuple) -> tl.tuple:
    """Those of a symmetric matrix, and an orthogonal matrix whose rows are the eigenvectors."""
    v, sweeps = identity(a), tl.full((), 0, tl.int32)
    while sweeps < MOST_SWEEPS:
        moved = tl.full(a[0][0].shape, 0, tl.int1)
        for j in tl.static_range(1, len(a)):
            for i in tl.static_range(j):
                turns, cosine, sine = _rotation(a[i][i], a[j][j], a[j][i])
                a = mirrored(_rotated(transposed(_rotated(a, i, j, cosine, sine)), i, j, cosine, sine))
                v = _rotated(v, i, j, cosine, sine)
                moved |= turns
        sweeps = tl.where(in_any_thread(moved), sweeps + 1, MOST_SWEEPS)
    return diagonal(a), v


@triton.jit
def _squared_length(row: tl.tuple) -> tl.tensor:
    squares = dot(row, row)
    return tl.where(squares > NEGLIGIBLE, squares, 0.0)


@triton.jit
def _rotation(first: tl.tensor, second: tl.tensor, inner: tl.tensor) -> tl.tuple:
    """Whether [[first, inner], [inner, second]] needs turning to be diagonal, and the cosine and sine."""
    turns = inner * inner > tl.abs(first * second) * ORTHOGONAL + NEGLIGIBLE * NEGLIGIBLE * ORTHOGONAL
    gap = (second - first) * 0.5
    side = tl.abs(gap) + tl.sqrt(gap * gap + inner * inner)
    inverse = 1.0 / tl.sqrt(side * side + inner * inner)
    sine = tl.where(gap < 0, -inner, inner) * inverse
    return turns, tl.where(turns, side * inverse, 1.0), tl.where(turns, sine, 0.0)


@triton.jit
def _rotated(
    a: tl.tuple, FIRST: tl.constexpr, SECOND: tl.constexpr, cosine: tl.tensor, sine: tl.tensor
) -> tl.tuple:
    """With two of its rows rotated."""
    out = []
    for k in tl.static_range(len(a)):
        row = []
        for j in tl.static_range(len(a)):
            if k == FIRST:
                row += [cosine * a[FIRST][j] - sine * a[SECOND][j]]
            elif k == SECOND:
                row += [sine * a[FIRST][j] + cosine * a[SECOND][j]]
            else:
                row += [a[k][j]]
        out += [row]
    return out
