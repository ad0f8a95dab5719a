"""Whole operators as one C++ call each way."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tolerances import LEAST_UNGRADED, RESIDUAL_NOISE, TRUSTED_PIVOT, Aim, Reach
from .plans import Problem

# As in csrc/cpu: the largest matrix that takes one vector lane, and the most dimensions that broadcast there.
LARGEST_IN_LANES, MOST_DIMENSIONS = 8, 6


class CppPlan:
    def __init__(self, backend: Any, problem: Problem, in_lanes: bool) -> None:
        self.backend, self.job = backend, _job(problem, in_lanes)
        self.needs_state = not in_lanes and problem.kind != "maps"
        self.kernel = f"tiny_{problem.kind}".replace("maps", "covariances") if in_lanes else problem.kind

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        return self.forward(inputs, upstream, state, *gradients)

    def forward(
        self,
        inputs: Sequence[Tensor],
        result: Tensor,
        state: Tensor,
        first: Tensor | None = None,
        second: Tensor | None = None,
    ) -> bool:
        """Room for a `first` or `second` gradient turns the kernel to its backward pass."""
        refused: int = getattr(self.backend.native, self.kernel)(
            self.job,
            torch.get_num_threads(),
            inputs[0].data_ptr(),
            inputs[-1].data_ptr(),
            0 if first is None else first.data_ptr(),
            0 if second is None else second.data_ptr(),
            result.data_ptr(),
            state.data_ptr(),
        )
        return refused > 0


def packed(numbers: Sequence[float]) -> bytes:
    return struct.pack(f"{len(numbers)}d", *numbers)


def _least_variance(problem: Problem, in_lanes: bool) -> float:
    """A singular matrix with a smaller share of its largest variance is handed on."""
    if problem.only_definite or problem.kind == "rows":
        return math.inf
    is_value = problem.kind == "covariances" and not (in_lanes or problem.state_size)
    return 0 if is_value or problem.kind == "roots" else LEAST_UNGRADED


def _job(problem: Problem, in_lanes: bool) -> bytes:
    """The `Job` of csrc/cpu/job.h."""
    x, y = problem.shapes[0], problem.shapes[-1]
    pairs = tuple(map(max, x[:-2], y[:-2]))
    dimensions = len(pairs) if x[:-2] != y[:-2] else 0

    def last_first(numbers: Sequence[int]) -> list[int]:
        return [*numbers[::-1][:dimensions], *[0] * (MOST_DIMENSIONS - dimensions)]

    def strides(shape: Sequence[int]) -> list[int]:
        return last_first([math.prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape)])

    whole = [math.prod(pairs), x[-2], y[-2], x[-1], problem.dtype == torch.float64, problem.state_size]
    whole += [dimensions, *last_first(pairs), *strides(x[:-2]), *strides(y[:-2])]
    whole += [math.prod(x[:-2]), math.prod(y[:-2])]
    whole += [problem.kind == "maps", problem.only_definite]
    rule = problem.rule._replace(least_variance=_least_variance(problem, in_lanes))
    real = [*(problem.aim or [0] * len(Aim._fields)), *rule]
    real += problem.reach or [0] * len(Reach._fields)
    if problem.rows is None:
        real += [0] * 11
    else:
        features, (how_x, how_y), means, cutoff, least_pivot = problem.rows
        real += [features, how_x.center, how_x.eps or 0, how_x.weight, how_y.weight, means, least_pivot]
        real += [*cutoff, TRUSTED_PIVOT, RESIDUAL_NOISE]
    return struct.pack(f"{len(whole)}q", *whole) + packed(real)
