"""The plans for transport maps. That of the C++ kernels is composed here, and takes definite matrices."""

import functools
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from ..backends.library_maps import Maps
from ..backends.plans import Plan, Problem, Weights
from ..backends.reference import Backend
from ..linalg import roots
from ..linalg.factor import inverse_of
from ..linalg.route import Spec, Task, Tensors
from ..linalg.shortcut import Shortcut
from ..linalg.symmetric import product, symmetric_part
from ..tolerances import F64, MAP_GRADIENT_SPAN, Cutoff, measuring, rank_rule

# These kernels make no temporaries, and take a whole table at once.
ON_CARD = ("threads", "programs")


def problem(a: Spec, weights: Weights | None) -> Problem:
    rule = rank_rule(a.dtype, a.shape[-1])
    return Problem("maps", (a.shape, a.shape), a.dtype, rule, measuring(a.dtype), weights=weights)


@functools.lru_cache(maxsize=256)
def plan_for(
    backend: Backend, kernel: str, a: Spec, weights: Weights | None, only_definite: bool = False
) -> Plan:
    """For matched pairs."""
    asked = problem(a, weights)._replace(only_definite=only_definite)
    plan = Composed(asked, backend, kernel) if kernel in ("lanes", "native") else backend.plan(kernel, asked)
    assert plan is not None
    return plan


@functools.lru_cache(maxsize=256)
def _summed(
    backend: Backend, kernel: str, dtype: torch.dtype, any_rank: bool, *shapes: tuple[int, ...]
) -> Plan:
    asked = problem(Spec(shapes[0], dtype), None)._replace(
        shapes=shapes, dtype=F64, only_definite=not any_rank
    )
    plan = backend.plan(kernel, asked)
    assert plan is not None
    return plan


def weighted_maps(
    task: Task, a: Tensor, b: Tensor, slopes: Tensor, dtype: torch.dtype, any_rank: bool = False
) -> tuple[Tensor, bool]:
    """The sum of -slopes T over each A's pairs, and whether any may be NaN because it was refused.

    The tensors are float64, and the matrices were of `dtype`.
    """
    if task.kernel in ON_CARD:
        maps, plan = torch.empty_like(b), plan_for(task.backend, task.kernel, Spec(b.shape, F64), None, True)
        any_refused = plan.forward((a.expand_as(b).contiguous(), b), maps, a.new_empty(0))
        return maps.mul_(-slopes[..., None, None]).sum_to_size(a.shape), any_refused
    found, plan = torch.empty_like(a), _summed(task.backend, task.kernel, dtype, any_rank, a.shape, b.shape)
    return found, plan.backward(slopes, (a, b), a.new_empty(0), [found, None])


class Composed(Maps):
    def __init__(self, problem: Problem, backend: Backend, kernel: str) -> None:
        super().__init__(problem, backend.can_look)
        self.task = Task(backend, None, kernel)

    def forward(self, inputs: Sequence[Tensor], result: Tensor, state: Tensor) -> bool:
        a, b = inputs[0].double(), inputs[1].double()
        t, any_refused = weighted_maps(self.task, a, b, a.new_full(a.shape[:-2], -1), result.dtype)
        if self.weights is None:
            result.copy_(t)
        else:
            self.finish(t, (a, b), result)
        return any_refused

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return product(self.task.backend, a, b)

    def pull_back(self, needs: Sequence[bool], is_map: bool, *operands: Tensor) -> Sequence[Tensor]:
        return _pull_back(self.task._replace(needs=needs), is_map, *operands)


@functools.lru_cache(maxsize=256)
def _root(backend: Backend, kernel: str, spec: Spec) -> tuple[Plan, int]:
    """A plan for a root whose eigenvalues span at most so much, and the size of its state for one problem."""
    options = roots.Options(backend.name, MAP_GRADIENT_SPAN, keeps=kernel != "lanes")
    size = Shortcut(roots.ROOT).layout([spec], options)[1].shape[-1]
    plan = backend.plan(
        kernel, roots.ROOT.problem([spec], options)._replace(only_definite=True, state_size=size)
    )
    assert plan is not None
    return plan, size


def _pull_back(task: Task, is_map: bool, upstream: Tensor, a: Tensor, b: Tensor) -> Tensors:
    """Their symmetric parts are the gradients of <G, T> or of <G, A T + T A>, or NaN where it refuses.

    With A = R^T R and H the root of R B R^T, T is R^-1 H R^-T. The root's own gradient Z gives R^T Z R for B,
    and T A T = B makes that -T R^T Z R T for A.
    """
    backend, (plan, size) = task.backend, _root(task.backend, task.kernel, Spec(a.shape, F64))
    factor = backend.cholesky(symmetric_part(a.double()), Cutoff(0, 0))
    r, inverse, g = factor.r, inverse_of(backend, factor), symmetric_part(upstream.double())
    square = [symmetric_part(product(backend, r, b.double(), r.mT))]
    for_root = product(backend, inverse.mT, g, inverse) if is_map else 2 * product(backend, r, g, inverse)
    root, z, state = torch.empty_like(r), torch.full_like(r, torch.nan), r.new_empty((*r.shape[:-2], size))
    if size or task.needs[0]:
        plan.forward(square, root, state)
    plan.backward(for_root, square, state, [z])

    def for_a() -> Tensor:
        aligned = product(backend, root, inverse.mT)
        moved = -product(backend, aligned.mT, z, aligned)
        return moved if is_map else moved.add_(product(backend, g, inverse, aligned), alpha=2)

    def for_b() -> Tensor:
        return product(backend, r.mT, z, r)

    return [gradient() for gradient in compress((for_a, for_b), task.needs)]
