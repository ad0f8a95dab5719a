"""Every numerical threshold, with its reason. Native kernels get them as `RankRule`, `Aim` and `Reach`.

A dict is indexed by the input's dtype unless it says otherwise. The sizes at which one solver overtakes
another are in `selection/solvers.py`, and the Newton-Schulz polynomials in `backends/schedule.py`.
"""

from typing import NamedTuple

import torch

F32, F64 = torch.float32, torch.float64

# ---- When a matrix is no covariance. Both are shares of its Frobenius norm.

SKEW = 1e-4
NEGATIVE = 1e-2  # rounding to bfloat16 stays below this
# The nearest semi-definite matrix is found by a matrix sign, which is noise below this share of the norm.
SIGN_FLOOR = 1e-10

# ---- Rank. Rounding is relative to each entry, so rank is judged at unit diagonal.

# A variance below this share of the largest counts as zero: its deviation is under float64's rounding.
FAINTEST = 1e-32
# Balancing stops this far short of unit diagonal, so that size and not rounding picks among equal pivots.
LIFT = 1e-14
# Variances within this ratio need no grading.
EVEN = {F32: 256, F64: 2e4}
# A matrix that is rebuilt from its factor holds only float64's rounding, which stays below this pivot.
REBUILT_NOISE = 1e-11
# In the factor's column for a dependent variable, a smaller share of its deviation is rounding.
STRAY = {F32: 1e-5, F64: 1e-13}
# The native gradient of a singular matrix's distance is not graded, so small variances cost it digits.
LEAST_UNGRADED = 1e-5
# Where two sizes differ by more than this factor, what was computed beside the larger has the more digits.
GRADE = 4


class Cutoff(NamedTuple):
    """Column j can be a pivot while its remainder exceeds `own * A[j, j] + largest * max(diag A)`."""

    own: float
    largest: float


class RankRule(NamedTuple):
    """When a matrix input is definite, singular or refused. csrc/cpu/matrix_input.h has the same fields."""

    level: float  # in a singular matrix, smaller pivots are the input's own rounding
    margin: float  # rounding alone does not lift every eigenvalue of a singular matrix above this
    sure: float  # nor one or two of them above this
    plain_pivot: float  # a last pivot above this proves as much with no further test
    regraded: float  # the cut-off of a second, grading factorisation
    even: float
    faintest: float = FAINTEST
    lift: float = LIFT
    skew: float = SKEW
    grade: float = GRADE
    negative: float = NEGATIVE
    sign_floor: float = SIGN_FLOOR
    stray: float = 0
    range_noise: float = 0
    least_variance: float = 0  # a kernel hands on a singular matrix with a smaller share of the largest


def noise_level(dtype: torch.dtype, d: int) -> float:
    return 4e-6 if dtype == F32 else max(d, 48) * 2e-16


def rank_rule(dtype: torch.dtype, d: int, inverse: bool = False, rtol: float | None = None) -> RankRule:
    """The smallest matrices have few entries to round. An inverse magnifies a mistake, so it risks none."""
    margin = (8 if dtype == F64 else 4 if inverse else min(max(d - 2, 1), 4)) * torch.finfo(dtype).eps
    sure = cuts(dtype, d, None)[1] if inverse and rtol is None else margin
    # The last pivot is at most about d times the least eigenvalue.
    plain_pivot, regraded = 4 * d * sure, min(REBUILT_NOISE, margin / 2)
    rule = RankRule(noise_level(dtype, d), margin, sure, plain_pivot, regraded, EVEN[dtype])
    return rule._replace(stray=STRAY[dtype], range_noise=RANGE_NOISE[dtype])


# ---- Factors of rows, whose covariance is formed in float64.

# A covariance serves float64 rows while its pivots keep this share of their variances. Others need more work.
LEAST_PIVOT = {F32: 0, F64: 1e-12}
# The native kernel keeps their pivots above this share, and factors what those leave of the rows.
TRUSTED_PIVOT = 1e-8
# There, a column whose square is below this share of its terms' squares is rounding.
RESIDUAL_NOISE = 1e-24
# The same for a kernel that tests a tiny covariance for definiteness, and does not pivot.
LANE_MARGIN = {F32: 1e-11, F64: 1e-8}
# A QR's row is rounding if no entry has this share of its column's length.
QR_NOISE = 1e-14


