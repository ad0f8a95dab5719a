"""A route that a backend has taken over, with one call each way and one tensor of state.

The backend takes the problems that are plainly sound. Those that it refuses go the careful route, whose
state is then stored in the same tensor, behind a first number of 1.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..backends.plans import Plan
from ..backends.reference import Backend
from .pairs import are_matched
from .route import Route, Spec

Shapes = tuple[tuple[int, ...], ...]
# A backend gets the room that the careful route's outputs need, and this many numbers more.
HEAD = 8


class Shortcut(Route):
    """Its options have `keeps`. Where that is false the state is empty, and `backward` makes it again."""

    state, needs_result = ("state",), False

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
        size = HEAD + sum(math.prod(spec.shape[dims:]) for spec in specs) if options.keeps else 0
        return [result, Spec((*result.shape[:dims], size), wide)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
        first = inputs[0]
        plan, result_shape, state_shape, wide = self._planned(backend, inputs, options)
        result, state = first.new_empty(result_shape), first.new_empty(state_shape, dtype=wide)
        if plan is not None and not plan.forward(inputs, result, state):
            return [result, state]

        def carefully(*inputs: Tensor) -> list[Tensor]:
            outputs, leading = self.careful.forward(backend, inputs, options), inputs[0].shape[:-2]
            if not options.keeps:
                return [outputs[0], state.new_empty(*outputs[0].shape[: len(leading)], 0)]
            parts = (t.reshape(*leading, -1).to(wide) for t in outputs)
            return [outputs[0], torch.cat([state.new_ones(*leading, HEAD), *parts], -1)]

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
        (kept,), plan = state, self._planned(backend, inputs, options)[0]
        if plan is not None and plan.needs_state and not options.keeps:
            options = options._replace(keeps=True)
            kept, plan = self.forward(backend, inputs, options)[1], self._planned(backend, inputs, options)[0]
        room = [torch.empty_like(t) if needed else None for t, needed in zip(inputs, needs, strict=True)]
        gradients = [t for t in room if t is not None]
        if plan is not None and not plan.backward(upstream, inputs, kept, room):
            return gradients

        def carefully(upstream: Tensor, kept: Tensor, *inputs: Tensor) -> list[Tensor]:
            specs = [Spec(t.shape, t.dtype) for t in inputs]
            told = options._replace(keeps=self.careful.keeps_state(specs, True))
            if options.keeps:
                outputs = _unpacked(kept, self.careful.layout(specs, kept.dtype, told))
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

    def _planned(self, backend: Backend, inputs: Sequence[Tensor], options: Any) -> Any:
        first = inputs[0]
        return known_plan(self, backend, tuple([t.shape for t in inputs]), first.dtype, first.device, options)


@functools.lru_cache(maxsize=256)
def known_plan(
    route: Shortcut, backend: Backend, shapes: Shapes, dtype: torch.dtype, device: torch.device, options: Any
) -> tuple[Plan | None, tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The plan, the shapes of the result and of the state, and the state's dtype."""
    inputs, wide = [Spec(shape, dtype) for shape in shapes], wide_dtype(device)
    result, state = route.layout(inputs, wide, options)
    return route.plan(backend, inputs, wide, options), result.shape, state.shape, wide


def _unpacked(kept: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    parts = kept[..., HEAD:].split([math.prod(spec.shape[kept.dim() - 1 :]) for spec in specs], -1)
    return [
        part.reshape(spec.shape).to(spec.dtype).contiguous() for part, spec in zip(parts, specs, strict=True)
    ]
