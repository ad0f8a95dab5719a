"""The polar factor P of M = Ra Rb^T and what it leaves over, as in `geometry/turns.py` and `leftover.py`.

A side is what `factored` gives. A turn is U, s and V with P = U^T V. Past M's rank, s and V are zero.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.tiles import wide
from .algebra import (
    added,
    columns_scaled,
    cross,
    diagonal,
    dot,
    lengths,
    product,
    reciprocals,
    rows_scaled,
    scaled,
    squared_norm,
    transposed,
)
from .jacobi import singular_values
from .rank import is_singular, null_projector, units


class Noise(NamedTuple):
    """Numbers of `bures_ops/tolerances.py` and of `geometry/leftover.py`."""

    of_input: Any
    of_float64: Any
    perpendicular: Any
    mixing: Any  # K at unit deviations
    stretch: Any


@triton.jit
def measured(x: tl.tuple, y: tl.tuple, noise: Noise) -> tl.tuple:
    """The turn, less the singular values that are only the input's rounding."""
    ra, rb = rows_scaled(x[2], x[1]), rows_scaled(y[2], y[1])
    u, s, v = singular_values(cross(ra, rb))
    terms = diagonal(cross(product(_squares(u), _squares(ra)), product(_squares(v), _squares(rb))))
    first, second = _tilts(x, u, product(v, rb)), _tilts(y, v, product(u, ra))
    are_singular, kept, values = is_singular(x[1]) & is_singular(y[1]), [], []
    for k in tl.static_range(len(s)):
        whole = tl.sqrt(terms[k])
        level = tl.minimum(wide(noise.of_input) * (first[k] + second[k]), wide(noise.perpendicular) * whole)
        kept += [(s[k] > tl.where(are_singular, level + wide(noise.of_float64) * whole, 0.0)).to(tl.float64)]
        values += [s[k] * kept[k]]
    return u, values, rows_scaled(v, kept)


@triton.jit
def _squares(a: tl.tuple) -> tl.tuple:
    return [[entry * entry for entry in row] for row in a]


@triton.jit
def _tilts(side: tl.tuple, u: tl.tuple, partners: tl.tuple) -> tl.tuple:
    """How far each singular value moves when the side's entries change by their own size."""
    _, s, v = side
    sizes = lengths(transposed(rows_scaled(v, s)))
    reach = lengths(columns_scaled(product(u, rows_scaled(v, reciprocals(s))), sizes))
    return lengths(rows_scaled(columns_scaled(product(partners, null_projector(s, v)), sizes), reach))


@triton.jit
def through_polar(turn: tl.tuple, g: tl.tuple) -> tl.tuple:
    """The gradient of <G, P> for M."""
    u, s, v = turn
    turned = product(u, g)
    core, spin = cross(turned, v), []
    for i in tl.static_range(len(s)):
        row = []
        for j in tl.static_range(len(s)):
            row += [tl.where(s[i] + s[j] > 0, (core[i][j] - core[j][i]) / (s[i] + s[j]), 0.0)]
        spin += [row]
    outside = rows_scaled(product(turned, null_projector(s, v)), reciprocals(s))
    return product(transposed(u), added(product(spin, v), outside, 1))


@triton.jit
def leftover(
    x: tl.tuple, y: tl.tuple, a: tl.tuple, b: tl.tuple, turn: tl.tuple, is_map: tl.tensor, noise: Noise
) -> tl.tuple:
    """Q, K and the gain from which Q comes. At these sizes its rank is at most 1, so a norm makes it."""
    ra, rb, k = rows_scaled(x[2], x[1]), rows_scaled(y[2], y[1]), [[wide(n) for n in r] for r in noise.mixing]
    k = columns_scaled(rows_scaled(k, _shrinks(a, x[0], noise)), _shrinks(b, y[0], noise))
    left, right = _unpaired(turn)
    rest = product(product(left, cross(product(ra, k), rb)), right)
    has_more = is_map & (tl.minimum(_rank(x[1]), _rank(y[1])) > _rank(turn[1]))
    gain = tl.where(has_more, reciprocals([tl.sqrt(squared_norm(rest))])[0], 0.0)
    return scaled(rest, gain), k, gain


@triton.jit
def through_leftover(pairing: tl.tuple, ra: tl.tuple, rb: tl.tuple, turn: tl.tuple, g: tl.tuple) -> tl.tuple:
    """The gradients of <G, Q> for Ra, Rb and P."""
    q, k, gain = pairing
    left, right = _unpaired(turn)
    along = diagonal(cross(q, g))
    g = scaled(added(g, q, -dot(along, [1.0] * len(along))), gain)
    p, mixed = product(transposed(turn[0]), turn[2]), cross(product(ra, k), rb)
    for_left, for_right = cross(product(g, right), mixed), product(transposed(mixed), product(left, g))
    for_p = product(added(for_left, transposed(for_left), 1), p)
    for_p = added(for_p, product(p, added(for_right, transposed(for_right), 1)), 1)
    for_mixed = product(product(left, g), right)
    for_a, for_b = cross(product(for_mixed, rb), k), product(product(transposed(for_mixed), ra), k)
    return for_a, for_b, scaled(for_p, -1.0)


@triton.jit
def _unpaired(turn: tl.tuple) -> tl.tuple:
    u, s, v = turn
    return null_projector(s, rows_scaled(u, [(value > 0).to(tl.float64) for value in s])), null_projector(
        s, v
    )


@triton.jit
def _shrinks(a: tl.tuple, size: tl.tensor, noise: Noise) -> tl.tuple:
    stretched = [tl.abs(variance) * wide(noise.stretch) for variance in diagonal(a)]
    return [tl.where(variance > 0, size * units(variance)[1], 0.0) for variance in stretched]


@triton.jit
def _rank(s: tl.tuple) -> tl.tensor:
    is_live = [(value > 0).to(tl.float64) for value in s]
    return dot(is_live, is_live)
