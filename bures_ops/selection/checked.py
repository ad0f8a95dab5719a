"""The backend that a call on a card gets. Once per shape it decides whose kernels run, and tapes them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import Batch, Factor
from ..backends.plans import Plan, Problem
from ..backends.reference import Backend, Kernel
from ..kernels.common import dry_run
from . import first_use, plan_trial, trial
from .first_use import FirstUse, UncheckedError, warn
from .rehearsal import rehearsed

# Calls of so many different shapes are remembered.
REMEMBERED = 1024


class Checked(Backend):
    """Hands each primitive to the first of `candidates` whose kernels for it pass, and else to `fallback`."""

    def __init__(self, candidates: Sequence[FirstUse], fallback: Backend | None) -> None:
        self.candidates, self.fallback, self.name = candidates, fallback, candidates[0].backend.name
        self.chosen: dict[Hashable, Callable[..., Any]] = {}
        self.tapes: dict[Hashable, Callable[..., Any] | None] = {}
        self.announced: set[str] = set()
        for primitive in trial.PROBLEMS:
            setattr(self, primitive, functools.partial(self._call, primitive))

    def describe(self) -> str:
        return self.candidates[0].backend.describe()

    def own_plan(self, kernel: str, problem: Problem) -> Plan | None:
        plan = self.candidates[0].backend.plan(kernel, problem)
        return None if plan is None else CheckedPlan(plan, problem, self.admits)

    def repeated(self, kernel: Kernel) -> Kernel:
        """One tape for a whole operator, where that is nothing but launches."""
        tapes: dict[Hashable, Callable[..., Any] | None] = {}
        decided: set[Hashable] = set()
        untaped = rehearsed(kernel, self.candidates[0].device)

        def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            addresses = list(map(Tensor.data_ptr, inputs))
            key = tuple([address & 15 for address in addresses])
            if (tape := tapes.get(key)) is not None:
                outputs: Sequence[Tensor] = tape(inputs, addresses)
                return outputs
            if key in decided and key not in tapes:
                tapes[key] = self._taped(kernel, [inputs])
            outputs = untaped(inputs)
            # A capture puts trials off, and a recording could not make up for them.
            if key not in decided and not first_use.is_capturing(self.candidates[0].device):
                decided.add(key)
            return outputs

        return run

    def admits(self, kernel: plan_trial.Kernel) -> bool:
        """Whether a plan's kernel may run."""
        try:
            reason = self.candidates[0].plan_verdict(kernel)
        except UncheckedError:
            if self.fallback is None:
                raise
            return False
        if reason is not None:
            self._step_aside(reason, None if self.fallback is None else "its general kernels")
        return reason is None

    def _call(self, primitive: str, *arguments: Any) -> Any:
        outline, tensors = _taken_apart(arguments)
        addresses = [t.data_ptr() for t in tensors]
        key = (primitive, *outline, *[address & 15 for address in addresses])
        tape = self.tapes.get(key)
        if tape is not None and dry_run.current() is None:
            return tape(tensors, addresses)
        function = self.chosen.get(key)
        if function is None:
            return self._first_call(key, primitive, arguments)
        if key not in self.tapes and dry_run.current() is None:  # a shape that comes twice will come again
            self.tapes[key] = self._taped(function, arguments)
        return function(*arguments)

    def _first_call(self, key: Hashable, primitive: str, arguments: trial.Arguments) -> Any:
        try:
            function = getattr(self._choose(primitive, arguments), primitive)
        except UncheckedError:
            if self.fallback is None:
                raise
            return getattr(self.fallback, primitive)(*arguments)
        if len(self.chosen) >= REMEMBERED:
            self.chosen, self.tapes = {}, {}
        self.chosen[key] = function
        return function(*arguments)

    def _taped(self, function: Callable[..., Any], arguments: trial.Arguments) -> Callable[..., Any] | None:
        taped = getattr(self.candidates[0].backend, "taped", None)
        tape: Callable[..., Any] | None = taped and taped(function, arguments, self.candidates[0].device)
        return tape

    def _choose(self, primitive: str, arguments: trial.Arguments) -> Backend:
        chosen, first_reason = self.fallback, None
        for candidate in self.candidates:
            reason = candidate.verdict(primitive, arguments)
            if reason is None:
                chosen = candidate.backend
                break
            first_reason = first_reason or reason
        if first_reason is not None:
            self._step_aside(first_reason, None if chosen is None else repr(chosen.name))
        assert chosen is not None
        return chosen

    def _step_aside(self, reason: str, substitute: str | None) -> None:
        if substitute is None:
            raise RuntimeError(f"backend {self.name!r} cannot take this call: {reason}")
        if reason not in self.announced:
            self.announced.add(reason)
            skipped = f"backend {self.name!r} on {self.candidates[0].device}"
            warn(f"bures_ops takes {substitute} for one step of {skipped}: {reason}")


class CheckedPlan:
    """A plan may be made while a graph is traced, so its trial waits for a call. Failing, it refuses all."""

    def __init__(self, plan: Plan, problem: Problem, admits: Callable[[plan_trial.Kernel], bool]) -> None:
        self.plan, self.admits, self.needs_state = plan, admits, plan.needs_state
        self.kernels = [plan_trial.Kernel.of(problem, is_backward) for is_backward in (False, True)]

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        return self.plan.forward(inputs, result, state) if self.admits(self.kernels[0]) else _refuse([result])

    def backward(
        self, upstream: Tensor, inputs: Sequence[Tensor], state: Tensor, gradients: Sequence[Tensor | None]
    ) -> bool:
        if self.admits(self.kernels[1]):
            return self.plan.backward(upstream, inputs, state, gradients)
        return _refuse(gradients)


def _refuse(outputs: Sequence[Tensor | None]) -> bool:
    for t in outputs:
        if t is not None:
            t.fill_(torch.nan)
    return True


def _taken_apart(arguments: Sequence[Any]) -> tuple[list[Hashable], list[Tensor]]:
    """All that the launches depend on but addresses, and the tensors. A first field settles the others."""
    outline: list[Hashable] = []
    tensors: list[Tensor] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Batch:
            outline += argument.values.shape, argument.values.dtype, argument.how
            tensors += argument[:4]
        elif isinstance(argument, Tensor):
            outline += argument.shape, argument.stride(), argument.dtype
            tensors.append(argument)
        elif kind is Factor or (kind in (tuple, list) and type(argument[0]) is Factor):
            inner_outline, inner_tensors = _taken_apart(argument)
            outline += inner_outline
            tensors += inner_tensors
        else:
            outline.append(tuple(argument) if kind is list else argument)
    return outline, tensors