def rows_cutoff(dtype: torch.dtype, d: int, measures: bool) -> Cutoff:
    if dtype == F64:
        return Cutoff(1e-15, FAINTEST)
    # Dropping a share s of a trace moves the distance by at most sqrt(s) of the traces: 2e-6 for the loss.
    return Cutoff(1e-13, FAINTEST) if measures else Cutoff(1e-15, 4e-12 / d)


# ---- Distances. Errors are shares of the traces.

# The error allowed in a distance that is measured, and in its root's square.
VALUE_ERROR = {F32: 1e-6, F64: 5e-11}
ROOT_ERROR = {F32: 5e-6, F64: 5e-12}
# Below this share of its traces, a distance is taken from its residual.
NEAR = 1e-5
# The greatest error of an overlap <P, M> whose P was iterated in float64.
ITERATED_ERROR = 1e-13
# In data of few distinct values the roundings of a long float64 sum share a sign, and add this much a term.
DRIFT = 1e-17
# X Y^T is not graded, so below this share of its norm it holds only float64's rounding.
KERNEL_FLOOR = 1e-14
# A higher derivative divides by those singular values, so it stays further away.
KERNEL_DERIVATIVE_FLOOR = 1e-10
# By the dtype iterated in: how far rounding can move one resolved singular value's square from 1.
POLAR_ROUNDING = {F32: 5e-7, F64: 1e-13}
# What rounding may add to an eigenvalue, as a share of the largest: in the reduction to a band, and
# in a whole eigensolver, which goes on to rotate that form. The kernels raise the first for flat spectra.
REDUCTION_NOISE = 4e-16
EIGENSOLVER_NOISE = 8 * torch.finfo(F64).eps
# Eigenvalues of A B below this share of the largest are float64's rounding.
PRODUCT_NOISE = 1e-14
# Below this ratio of squared singular values, the root of a distance has no bound of its own, unless
# angles between singular sides may be the cause.
ROOT_BOUND_SPAN = 1e-13
# An eigenvalue's error may be this many times what the determinant and the inverse's norm both show.
WITNESS_MARGIN = 64
# Below this ratio a side's condition is past 1e8, where the bound is so far above the aim that it is
# margin enough.
VALUE_BOUND_SPAN = 1e-17


def near_share(dtype: torch.dtype, longest_sum: int) -> float:
    """NEAR, or more where M comes from so long a sum."""
    return max(NEAR, (DRIFT * longest_sum / (4 * ROOT_ERROR[dtype])) ** 2)


class Aim(NamedTuple):
    """How far a polar factor is taken. Spans are ratios of singular values. csrc/cpu/cross.h mirrors it."""

    value_error: float
    root_error: float
    near: float  # a native kernel hands on a smaller distance; 0 for the training loss
    floor: float  # singular values below this share of the largest may stay unresolved
    # A round that spans a ratio r turns the weakest directions by about 1e-16 / r^2.
    last_span: float  # of the round that ends with P
    rough_span: float  # of a round before it
    is_double: bool
    noise: float = REDUCTION_NOISE
    # Where the determinant shows this error or less, one round may span that much.
    graded_error: float = 1e-7
    graded_span: float = 2**-23
    # A small distance keeps this relative error, and below this share its gradient needs float64.
    small: float = 1e-4
    # Two solves divide the rounding of a root by the square of a pivot, so no pivot may be smaller.
    least_pivot: float = 1e-4
    # float32 can add up terms whose squares are within this factor of their sum's.
    cancellation: float = 900
    # For rotations and closed forms: NEAR, how well the residual must agree, and the least squared span.
    residual_below: float = NEAR
    residual_error: float = 10 * ITERATED_ERROR
    rotated_span: float = 1e-20
    root_bound_span: float = ROOT_BOUND_SPAN
    # A large value is first sought in float32. These are the noise of that reduction, and the error in an
    # entry of a float32 covariance, whose roundings may share a sign.
    narrow_noise: float = 2e-7
    narrow_sums: float = 5e-7
    # The odds against an error that is just too large passing a measurement on random vectors.
    probe_odds: float = 1000
    # Errors can cancel in a determinant. About one problem in this many hides an error larger by this factor.
    determinant_margin: float = 1e6
    # A measurement counts only if the value would bear this relative error in the reduced form's diagonal.
    measured_noise: float = 4 * REDUCTION_NOISE
    # The `last_span` for a basis that must be orthonormal to twelve digits.
    basis_span: float = 2**-7


