"""Whole operators as one C++ call each way."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .operands import Aim
from .plans import Problem, RootTerms

# As in csrc/cpu: the largest matrix that takes one vector lane, and the most dimensions that broadcast there.
LARGEST_IN_LANES, MOST_DIMENSIONS = 8, 6
# A batch with more rows than this has work enough for whole vectors of its own.
MOST_ROWS_IN_LANES = 256


class CppPlan:
    def __init__(self, backend: Any, problem: Problem, in_lanes: bool) -> None:
        self.backend, self.job, self.needs_state = backend, _job(problem), not in_lanes
        self.kernel = f"tiny_{problem.kind}" if in_lanes else problem.kind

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


def plan(backend: Any, problem: Problem) -> CppPlan | None:
    x, y = problem.shapes[0], problem.shapes[-1]
    d, fewest, most = x[-1], min(x[-2], y[-2]), max(x[-2], y[-2])
    in_lanes = d <= LARGEST_IN_LANES and not problem.state_size
    if problem.rows is not None:
        if problem.rows.features and d > fewest:
            return None
        in_lanes = in_lanes and problem.rows.features and d < fewest and most <= MOST_ROWS_IN_LANES
    # Factoring a tiny matrix again for each pair is quicker than fetching its factor. No other is.
    if x[:-2] != y[:-2] and not (
        in_lanes and problem.kind == "covariances" and len(x) - 2 <= MOST_DIMENSIONS
    ):
        return None
    return CppPlan(backend, problem, in_lanes)


def packed_aim(aim: Aim | None) -> bytes:
    return struct.pack("7d", *(aim or (0,) * 7))


def _job(problem: Problem) -> bytes:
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
    real = [*problem.rule, *(problem.root or RootTerms(False, 0, 0, 0))]
    if problem.rows is None:
        real += [0] * 9
    else:
        features, (how_x, how_y), means, cutoff, least_pivot = problem.rows
        real += [
            features,
            how_x.center,
            how_x.eps or 0,
            how_x.weight,
            how_y.weight,
            means,
            least_pivot,
            *cutoff,
        ]
    return (
        struct.pack(f"{len(whole)}q", *whole) + packed_aim(problem.aim) + struct.pack(f"{len(real)}d", *real)
    )
