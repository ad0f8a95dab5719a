"""The rule of `linalg/factor.py` in one thread: where a matrix's rank ends, and when it gives NaN."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.binary import bits_of
from ..common.tiles import wide
from .algebra import (
    added,
    chosen,
    columns_scaled,
    diagonal,
    dot,
    identity,
    in_any_thread,
    largest,
    lengths,
    mirrored,
    product,
    reciprocals,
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
    stray: Any


@triton.jit
def screened(given: tl.tuple, rule: Rule) -> tl.tuple:
    """A symmetric A of norm near 1, the `size` with given = size^2 A, and whether A is definite.

    A definite A may have zero rows. If `given` is skew or not finite, A is zero and `size` is NaN.
    """
    peak = largest([largest([tl.abs(entry) for entry in row]) for row in given])
    size, shrink = units(peak)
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
    r, rest, _, pivots = cholesky(a, tl.where(is_definite, 0.0, wide(rule.level)), rule)
    columns = transposed(r)
    for j in tl.static_range(len(a)):  # a dependent variable's rounding would tilt the range
        stray = tl.where((pivots & (1 << j)) == 0, a[j][j] * wide(rule.stray) * wide(rule.stray), 0.0)
        columns = columns[1:] + [[tl.where(x * x < stray, 0.0, x) for x in columns[0]]]  # noqa: RUF005
    r = transposed(columns)
    fits = squared_norm(rest) <= squared_norm(a) * wide(rule.skew) * wide(rule.skew)
    if in_any_thread(~fits):  # then the factor is that of the nearest semi-definite matrix
        values, vectors = eigenvalues(a)
        roots = []
        for k in tl.static_range(len(a)):
            noise = dot([entry * entry for entry in vectors[k]], diagonal(a)) * wide(rule.level)
            is_kept = values[k] > tl.abs(noise) + largest(values) * wide(rule.sign_floor)
            roots += [tl.sqrt(tl.where(is_kept, values[k], 0.0))]
        r, size = chosen(fits, r, rows_scaled(vectors, roots)), nan_if_negative(size, values, rule)
    _, s, v = singular_values(r)
    return size, s, v


@triton.jit
def null_projector(s: tl.tuple, v: tl.tuple) -> tl.tuple:
    """I - V^T V, squared so that its rounding cannot swamp a thin direction. Exactly zero at full rank."""
    null = added(identity(v), product(transposed(v), v), -1)
    return scaled(mirrored(product(null, null)), is_singular(s).to(tl.float64))


@triton.jit
def is_singular(s: tl.tuple) -> tl.tensor:
    return largest([-length for length in s]) == 0


@triton.jit
def lifted(s: tl.tuple, v: tl.tuple, rows: tl.tuple, terms: tl.tuple, rule: Rule) -> tl.tuple:
    """As in `linalg/covariance.py`: the symmetric Z with diag(s) V Z = `rows`, and no null-null block."""
    w = product(transposed(rows_scaled(v, reciprocals(s))), rows)
    across, sizes = (
        product(w, null_projector(s, v)),
        lengths(transposed(columns_scaled(rows_scaled(v, s), terms))),
    )
    return added(_graded_symmetric_part(added(w, across, -1), sizes, rule), symmetric_part(across), 2)


@triton.jit
def _graded_symmetric_part(z: tl.tuple, sizes: tl.tuple, rule: Rule) -> tl.tuple:
    """As in `linalg/symmetric.py`."""
    better = []
    for i in tl.static_range(len(z)):
        row = []
        for j in tl.static_range(len(z)):
            row += [tl.where(sizes[j] > wide(rule.grade) * sizes[i], z[j][i], z[i][j])]
        better += [row]
    return symmetric_part(better)


@triton.jit
def units(variance: tl.tensor) -> tl.tuple:
    """The power of two nearest to its root, which changes no digit, and the reciprocal of that."""
    half = tl.maximum(bits_of(variance) >> 53, 1)  # of the exponent
    return _with_exponent(half + 512), _with_exponent(1534 - half)


@triton.jit
def _with_exponent(biased: tl.tensor) -> tl.tensor:
    return (biased << 52).to(tl.float64, bitcast=True)


@triton.jit
def cholesky(a: tl.tuple, own: tl.tensor, rule: Rule) -> tl.tuple:
    """R, A - R^T R, the rank and a bit for each pivot. Those are chosen at about unit diagonal."""
    variances = [tl.abs(variance) for variance in diagonal(a)]
    peak = largest(variances)
    cutoffs = [own * variance + peak * wide(rule.faintest) for variance in variances]
    weights = [1.0 / (variance + peak * wide(rule.lift)) for variance in variances]
    zero = tl.zeros_like(peak)
    r, rank, used = [], zero, tl.full(peak.shape, 0, tl.int32)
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
    return r, a, rank, used