LOSS = {
    F32: Aim(2e-6, 0, 0, floor=1.2e-7, last_span=1.2e-7, rough_span=1e-6, is_double=False),
    F64: Aim(1e-10, 0, 0, floor=1e-11, last_span=1e-5, rough_span=2e-4, is_double=True),
}


def measuring(dtype: torch.dtype, floor: float = FAINTEST) -> Aim:
    """A native kernel tightens its own error for a small distance, and so may keep some below NEAR."""
    near, last_span = (1e-10, 1e-6) if dtype == F32 else (1e-6, 1e-5)
    return LOSS[dtype]._replace(
        value_error=VALUE_ERROR[dtype],
        root_error=ROOT_ERROR[dtype],
        near=near,
        floor=floor,
        last_span=last_span,
    )


# ---- Roots. These are shares of the largest eigenvalue.

# An eigenvalue above this has five digits or more.
TRUSTED = 1e-11
# The least `rtol`, and how far below the norm the sign that cuts there is resolved.
SMALLEST_RTOL, CUT_FLOOR = 1e-18, 1e-20
# Nearer to float64's rounding, an eigenvalue of a singular matrix has under three digits.
SMALLEST_DEFAULT_RTOL = 1e-13
# So many eigenvalues at the rounding level may all be positive by chance. More are a ridge.
FEW = 2
# Variances within this ratio are cut as they are, and not at unit diagonal.
LIKE_UNITS = 4
# An estimate of a root's least eigenvalue may be this many times too large.
LEAST_SLACK = 30


class Reach(NamedTuple):
    """Which roots a native kernel may take. csrc/cpu/job.h has the same fields."""

    inverse: bool
    # The shares up to which the inverse drops eigenvalues.
    definite_cut: float
    singular_cut: float
    left_out: float  # what a singular matrix's factor may miss, as a share of its least kept eigenvalue
    # The least eigenvalue: in general, with even variances, and of a singular matrix, whose basis is
    # orthonormal only to the rounding times the root of the condition.
    least: float
    least_even: float
    least_singular: float
    quiet: float  # a gradient takes dropped eigenvalues for zero, up to this share of the least that is kept
    misfit: float  # how far S S may be from A in norm, where only a check can vouch for a root
    own_misfit: float = 3e-5  # the same on each variable's own scale
    projector_misfit: float = 1e-3  # and how far W A W may be from a projector
    like_units: float = LIKE_UNITS
    least_whitened: float = 1e-8  # with a smaller variance, only the factor of K K^T has digits enough
    least_narrow: float = 4.0**-9  # for reflections in float32, which round as much as the result does
    least_rotated: float = 1e-12
    even: float = 16  # the ratio of variances up to which `least_even` holds


def cuts(dtype: torch.dtype, d: int, rtol: float | None) -> tuple[float, float]:
    """The shares up to which the inverse root drops eigenvalues: if definite, and if singular."""
    if rtol is None:
        return 0, max(noise_level(dtype, d), SMALLEST_DEFAULT_RTOL)
    return max(rtol, SMALLEST_RTOL), max(rtol, noise_level(F64, d))


def reach(dtype: torch.dtype, d: int, inverse: bool, rtol: float | None) -> Reach:
    left_out, least_singular = (2e-4, 4.0**-18) if dtype == F32 else (1e-10, 4.0**-11)
    quiet, misfit = (2e-3, 1e-7) if dtype == F32 else (1e-6, 3e-13)
    return Reach(inverse, *cuts(dtype, d, rtol), left_out, 4.0**-18, 4.0**-23, least_singular, quiet, misfit)


def rooting(dtype: torch.dtype) -> Aim:
    """For the polar factor of a graded factor, whose nuclear norm is not wanted."""
    span = 2.0**-17 if dtype == F32 else 2.0**-11
    return Aim(1, 0, 0, floor=FAINTEST**0.5, last_span=span, rough_span=span, is_double=True)


