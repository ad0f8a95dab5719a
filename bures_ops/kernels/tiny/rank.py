"""The rule of `linalg/factor.py` in one thread: where a matrix's rank ends, and when it gives NaN."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.binary import bits_of
from ..common.tiles import wide
from .algebra import (
    added,
    chosen,
    diagonal,
    dot,
    identity,
    in_any_thread,
    largest,
    mirrored,
    product,
    rows_scaled,
    scaled,
    squared_norm,
    symmetric_part,
    transposed,
)
from .jacobi import eigenvalues, singular_values


class Rule(NamedTuple):
    """Numbers of `bures_ops/tolerances.py`, as floats outside a kernel."""

    level: Any
    margin: Any
    faintest: Any
    lift: Any
    skew: Any
    grade: Any
    negative: Any
    sign_floor: Any


@triton.jit
def screened(given: tl.tuple, rule: Rule) -> tl.tuple:
    """A symmetric A of norm near 1, the `size` with given = size^2 A, and whether A is definite.

    A definite A may have zero rows. If `given` is skew or not finite, A is zero and `size` is NaN.
    """
    peak = largest([largest([tl.abs(entry) for entry in row]) for row in given])
    half = tl.maximum(bits_of(peak) >> 53, 1)  # of the exponent; a power of two changes no digit
    size, shrink = _with_exponent(half + 512), _with_exponent(1534 - half)
    given = scaled(scaled(given, shrink), shrink)
    a = symmetric_part(given)
    allowed = squared_norm(given) * wide(rule.skew) * wide(rule.skew)
    is_valid = (squared_norm(added(given, a, -1)) <= allowed) & (allowed < float("inf"))
    a = [[tl.where(is_valid, entry, 0.0) for entry in row] for row in a]

    faint = tl.maximum(largest(diagonal(a)), 0.0) * wide(rule.faintest)
    is_live = [(variance > faint).to(tl.float64) for variance in diagonal(a)]
    live = rows_scaled(transposed(rows_scaled(a, is_live)), is_live)
    lowered = added(live, rows_scaled(identity(a), diagonal(live)), -wide(rule.margin))
    rank = cholesky(lowered, wide(0.0), rule)[2]
    is_definite = (rank == dot(is_live, is_live)) & (squared_norm(added(a, live, -1)) <= allowed)
    return chosen(is_definite, live, a), tl.where(is_valid, size, float("nan")), is_definite


@triton.jit
def nan_if_negative(size: tl.tensor, values: tl.tuple, rule: Rule) -> tl.tensor:
    """`size`, unless these eigenvalues are too far from those of a semi-definite matrix."""
    negative, limit = [tl.minimum(value, 0.0) for value in values], wide(rule.negative)
    return tl.where(dot(negative, negative) <= dot(values, values) * limit * limit, size, float("nan"))


@triton.jit
def factored(given: tl.tuple, rule: Rule) -> tl.tuple:
    """`size`, s and V with given = size^2 V^T diag(s^2) V up to its rank. Past that, s and V are zero."""
    a, size, is_definite = screened(given, rule)
    r, rest, _ = cholesky(a, tl.where(is_definite, 0.0, wide(rule.level)), rule)
    fits = squared_norm(rest) <= squared_norm(a) * wide(rule.skew) * wide(rule.skew)
    if in_any_thread(~fits):  # then the factor is that of the nearest semi-definite matrix
        values, vectors = eigenvalues(a)
        lengths = []
        for k in tl.static_range(len(a)):
            noise = dot([entry * entry for entry in vectors[k]], diagonal(a)) * wide(rule.level)
            is_kept = values[k] > tl.abs(noise) + largest(values) * wide(rule.sign_floor)
            lengths += [tl.sqrt(tl.where(is_kept, values[k], 0.0))]
        r, size = chosen(fits, r, rows_scaled(vectors, lengths)), nan_if_negative(size, values, rule)
    _, s, v = singular_values(r)
    return size, s, v


@triton.jit
def null_projector(s: tl.tuple, v: tl.tuple) -> tl.tuple:
    """I - V^T V, squared so that its rounding cannot swamp a thin direction. Exactly zero at full rank."""
    null = added(identity(v), product(transposed(v), v), -1)
    is_singular = largest([(length == 0).to(tl.float64) for length in s])
    return scaled(mirrored(product(null, null)), is_singular)


@triton.jit
def _with_exponent(biased: tl.tensor) -> tl.tensor:
    return (biased << 52).to(tl.float64, bitcast=True)


@triton.jit
def cholesky(a: tl.tuple, own: tl.tensor, rule: Rule) -> tl.tuple:
    """R, A - R^T R and the rank. Pivots are chosen at about unit diagonal."""
    variances = [tl.abs(variance) for variance in diagonal(a)]
    peak = largest(variances)
    cutoffs = [own * variance + peak * wide(rule.faintest) for variance in variances]
    weights = [1.0 / (variance + peak * wide(rule.lift)) for variance in variances]
    zero = tl.zeros_like(peak)
    r, rank, used = [], zero, tl.full(peak.shape, 0, tl.int32)  # a bit for each column
    for _step in tl.static_range(len(a)):
        best, pivot, bit, row = zero, zero, tl.zeros_like(used), a[0]
        for j in tl.static_range(len(a)):
            score = a[j][j] * weights[j]
            wins = ((used & (1 << j)) == 0) & (a[j][j] > cutoffs[j]) & (score > best)
            best, pivot = tl.where(wins, score, best), tl.where(wins, a[j][j], pivot)
            bit, row = tl.where(wins, 1 << j, bit), chosen(wins, [a[j]], [row])[0]
        inverse, found = 1.0 / tl.sqrt(pivot), []
        for j in tl.static_range(len(a)):
            found += [tl.where((bit != 0) & ((used & (1 << j)) == 0), row[j] * inverse, 0.0)]
        a = added(a, [[x * y for y in found] for x in found], -1)
        r += [found]
        rank, used = rank + (bit != 0).to(tl.float64), used | bit
    return r, a, rank
