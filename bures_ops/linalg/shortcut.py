"""A route that is first offered to a backend's kernel, with one call each way and one tensor of state.

The kernel takes the problems that are plainly sound. The others go the general route, whose state is then
stored in the same tensor, behind a first number of 1.
"""

import copy
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..backends.plans import Plan
from ..tolerances import F64
from .blocks import blockwise
from .pairs import are_matched
from .refused import fill_gradients, mend_values
from .route import Route, Spec, Task, Tensors, specs_of


class Shortcut(Route):
    """Its options have `keeps`. Where that is false the state is empty, and `backward` makes it again.

    Only a `planned` one can run.
    """

    state = ("state",)
    plan: Plan | None
    _outputs: list[Spec]

    def __init__(self, general: Route) -> None:
        self.general, self.name = general, f"{general.name}_shortcut"
        self.operator, self.inputs = general.operator, general.inputs
        self.gives_numbers, self.is_own_adjoint = general.gives_numbers, general.is_own_adjoint

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        return self.general.fitting(inputs)

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        return wanted and inputs[0].shape[:-2] == inputs[-1].shape[:-2]

    def layout(self, inputs: Sequence[Spec], options: Any) -> list[Spec]:
        if self.keeps_state(inputs, options.keeps) != options.keeps:
            raise ValueError("broadcast pairs have no state. Has an input changed since forward?")
        result, *_ = specs = self.general.layout(inputs, options)
        dims = len(inputs[0].shape) - 2
        size = _head(inputs[0]) + sum(math.prod(spec.shape[dims:]) for spec in specs) if options.keeps else 0
        return [result, Spec((*result.shape[:dims], size), F64)]

    def planned(self, task: Task, inputs: Sequence[Spec]) -> "Shortcut":
        route = copy.copy(self)
        route._outputs = self.layout(inputs, task.options)
        problem = self.general.problem(inputs, task.options)
        route.plan = task.plan(problem._replace(state_size=route._outputs[1].shape[-1]))
        return route

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        first, plan, ((result_shape, _), (state_shape, _)) = inputs[0], self.plan, self._outputs
        # torch reads separate sizes faster than a tuple of them.
        result, state = first.new_empty(*result_shape or [()]), first.new_empty(*state_shape, dtype=F64)
        if plan is not None and not plan.forward(inputs, result, state):
            return [result, state]

        def generally(*inputs: Tensor) -> list[Tensor]:
            told = task if task.options.keeps else task._replace(needs=())
            outputs, leading = self.general.forward(told, inputs), inputs[0].shape[:-2]
            if not task.options.keeps:
                return [outputs[0], state.new_empty(*outputs[0].shape[: len(leading)], 0)]
            parts = (t.reshape(*leading, -1).double() for t in outputs)
            return [outputs[0], torch.cat([state.new_ones(*leading, _head(first)), *parts], -1)]

        def amended(result: Tensor, state: Tensor, *inputs: Tensor) -> Tensors:
            refused = (result if len(inputs) == 2 else result[..., 0, 0]).isnan()
            return task.backend.amend(refused, [result, state], generally, *inputs)

        if plan is not None and are_matched(first, inputs[-1]):
            return amended(result, state, *inputs)
        if plan is not None and task.kernel == "programs" and mend_values(task, self.general, result, inputs):
            return [result, state]
        if not _goes_by_pair(task):
            return generally(*inputs)
        return blockwise(amended, result_shape, _elements(first), (result, state, *inputs))

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        (kept,), plan, keeps = state, self.plan, task.options.keeps
        if plan is not None and plan.needs_state and not keeps:
            task = task.keeping(True)
            return self.planned(task, specs_of(inputs)).with_gradients(task, upstream, *inputs)[1:]
        room = [torch.empty_like(t) if task.needs[side] else None for side, t in enumerate(inputs)]
        gradients = [t for t in room if t is not None]
        if plan is not None and task.kernel == "programs" and not are_matched(inputs[0], inputs[-1]):
            if fill_gradients(task, self.general, plan, upstream, inputs, room):
                return gradients
        elif plan is not None and not plan.backward(upstream, inputs, kept, room):
            return gradients

        def generally(upstream: Tensor, kept: Tensor, *inputs: Tensor) -> Tensors:
            general, specs = self.general, specs_of(inputs)
            told = task.keeping(general.keeps_state(specs, True))
            if not keeps:
                return general.with_gradients(told, upstream, *inputs)[1:]
            outputs = _unpacked(kept[..., _head(inputs[0]) :], general.layout(specs, told.options))
            return general.backward(told, upstream, inputs, outputs[1:])

        def by_pair(upstream: Tensor, *pairs: Tensor) -> Tensors:
            nothing = kept.new_empty(*upstream.shape, 0)
            return self.planned(task, specs_of(pairs)).backward(task, upstream, pairs, [nothing])

        if plan is not None and are_matched(inputs[0], inputs[-1]):
            refused = kept[..., 0] != 0 if keeps else gradients[0][..., 0, 0].isnan()
            return task.backend.amend(refused, gradients, generally, upstream, kept, *inputs)
        if not _goes_by_pair(task):
            return generally(upstream, kept, *inputs)
        leading = [t.shape[:-2] for t in compress(inputs, task.needs)]
        return blockwise(by_pair, upstream.shape, _elements(inputs[0]), (upstream, *inputs), leading)


def _goes_by_pair(task: Task) -> bool:
    """Whether broadcast pairs are cheap to copy, so that only the refused ones go the general route."""
    return task.kernel == "lanes"


def _elements(first: Tensor) -> int:
    return 4 * first.shape[-2] * first.shape[-1]


def _head(first: Spec | Tensor) -> int:
    """A kernel gets the room that the general route's outputs need, and this many numbers more."""
    return 8 + 2 * first.shape[-1]


def _unpacked(kept: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    parts = kept.split([math.prod(spec.shape[kept.dim() - 1 :]) for spec in specs], -1)
    return [
        part.reshape(spec.shape).to(spec.dtype).contiguous() for part, spec in zip(parts, specs, strict=True)
    ]