# ---- A GPU program's float32 steps towards X A X = B, which float64 residuals correct.


class Refinement(NamedTuple):
    """When such a program ends, and what it refuses. kernels/stacks/equation.py defines the errors."""

    error: float
    adjoint_error: float
    stalled: float  # either error is good enough at this, where rounding allows no better
    near: float  # a smaller distance has too few digits in the short form
    least: float  # the least eigenvalue at unit diagonal, well above a float32 factor's rounding
    span: float  # the least ratio of M's singular values that a float32 iteration resolves
    # A step against so small an error rounds no more than a float64 residual does. It is the last, and needs
    # no check, if the rate so far takes the error below `foreseen`, a hundredth of `stalled`.
    last: float
    foreseen: float = 1e-11
    even: float = 1e6  # the adjoint's error is one norm, so variances may be only so far apart
    progress: float = 3  # a step that divides the error by less has stalled
    skew: float = SKEW


def refinement(dtype: torch.dtype, rule: RankRule, cut: float, wanted: str) -> Refinement:
    """For an operator's result, or any "gradient". No eigenvalue may be near `cut` times the largest."""
    # The error counts in a distance only by its square, and a map has a tighter bound than a root.
    narrow = {"covariance_distance": 3e-4, "transport_map": 1e-6, "cross_term": 1e-6}.get(wanted, 2e-5)
    wide = 1e-9 if wanted == "covariance_distance" else 1e-12
    error, adjoint_error, stalled = (narrow, 1e-6, 0.0) if dtype == F32 else (wide, 1e-12, 1e-9)
    least, span = max(2.5e-6, 2 * rule.sure), max(1e-6, (2 * cut) ** 0.5)
    last = 3e-8 if dtype == F64 and wanted != "covariance_distance" else 0  # a distance needs its residual
    return Refinement(error, adjoint_error, stalled, measuring(dtype).near, least, span, last)


# ---- The moving average G of the Fréchet loss.

# Its diagonal is raised by this share, so that it is definite at any rank.
RUNNING_LIFT = {F32: 1e-12, F64: 2e-14}
# How far F G F may be from I for an inverse root F: along the batch, and in the Frobenius norm. The second is
# mostly rounding in G's null space, which costs the gradient only float64's last digits.
RUNNING_MISFIT = {F32: (1e-3, 0.5), F64: (1e-4, 5e-4)}
# G is graded, so its small eigenvalues usually keep digits. They are sought down to this share.
RUNNING_LEAST = 4.0**-50
# The share by which the variances of a large batch are raised, so that it has a Cholesky factor at any rank.
# The value moves by the root of that. A feature with no variance gets one far below float32's range.
SCATTER_LIFT, LEAST_VARIANCE = 1e-12, 1e-100
# Rows that an SVD made orthogonal have products below this share of the largest.
ORTHOGONAL = 1e-11

# ---- The library's Cholesky and eigensolvers, which are accurate only beside the largest entry.

# Between this norm and its reciprocal, no product of theirs overflows or underflows.
PLAIN_NORM = 1e60
# The eigenvalues that a root drops may take this many times the rounding level off any variance.
DROPPED_LEVELS = 8
# A map is held to more digits than a gradient, so its `last_span` is this many times larger.
MAP_SPAN_MARGIN = 100
# Singular values below this share of the largest are sought again among themselves, if their squares fail.
FAINT_SHARE = 1e-4
# Rows whose covariance has a pivot this near to `LEAST_PIVOT` are whitened by its factor and factored again.
THIN_PIVOT = 100 * LEAST_PIVOT[F64]
# That second factor corrects the first if it is this near to I, in the Frobenius norm.
CORRECTION = 0.25
# The share of any column that a gradient for rows may lose with the directions that M cannot resolve.
LEFT_OUT = 1e-4
# With no eigenvalue below this share of the largest variance, a factor in any order is as good as graded.
UNPIVOTED = 1e-4
# Within a panel, a pivot may be this many times shorter than the longest on offer.
PIVOT_SLACK = 2
# A 2 x 2 closed form stays in float32 while the determinant has the first share of the squared trace, and a
# distance the second of the traces. That leaves errors of 3e-5 in an inverse and 6e-7 in a distance.
NARROW_THICKNESS, NARROW_NEAR = 1e-3, 1e-2
# By the dtype worked in, a closed form's determinants are between this and its reciprocal.
PLAIN_SQUARE = {F32: 1e12, F64: PLAIN_NORM**2}
# How far the faintest eigenvectors of the Fréchet loss's G may be from whitening it.
EIGENVECTOR_MISFIT = {F32: 1e-3, F64: 1e-6}
# If they are further, those below this share of the largest eigenvalue are sought again among themselves.
FAINT_EIGENVALUE = 1e-9

