"""A route that a backend has taken over, with one call each way and one tensor of state.

The backend takes the problems that are plainly sound. Those that it refuses go the careful route, whose
state is then stored in the same tensor, behind a first number of 1.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.plans import Plan
from ..backends.reference import Backend
from .pairs import are_matched
from .route import Route, Spec


class Shortcut(Route):
    """Its options have `keeps`. Where that is false the state is empty, and `backward` makes it again.

    Only a `planned` one can run.
    """

    state, needs_result = ("state",), False
    _plan: Plan | None
    _outputs: list[Spec]

    def __init__(self, careful: Route) -> None:
        self.careful, self.name, self.inputs = careful, f"{careful.name}_shortcut", careful.inputs

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        return self.careful.fitting(inputs, wide)

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        return wanted and inputs[0].shape[:-2] == inputs[-1].shape[:-2]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> list[Spec]:
        if self.keeps_state(inputs, options.keeps) != options.keeps:
            raise ValueError("broadcast pairs have no state. Has an input changed since forward?")
        result, *_ = specs = self.careful.layout(inputs, wide, options)
        dims = len(inputs[0].shape) - 2
        size = _head(inputs[0]) + sum(math.prod(spec.shape[dims:]) for spec in specs) if options.keeps else 0
        return [result, Spec((*result.shape[:dims], size), wide)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
        first = inputs[0]
        plan, ((result_shape, _), (state_shape, wide)) = self._plan, self._outputs
        # torch reads separate sizes faster than a tuple of them.
        result, state = first.new_empty(*result_shape or [()]), first.new_empty(*state_shape, dtype=wide)
        if plan is not None and not plan.forward(inputs, result, state):
            return [result, state]

        def carefully(*inputs: Tensor) -> list[Tensor]:
            outputs, leading = self.careful.forward(backend, inputs, options), inputs[0].shape[:-2]
            if not options.keeps:
                return [outputs[0], state.new_empty(*outputs[0].shape[: len(leading)], 0)]
            parts = (t.reshape(*leading, -1).to(wide) for t in outputs)
            return [outputs[0], torch.cat([state.new_ones(*leading, _head(first)), *parts], -1)]

        if plan is None or not are_matched(first, inputs[-1]):
            return carefully(*inputs)
        refused = (result if len(inputs) == 2 else result[..., 0, 0]).isnan()
        return list(backend.amend(refused, [result, state], carefully, *inputs))

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Any,
    ) -> list[Tensor]:
        (kept,), plan = state, self._plan
        if plan is not None and plan.needs_state and not options.keeps:
            options = options._replace(keeps=True)
            again = self.planned(backend, [Spec(t.shape, t.dtype) for t in inputs], kept.dtype, options)
            state = again.forward(backend, inputs, options)[1:]
            return again.backward(backend, upstream, inputs, state, needs, options)
        room = [torch.empty_like(t) if needs[side] else None for side, t in enumerate(inputs)]
        gradients = [t for t in room if t is not None]
        if plan is not None and not plan.backward(upstream, inputs, kept, room):
            return gradients

        def carefully(upstream: Tensor, kept: Tensor, *inputs: Tensor) -> list[Tensor]:
            specs = [Spec(t.shape, t.dtype) for t in inputs]
            told = options._replace(keeps=self.careful.keeps_state(specs, True))
            if options.keeps:
                outputs = _unpacked(
                    kept[..., _head(inputs[0]) :], self.careful.layout(specs, kept.dtype, told)
                )
            else:
                outputs = self.careful.forward(backend, inputs, told)
            outputs = outputs if self.careful.needs_result else outputs[1:]
            return self.careful.backward(backend, upstream, inputs, outputs, needs, told)

        if plan is None or not are_matched(inputs[0], inputs[-1]):
            return carefully(upstream, kept, *inputs)
        refused = kept[..., 0] != 0 if options.keeps else gradients[0][..., 0, 0].isnan()
        return list(backend.amend(refused, gradients, carefully, upstream, kept, *inputs))

    def plan(self, backend: Backend, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> Plan | None:
        """The backend's plan for inputs of these known sizes, if it has one."""
        if any(0 in spec.shape for spec in inputs):
            return None
        size = self.layout(inputs, wide, options)[1].shape[-1]
        return backend.plan(self.careful.problem(inputs, options)._replace(state_size=size))

    def planned(self, backend: Backend, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> Route:
        route = copy.copy(self)
        route._plan = self.plan(backend, inputs, wide, options)
        route._outputs = self.layout(inputs, wide, options)
        return route


def _head(first: Spec | Tensor) -> int:
    """A backend gets the room that the careful route's outputs need, and this many numbers more."""
    return 8 + 2 * first.shape[-1]


def _unpacked(kept: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    parts = kept.split([math.prod(spec.shape[kept.dim() - 1 :]) for spec in specs], -1)
    return [
        part.reshape(spec.shape).to(spec.dtype).contiguous() for part, spec in zip(parts, specs, strict=True)
    ]
