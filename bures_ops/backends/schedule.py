"""Newton-Schulz coefficients: at each step, the odd polynomial closest to 1 on the current interval.

The idea is that of Chen and Chow (2014) and of Amsel et al. (2025), "The Polar Express".
"""

import functools
import math

import numpy as np
import torch

from .operands import Schedule

Polynomial = tuple[float, float, float]

# The best polynomial for [l, 1] also sends some large values down to about l, where rounding would flip
# their sign. Fitting on no wider an interval than this keeps those dips shallow.
WIDEST_FIT = 0.02
# Room above the interval for rounding, as a share of its width: past its end the polynomial is steep.
MARGIN = 0.01
# Below this relative width the fit is ill-conditioned, and Taylor's polynomial is as good.
NARROW = 2e-3


# The least singular value, as a share of the norm, that the usual schedule resolves, and how well.
USUAL_FLOOR = {torch.float32: 1e-7, torch.float64: 1e-11}
TOLERANCE = {torch.float32: 1e-7, torch.float64: 1e-14}
# Most problems need no more than this, or than twice as many decades.
SHORT_FLOOR = 1e-5


@functools.cache
def polar_schedule(dtype: torch.dtype, k: int) -> Schedule:
    """Quintic steps for a matrix with k singular values, each of which may cost about the floor in error."""
    return minimax_schedule(min(USUAL_FLOOR[dtype], 4e-5 / 2 ** (k - 1).bit_length()), TOLERANCE[dtype], 5)


@functools.cache
def polar_rounds(dtype: torch.dtype, floor: float) -> tuple[Schedule, ...]:
    """Schedules that together reach `floor`: two short ones, then long ones while they are needed."""
    floors: list[float] = []
    while (left := floor / math.prod(floors)) < 0.5:
        floors.append(SHORT_FLOOR if len(floors) < 2 or left >= SHORT_FLOOR else USUAL_FLOOR[dtype])
    return tuple(minimax_schedule(lower, TOLERANCE[dtype], 5) for lower in floors)


def sylvester_schedule(dtype: torch.dtype) -> Schedule:
    return minimax_schedule(USUAL_FLOOR[dtype], TOLERANCE[dtype], 3)


def deepest_sylvester_schedule() -> Schedule:
    """For float64, down to the least eigenvalue that the root of a factored matrix can have."""
    return minimax_schedule(1e-17, TOLERANCE[torch.float64], 3)


@functools.cache
def minimax_schedule(lower: float, tolerance: float, degree: int) -> Schedule:
    """Steps of at most `degree`, 3 or 5, that bring all of [lower, 1] within `tolerance` of 1."""
    fit = _best_cubic if degree == 3 else _best_quintic
    steps = []
    upper = 1.0
    while max(1 - lower, upper - 1) > tolerance:
        upper += MARGIN * (upper - lower)
        # A cubic squares the error and saves a product, so it takes the last step wherever it can.
        last = (upper - lower) ** 2 / 4 <= tolerance
        step = (_best_cubic if last else fit)(max(lower, WIDEST_FIT * upper), upper)
        images = [_evaluate(step, s) for s in (lower, upper, *_turning_points(step)) if lower <= s <= upper]
        lower, upper = min(images), max(images)
        steps.append(step)
    return tuple(steps)


def _evaluate(polynomial: Polynomial, s: float) -> float:
    a, b, c = polynomial
    return s * (a + s * s * (b + c * s * s))


def _turning_points(polynomial: Polynomial) -> list[float]:
    a, b, c = polynomial
    if c == 0:
        return [math.sqrt(-a / (3 * b))]
    spread = math.sqrt(max(9 * b * b - 20 * a * c, 0))
    return [math.sqrt((-3 * b + sign * spread) / (10 * c)) for sign in (-1, 1)]


def _best_cubic(lower: float, upper: float) -> Polynomial:
    q = lower * lower + lower * upper + upper * upper
    gain = 2 / (2 * (q / 3) ** 1.5 + lower * upper * (lower + upper))
    return gain * q, -gain, 0.0


def _best_quintic(lower: float, upper: float) -> Polynomial:
    if upper - lower < NARROW * upper:
        middle = (lower + upper) / 2
        return 15 / 8 / middle, -10 / 8 / middle**3, 3 / 8 / middle**5
    # Remez exchange: the error alternates in sign at both ends and at the two turning points.
    inner = [(3 * lower + upper) / 4, (lower + 3 * upper) / 4]
    for _ in range(12):
        system = [[s, s**3, s**5, (-1) ** i] for i, s in enumerate((lower, *inner, upper))]
        a, b, c, _ = np.linalg.solve(system, np.ones(4)).tolist()
        inner = _turning_points((a, b, c))
    return a, b, c
