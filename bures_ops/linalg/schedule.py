"""Newton-Schulz coefficients: at each step, the odd polynomial closest to 1 on the current interval.

The idea is that of Chen and Chow (2014) and of Amsel et al. (2025), "The Polar Express".
"""

import functools
import math

import numpy as np
import torch

from ..backends.operands import Schedule

Polynomial = tuple[float, float, float]

# The best polynomial for [l, 1] also sends some large values down to about l, where rounding would flip
# their sign. Fitting on no wider an interval than this keeps those dips shallow.
WIDEST_FIT = 0.02
# Room above the interval for rounding, as a share of its width: past its end the polynomial is steep.
MARGIN = 0.01
# Below this relative width the fit is ill-conditioned, and Taylor's polynomial is as good.
NARROW = 2e-3


def polar_schedule(dtype: torch.dtype, k: int) -> Schedule:
    """Quintic steps for a matrix with k singular values, each of which may cost about `lower` in error."""
    if dtype == torch.float64:
        return minimax_schedule(1e-11, 1e-14, 5)
    return minimax_schedule(min(1e-7, 4e-5 / 2 ** (k - 1).bit_length()), 1e-7, 5)


def sylvester_schedule(dtype: torch.dtype) -> Schedule:
    if dtype == torch.float64:
        return minimax_schedule(1e-11, 1e-14, 3)
    return minimax_schedule(1e-7, 1e-7, 3)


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
