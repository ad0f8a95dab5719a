"""Operators on stacks of small matrices, as one Triton launch each way.

A 2 x 2 or 3 x 3 problem takes a thread, and a larger one a program. Neither keeps any state.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.common import tuning
from ..kernels.common.pairing import Pairing, each_pair, pairing_of, summed_sides
from ..kernels.stacks import operators
from ..kernels.stacks.equation import Limits
from ..kernels.tiny import distance, roots, transport, turns
from ..kernels.tiny.rank import Rule
from ..tolerances import (
    F64,
    LIKE_UNITS,
    MAP_BOUND,
    MAP_MISFIT,
    MAP_RIDGE,
    PERPENDICULAR,
    RANGE_NOISE,
    refinement,
)
from .mixing import UNIT_STRETCH, angle
from .plans import Plan, Problem, Weights
from .reference import Backend


class Stateless:
    needs_state = False

    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        self.problem, self.backend, self.pairing = problem, backend, pairing
        self.weights = tuple(map(float, problem.weights or Weights()))


class ThreadEach(Stateless):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        shared = problem.rule._replace(margin=problem.rule.sure)
        self.rule = Rule(*(float(getattr(shared, name)) for name in Rule._fields))

    def refuses(self, result: Tensor) -> bool:
        """It is NaN only where that is the answer. A CPU refuses it, to name the cause."""
        return result.is_cpu and self.backend.can_look(result) and bool(result.isnan().any())


class Roots(ThreadEach):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        terms = problem.reach
        assert terms is not None
        self.cuts = (
            roots.Cuts(*map(float, (terms.definite_cut, terms.singular_cut, LIKE_UNITS)))
            if terms.inverse
            else None
        )

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        roots.root(inputs[0], None, result, self.rule, self.cuts)
        return self.refuses(result)

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        assert gradients[0] is not None
        roots.root(inputs[0], upstream, gradients[0], self.rule, self.cuts)
        return False


class Distances(ThreadEach):
    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        distance.distance(inputs[0], inputs[1], result, self.pairing, self.problem.is_table, self.rule)
        return self.refuses(result)

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        distance.gradients(inputs[0], inputs[1], upstream, gradients[:2], self.pairing, self.rule)
        return False


class Transports(ThreadEach):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        dtype, places = problem.dtype, range(1, problem.shapes[0][-1] + 1)
        mixing = tuple(tuple(math.sin(angle(row, column)) for column in places) for row in places)
        noise = turns.Noise(RANGE_NOISE[dtype], RANGE_NOISE[F64], PERPENDICULAR, mixing, UNIT_STRETCH**2)
        numbers = LIKE_UNITS, torch.finfo(dtype).eps, MAP_MISFIT[dtype], MAP_RIDGE[dtype], MAP_BOUND
        is_map, ridges = int(problem.weights is None), transport.Ridges(*map(float, numbers))
        self.job = transport.Job(is_map, self.weights, int(problem.only_definite), noise, ridges)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        transport.transport(inputs[0], inputs[1], state, result, self.job, self.rule)
        return self.problem.only_definite or self.refuses(result)

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        transport.gradients(inputs[0], inputs[1], state, upstream, gradients, self.job, self.rule)
        return False


class ProgramEach(Stateless):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        cut = problem.reach.definite_cut if problem.reach else 0
        self.kind, self.broadcasts = problem.operator, pairing.own != pairing.other
        self.limits = [
            Limits(*map(float, refinement(problem.dtype, problem.rule, cut, wanted)))
            for wanted in (self.kind, "gradient")
        ]

    def any_of(self, refusals: Tensor) -> bool:
        """The one wait: a copy of each program's flag. Under capture, any problem may have been refused."""
        return not self.backend.can_look(refusals) or any(refusals.tolist())

    def is_futile(self, a: Tensor) -> bool:
        """A captured graph cannot pick out the refused pairs, and gives all to the general route."""
        return self.broadcasts and not self.backend.can_look(a)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        side, is_table = each_pair(inputs[0], inputs[-1], result, self.pairing), self.problem.is_table
        return self.is_futile(result) or self.any_of(
            operators.run(self.kind, [side], self.limits[0], self.weights, is_table)
        )

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        a, b, outs = inputs[0], inputs[-1], [t for t in gradients[:2] if t is not None]
        if self.kind != "covariance_distance":
            side = each_pair(a, b, outs[0], self.pairing)
            both = {"sqrtm": (None, outs[0]), "inv_sqrtm": (outs[0], None)}.get(self.kind, gradients)
            return self.any_of(
                operators.run(self.kind, [side], self.limits[1], self.weights, False, upstream, both)
            )
        if self.is_futile(a):
            return True
        marks = gradients[2] if len(gradients) > 2 else None
        workers = tuning.resident_programs(a.shape[-1], a.device)
        with summed_sides(a, b, gradients[:2], self.pairing, workers) as sides:
            refusals = operators.run(
                self.kind, sides, self.limits[1], self.weights, False, upstream, (outs[0], marks)
            )
        if (is_refused := self.any_of(refusals)) and len(outs) == 2 and not self.broadcasts:
            # Each side is solved apart, and a NaN is sought only in the first.
            outs[0].add_(0 * outs[1][..., :1, :1])
        return is_refused


def plan(problem: Problem, backend: Backend) -> Plan | None:
    """The pairs of a map or a cross term must not broadcast."""
    first, last = problem.shapes[0], problem.shapes[-1]
    if (pairing := pairing_of(first[:-2], last[:-2])) is None:
        return None
    if first[-1] not in tuning.THREAD_SIZES:
        return ProgramEach(problem, backend, pairing)
    if problem.kind == "roots":
        return Roots(problem, backend, pairing)
    return (Distances if problem.kind == "covariances" else Transports)(problem, backend, pairing)
