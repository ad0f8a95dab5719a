"""The definite X with X A X = B, and the Z with A X Z + Z X A = G, which gives its gradient.

The factors and the iterations are float32, and only propose steps. Residuals are float64, and decide. With
A = Ra^T Ra, B = Rb^T Rb and P the polar factor of M = Ra Rb^T, the first X is Ra^-1 P Rb. With H = M P^T, a
residual E gives the step

    for X:  Ra^-1 Y Ra^-T,  where  H Y + Y H = Ra E Ra^T
    for Z:  Ra^T Y Ra,      where  H Y + Y H = Ra^-T E Ra^-1.

X's error is e = |Rb^-T E Rb^-1|. Since the matrix root is monotone, each entry of X is then right to e / 2 of
the root of its two diagonal entries, in any units. Z's error is |E| / |G|.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.products import LIFT, any_scale_dot, bounded_dot
from ..common.tiles import wide
from ..iteration.sylvester import sylvester_step
from .room import (
    OTHER_H,
    PRODUCT,
    RA,
    RA_INVERSE,
    RB,
    RB_INVERSE,
    TARGET,
    A,
    H,
    X,
    Z,
    get,
    identity,
    norm,
    put,
    symmetric_part,
    take,
    wide_cross,
)

# As in `backends/schedule.py`, a step is fitted to no wider an interval than this, and the last ends here.
WIDEST_FIT, CONVERGED = tl.constexpr(0.1), tl.constexpr(1 - 1e-6)
# Most problems take one to four residuals. One that needs more than this is quicker by the next solver.
MOST_ROUNDS = tl.constexpr(10)


class Limits(NamedTuple):
    """`Refinement` of `bures_ops/tolerances.py`, as floats outside a kernel."""

    error: Any
    adjoint_error: Any
    stalled: Any
    near: Any
    least: Any
    span: Any
    last: Any
    foreseen: Any
    even: Any
    progress: Any
    skew: Any


@triton.jit
def admit(
    matrix: tl.tensor, is_given: tl.tensor, d: tl.tensor, side: tl.tensor, rooms: tl.tuple, limits: Limits
) -> tl.tensor:
    """Stores A or B over its largest variance, with its factor and that factor's inverse.

    Gives the root of that variance, or NaN unless the matrix is plainly definite. One not given is I.
    """
    narrow, wider, i = rooms
    ones = identity(i, d)
    variances = tl.load(matrix + i * (d + 1), (i < d) & is_given, 1.0).to(tl.float64)
    peak = tl.max(tl.where(i < d, variances, 0.0))
    skew = 0.0
    if is_given:
        skew = take(wider, A + side, i, matrix, d, 1.0 / peak)
    else:
        put(wider, A + side, i, ones.to(tl.float64))
    a = get(wider, A + side, i).to(tl.float32)
    is_plain = skew <= wide(limits.skew) * norm(a)

    r, inverse = _factored(a, i, tl.where(is_given, d, 0), ones)
    put(narrow, RA + 2 * side, i, r)
    put(narrow, RA_INVERSE + 2 * side, i, tl.trans(inverse))
    shares = tl.where(i < d, variances / peak, 1.0).to(tl.float32)
    # The trace of the inverse at unit diagonal bounds the least eigenvalue there. A negative pivot is NaN.
    is_plain &= tl.sum(inverse * inverse * shares[None, :]) * wide(limits.least) <= 1
    is_plain &= tl.min(shares) * wide(limits.even) >= 1
    return tl.where(is_plain, tl.sqrt(peak), float("nan"))


@triton.jit
def _factored(a: tl.tensor, i: tl.tensor, steps: tl.tensor, ones: tl.tensor) -> tl.tuple:
    """R and R^-T, without pivoting. The columns that elimination clears take the rows of the inverse."""
    rows, columns = i[:, None], i[None, :]
    for k in range(steps):
        row = tl.sum(tl.where(rows == k, a, 0.0), 0)
        multiples = tl.where(i > k, row / tl.sum(tl.where(i == k, row, 0.0)), 0.0)[:, None]
        a = tl.where((columns == k) & (rows > k), -multiples, a - multiples * row[None, :])
    pivots = tl.sum(tl.where(ones, a, tl.where(rows == columns, 1.0, 0.0)), 1)
    shrink = (1.0 / tl.sqrt(pivots))[:, None]
    return tl.where(rows <= columns, a, 0.0) * shrink, tl.where(rows > columns, a, ones.to(a.dtype)) * shrink


@triton.jit
def start(is_wanted: tl.tensor, is_distance: tl.tensor, rooms: tl.tuple, limits: Limits) -> tl.tuple:
    """Stores the first X, and H at unit norm. Gives |M|, and a share of it below M's least singular value.

    That share is NaN where the problem is not wanted or is too wide, and no loop then takes a step.
    """
    narrow, wider, i = rooms
    inverse = any_scale_dot(tl.trans(get(narrow, RB_INVERSE, i)), get(narrow, RA_INVERSE, i))
    span = 1.0 / norm(inverse)
    m = any_scale_dot(get(narrow, RA, i), tl.trans(get(narrow, RB, i)))
    size = norm(m)
    span = tl.where(is_wanted & (span >= size * wide(limits.span)), span / size, float("nan"))
    m *= 1.0 / size
    put(narrow, H, i, m)

    p, least = m * LIFT, span
    while least < CONVERGED:
        linear, cubic, least = _cubic(least)
        gram = bounded_dot(p, tl.trans(p)) * (1 / LIFT)
        p = linear * p + bounded_dot(gram, p) * (cubic * (1 / LIFT))
    p *= tl.where(span > 0, 1 / LIFT, float("nan"))

    if is_distance:
        put(narrow, OTHER_H, i, any_scale_dot(tl.trans(p), get(narrow, H, i)) * size)
    put(narrow, H, i, symmetric_part(any_scale_dot(get(narrow, H, i), tl.trans(p))))
    x = any_scale_dot(get(narrow, RA_INVERSE, i), any_scale_dot(p, get(narrow, RB, i)))
    put(wider, X, i, symmetric_part(x).to(tl.float64))
    return size, span


@triton.jit
def _cubic(least: tl.tensor) -> tl.tuple:
    """The step of Chen and Chow for singular values from `least` to 1, and where it takes `least`."""
    fitted = tl.maximum(least, WIDEST_FIT)
    gain = tl.sqrt(3.0 / (1.0 + fitted + fitted * fitted))
    linear, cubic = 1.5 * gain, -0.5 * gain * gain * gain
    return linear, cubic, least * (linear + cubic * least * least)


@triton.jit
def refine(
    is_adjoint: tl.tensor,
    has_a: tl.tensor,
    needs_product: tl.tensor,
    weights: tl.tuple,
    spectrum: tl.tuple,
    d: tl.tensor,
    rooms: tl.tuple,
    limits: Limits,
) -> tl.tuple:
    """Corrects X, or Z after `turn_to_adjoint`, until its error is small or stalls.

    Gives whether it is small enough, and the distance. `weights` are the traces, or 0 if no distance is
    wanted, and the product of both sizes. `spectrum` is what `start` gave. Unless it `needs_product`,
    PRODUCT may be a step behind X.
    """
    narrow, wider, i = rooms
    traces, sizes = weights
    unknown, depth = tl.where(is_adjoint, Z, X), tl.where(is_adjoint, 0, d)  # Z starts at zero
    goal = tl.where(is_adjoint, wide(limits.adjoint_error), wide(limits.error))
    error, scale, distance = tl.full((), float("inf"), tl.float32), wide(1.0), traces
    goes_on = spectrum[1] > 0
    is_stale = goes_on
    for count in tl.range(MOST_ROUNDS, disable_licm=True):
        if is_stale & ~is_adjoint & (goes_on | needs_product):
            if has_a:
                put(wider, PRODUCT, i, wide_cross(wider, X, A, i, d))
            else:
                put(wider, PRODUCT, i, get(wider, X, i))
        is_stale = goes_on
        if goes_on:
            reached = symmetric_part(wide_cross(wider, unknown, PRODUCT, i, depth))
            residual = (get(wider, TARGET, i) - tl.where(is_adjoint, 2.0, 1.0) * reached).to(tl.float32)
            before = error
            if is_adjoint:
                error = norm(residual)
                scale = tl.where(depth == 0, error.to(tl.float64), scale)
            else:
                relative = _congruent(tl.trans(get(narrow, RB_INVERSE, i)), residual)
                error = norm(relative)
                if traces > 0:
                    # Tr A X + Tr B X^-1 is least at the true X, so X's error counts only by its square.
                    overlap = 2 * tl.sum(get(wider, A, i) * get(wider, X, i))
                    distance = traces - sizes * (overlap + tl.sum(relative * get(narrow, OTHER_H, i)))
                    # The gradient I - X is about as small as the root of the distance's share.
                    scale = tl.sqrt(tl.maximum(distance / traces, wide(limits.near)))
            goes_on, depth = (error > goal * scale) & (error * wide(limits.progress) < before), d
            goes_on &= count < MOST_ROUNDS - 1
            is_stale = goes_on
            if goes_on:
                step = _step(residual, spectrum, narrow, i).to(tl.float64)
                put(wider, unknown, i, get(wider, unknown, i) + step)
                foreseen = error * (error / before)
                is_last = (error < wide(limits.last) * scale) & (foreseen < wide(limits.foreseen) * scale)
                goes_on = ~is_last | (count == 0)  # one error shows no rate
                error = tl.where(goes_on, error, foreseen)
    return error <= tl.maximum(goal, wide(limits.stalled)) * scale, distance


@triton.jit
def _step(residual: tl.tensor, spectrum: tl.tuple, narrow: tl.tensor, i: tl.tensor) -> tl.tensor:
    size, least = spectrum
    e, h = symmetric_part(_congruent(get(narrow, RA, i), residual)), get(narrow, H, i)
    while least < CONVERGED:
        linear, cubic, least = _cubic(least)
        h, e = sylvester_step(h, e, linear, cubic)
    return symmetric_part(_congruent(get(narrow, RA_INVERSE, i), e)) * (0.5 / size)


@triton.jit
def _congruent(outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return any_scale_dot(any_scale_dot(outer, inner), tl.trans(outer))


@triton.jit
def turn_to_adjoint(rooms: tl.tuple) -> None:
    """The equation for Z is that of a step for X, transposed."""
    narrow, wider, i = rooms
    put(wider, Z, i, tl.full((i.shape[0], i.shape[0]), 0, tl.float64))
    put(wider, PRODUCT, i, tl.trans(get(wider, PRODUCT, i)))
    r = get(narrow, RA, i)
    put(narrow, RA, i, tl.trans(get(narrow, RA_INVERSE, i)))
    put(narrow, RA_INVERSE, i, tl.trans(r))
