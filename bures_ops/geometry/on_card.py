"""Maps and cross terms by a GPU's kernels, with one launch each way. They hand on what they refuse."""

import functools

import torch
from torch import Tensor

from ..backends.plans import Plan, Problem
from ..backends.reference import Backend
from ..linalg.blocks import blockwise, joint
from ..linalg.pairs import are_matched
from ..linalg.route import Route, Spec, Task, Tensors, specs_of
from ..tolerances import rank_rule

KERNELS = ("threads", "programs")


def problem(is_map: bool, a: Spec) -> Problem:
    rule = rank_rule(a.dtype, a.shape[-1])
    return Problem("transport_map" if is_map else "cross_term", (a.shape, a.shape), a.dtype, rule)


@functools.lru_cache(maxsize=256)
def _plan(backend: Backend, kernel: str, is_map: bool, a: Spec) -> Plan:
    plan = backend.plan(kernel, problem(is_map, a))
    assert plan is not None
    return plan


def results(task: Task, is_map: bool, a: Tensor, b: Tensor) -> tuple[Tensor, bool]:
    """For matched pairs, and whether any may be NaN because it was refused."""
    found, plan = torch.empty_like(a), _plan(task.backend, task.kernel, is_map, Spec(a.shape, a.dtype))
    return found, plan.forward((a, b), found, a.new_empty(0))


def forward(task: Task, route: Route, is_map: bool, inputs: Tensors) -> Tensors:
    def by_kernel(a: Tensor, b: Tensor) -> Tensors:
        found, any_refused = results(task, is_map, a, b)
        state = route.layout(specs_of([a, b]), task.options)[1:]
        outputs = [found, *(a.new_zeros(shape, dtype=dtype) for shape, dtype in state)]
        if not any_refused:
            return outputs
        return task.backend.amend(
            found[..., 0, 0].isnan(), outputs, functools.partial(task.solve, route), a, b
        )

    return blockwise(by_kernel, joint(*(t.shape[:-2] for t in inputs)), _copied(*inputs), inputs)


def backward(
    task: Task, route: Route, is_map: bool, upstream: Tensor, inputs: Tensors, state: Tensors
) -> Tensors:
    def by_kernel(upstream: Tensor, a: Tensor, b: Tensor, *state: Tensor) -> Tensors:
        room = [torch.empty_like(a) if is_needed else None for is_needed in task.needs]
        found = [t for t in room if t is not None]
        plan = _plan(task.backend, task.kernel, is_map, Spec(a.shape, a.dtype))
        if not plan.backward(upstream, (a, b), a.new_empty(0), room):
            return found
        return task.backend.amend(found[0][..., 0, 0].isnan(), found, generally, upstream, a, b, *state)

    def generally(upstream: Tensor, a: Tensor, b: Tensor, *state: Tensor) -> Tensors:
        return route.backward(task._replace(kernel=None), upstream, (a, b), state)

    leading = [t.shape[:-2] for t, is_needed in zip(inputs, task.needs, strict=True) if is_needed]
    return blockwise(by_kernel, upstream.shape[:-2], _copied(*inputs), (upstream, *inputs, *state), leading)


def _copied(a: Tensor, b: Tensor) -> int:
    """The elements in a pair's copy of a side. Matched sides are not copied, and go as one block."""
    return 0 if are_matched(a, b) else a.shape[-1] ** 2
