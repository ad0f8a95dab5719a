"""Operators on stacks of 2 x 2 and 3 x 3 matrices, as one Triton launch each way."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels.tiny import distance, roots
from ..kernels.tiny.rank import Rule
from ..tolerances import LIKE_UNITS, NEGATIVE, SIGN_FLOOR
from .plans import Plan, Problem


class ThreadEach:
    """The kernels give NaN only where it is the answer. A CPU refuses those, so that the cause is named."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        rule, self.can_look = problem.rule, can_look
        numbers = rule.level, rule.sure, rule.faintest, rule.lift, rule.skew, rule.grade, NEGATIVE, SIGN_FLOOR
        self.rule = Rule(*map(float, numbers))

    def refuses(self, result: Tensor) -> bool:
        return result.is_cpu and self.can_look(result) and bool(result.isnan().any())


class Roots(ThreadEach):
    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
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
    def __init__(
        self, problem: Problem, can_look: Callable[[Tensor], bool], pairing: distance.Pairing
    ) -> None:
        super().__init__(problem, can_look)
        self.pairing = pairing

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        distance.distance(inputs[0], inputs[1], result, self.pairing, self.rule)
        return self.refuses(result)

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        distance.gradients(inputs[0], inputs[1], upstream, gradients, self.pairing, self.rule)
        return False


def plan(problem: Problem, can_look: Callable[[Tensor], bool]) -> Plan | None:
    first, last = problem.shapes[0], problem.shapes[-1]
    if problem.kind == "roots":
        return Roots(problem, can_look) if math.prod(first[:-2]) < 2**31 else None
    pairing = distance.pairing_of(first[:-2], last[:-2])
    return None if pairing is None else Distances(problem, can_look, pairing)