# ---- Transport.

# The native gradient of a map squares the condition of M, which costs too many digits below this span.
MAP_GRADIENT_SPAN = 1e-10
# A few roundings of an entry of a covariance, as a share of its two deviations.
RANGE_NOISE = {F32: 1e-6, F64: 1e-14}
# A singular value above this share of its terms is real, however uncertain the ranges are.
PERPENDICULAR = 1e-3
# What P leaves over is well scaled, so its polar factor stops far above the rounding.
LEFTOVER_FLOOR = 1e-5
# How far an entry of T A T may be from B's, on its own scale, before a map from a singular A is tried again
# with the variances of dependent variables raised by a share well above their rounding.
MAP_MISFIT = {F32: 1e-3, F64: 1e-6}
MAP_RIDGE = {F32: 1e-4, F64: 1e-10}
# That map is taken only if it meets the documented bound.
MAP_BOUND = 1e-2
# A singular value of M below this share of the largest is taken from a root, where it has twice the digits.
FAINT_SINGULAR_VALUE = 1e-8
# Below this ratio of singular values, a gradient needs each entry of P to have its own digits.
WIDE_SPAN = 1e-6
# Down to the first ratio an SVD of M has digits enough for a map. Below the second its values are rounding.
SVD_SPAN, SVD_NOISE = {F32: 1e-12, F64: WIDE_SPAN}, 1e-15


class Goal(NamedTuple):
    """When a fixed-point iteration ends."""

    change: float
    stalled: float  # what is good enough where rounding allows no better
    hopeless: int  # steps that do not lessen the change, after which it gives up


# The change in an entry of a barycentre, as a share of its two deviations.
BARYCENTER_GOAL = {F32: Goal(3e-9, 3e-9, 3000), F64: Goal(1e-14, 1e-12, 3000)}
# Where no member has the barycentre's whole range, the cost can have corners, about which the steps wander.
CORNER_GOAL = {F32: Goal(3e-9, 1e-6, 50), F64: Goal(1e-14, 1e-9, 50)}
# There, a pivot below this share of its variance is what is left of a direction that was still shrinking.
VANISHED = {F32: 1e-6, F64: 1e-10}
# Two costs closer than this share are equal but for rounding.
COST_NOISE = 64 * torch.finfo(F64).eps
# The history of the steps is nearly dependent, so the diagonal of its Gram matrix is raised by this share.
HISTORY_RIDGE = 4e-10
# A barycentre that ends with a larger change is announced.
UNCONVERGED = 1e-4
# Steps with more rounding hand over to the exact ones here.
QUICK_GOAL = Goal(0, 1e-6, 30)
# Two variables whose shares of the members have a smaller cosine than this are left to Newton's method.
STIFF = 1e-2
# Its step, relative to the barycentre: when it ends, and the longest that keeps it plainly definite.
NEWTON_GOAL, NEWTON_STRIDE = Goal(1e-7, 1e-3, 100), 0.7
# It raises its matrix's diagonal by this share, which is just above the rounding.
NEWTON_RIDGE = 1e-14
# The change in a column of its gradient, as a share of that column's length.
GRADIENT_GOAL = {F32: Goal(1e-6, 1e-4, 100), F64: Goal(1e-11, 1e-6, 100)}
# A column of that gradient counts as at least this share of the longest.
SHORTEST_COLUMN = 1e-8
# A gradient that has grown by this factor has only met the rounding of a singular equation.
MOST_GROWTH = 1e7
