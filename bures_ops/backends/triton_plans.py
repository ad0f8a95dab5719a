"""Operators on stacks of 2 x 2 and 3 x 3 matrices, as one Triton launch each way."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels.common import tuning
from ..kernels.tiny import distance, roots
from ..kernels.tiny.rank import Rule
from .plans import NEGATIVE, Plan, Problem

KINDS = ("roots", "covariances")


class ThreadEach:
    """The kernels give NaN only where it is the answer. A CPU refuses those, so that the cause is named."""

    needs_state = False

    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        rule, self.can_look = problem.rule, can_look
        self.rule = Rule(
            *map(float, (rule.level, rule.margin, rule.faintest, rule.lift, rule.skew, NEGATIVE))
        )

    def refuses(self, result: Tensor) -> bool:
        return self.can_look(result) and bool(result.isnan().any())


class Roots(ThreadEach):
    def __init__(self, problem: Problem, can_look: Callable[[Tensor], bool]) -> None:
        super().__init__(problem, can_look)
        terms = problem.root
        assert terms is not None
        self.cuts = (
            roots.Cuts(float(terms.definite_cut), float(terms.singular_cut)) if terms.inverse else None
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
    if problem.kind not in KINDS or problem.state_size or first[-1] not in tuning.THREAD_SIZES:
        return None
    if problem.kind == "roots":
        return Roots(problem, can_look) if math.prod(first[:-2]) < 2**31 else None
    pairing = distance.pairing_of(first[:-2], last[:-2])
    return None if pairing is None else Distances(problem, can_look, pairing)
