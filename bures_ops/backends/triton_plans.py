"""Operators on stacks of small matrices, as one Triton launch each way.

A 2 x 2 or 3 x 3 problem takes a thread, and a larger one a program. Neither keeps any state.
"""

from collections.abc import Sequence

from torch import Tensor

from ..kernels.common import tuning
from ..kernels.common.pairing import Pairing, each_pair, pairing_of, summed_sides
from ..kernels.stacks import operators
from ..kernels.stacks.equation import Limits
from ..kernels.tiny import distance, roots, transport
from ..kernels.tiny.rank import Rule
from ..tolerances import LIKE_UNITS, NEGATIVE, SIGN_FLOOR, WIDE_SPAN, refinement
from .plans import Plan, Problem
from .reference import Backend


class Stateless:
    needs_state = False

    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        self.problem, self.backend, self.pairing = problem, backend, pairing

    def any_of(self, refusals: Tensor) -> bool:
        """The one wait: a copy of each program's flag. Under capture, any problem may have been refused."""
        return not self.backend.can_look(refusals) or any(refusals.tolist())


class ThreadEach(Stateless):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        rule = problem.rule
        numbers = rule.level, rule.sure, rule.faintest, rule.lift, rule.skew, rule.grade, NEGATIVE, SIGN_FLOOR
        self.rule = Rule(*map(float, numbers))

    def refuses(self, result: Tensor) -> bool:
        """Roots and distances are NaN only where that is the answer. A CPU refuses it, to name the cause."""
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
        distance.gradients(inputs[0], inputs[1], upstream, gradients, self.pairing, self.rule)
        return False


class Transports(ThreadEach):
    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        return self.backward(None, inputs, state, [result, None])

    def backward(
        self,
        upstream: Tensor | None,
        inputs: Sequence[Tensor],
        state: Tensor,
        gradients: Sequence[Tensor | None],
    ) -> bool:
        is_map = self.problem.kind == "transport_map"
        return self.any_of(transport.transport(is_map, inputs, upstream, gradients, self.rule, WIDE_SPAN))


class ProgramEach(Stateless):
    def __init__(self, problem: Problem, backend: Backend, pairing: Pairing) -> None:
        super().__init__(problem, backend, pairing)
        cut = problem.reach.definite_cut if problem.reach else 0
        self.kind, self.broadcasts = problem.operator, pairing.own != pairing.other
        self.limits = [
            Limits(*map(float, refinement(problem.dtype, problem.rule, cut, wanted)))
            for wanted in (self.kind, "gradient")
        ]

    def is_futile(self, a: Tensor) -> bool:
        """One refused pair costs all that broadcast with it, and a captured graph must expect one."""
        return self.broadcasts and not self.backend.can_look(a)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        side, is_table = each_pair(inputs[0], inputs[-1], result, self.pairing), self.problem.is_table
        return self.is_futile(result) or self.any_of(
            operators.run(self.kind, [side], self.limits[0], is_table)
        )

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        a, b, outs = inputs[0], inputs[-1], [t for t in gradients if t is not None]
        if self.kind != "covariance_distance":
            side = each_pair(a, b, outs[0], self.pairing)
            both = {"sqrtm": (None, outs[0]), "inv_sqrtm": (outs[0], None)}.get(self.kind, gradients)
            return self.any_of(operators.run(self.kind, [side], self.limits[1], False, upstream, both))
        if self.is_futile(a):
            return True
        workers = tuning.resident_programs(a.shape[-1], a.device)
        with summed_sides(a, b, gradients, self.pairing, workers) as sides:
            refusals = operators.run(self.kind, sides, self.limits[1], False, upstream, (outs[0], None))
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
