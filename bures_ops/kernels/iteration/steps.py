"""A schedule as a compile-time constant: no table to upload, so nothing to wait for or to keep alive."""

import functools

import triton
import triton.language as tl

Steps = tuple[tuple[float, float, float], ...]


@functools.cache
def flat(schedule: Steps) -> tuple[float, ...]:
    return tuple(coefficient for step in schedule for coefficient in step)


@functools.cache
def completed_squares(schedule: Steps) -> tuple[float, ...]:
    """Per step (q, p, c) with a + b g + c g^2 = q + c (g + p)^2. A cubic step is (a, b, 0) as it stands."""
    return flat(tuple((a - b * b / (4 * c), b / (2 * c), c) if c else (a, b, c) for a, b, c in schedule))


@triton.jit
def coefficients(STEPS: tl.constexpr, step: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The three numbers of a step that is known only at run time."""
    first = tl.full((), 0, DTYPE)
    second, third = first, first
    for i in tl.static_range(len(STEPS) // 3):
        if step == i:
            first = tl.full((), STEPS[3 * i], DTYPE)
            second = tl.full((), STEPS[3 * i + 1], DTYPE)
            third = tl.full((), STEPS[3 * i + 2], DTYPE)
    return first, second, third
