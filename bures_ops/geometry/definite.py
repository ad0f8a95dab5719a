"""Transport maps between positive definite matrices, by a backend's kernels. They refuse any other."""

import functools
from itertools import compress

import torch
from torch import Tensor

from ..backends.plans import Plan, Problem
from ..backends.reference import Backend
from ..linalg import roots
from ..linalg.factor import inverse_of
from ..linalg.route import Spec, Task, Tensors
from ..linalg.shortcut import Shortcut
from ..linalg.symmetric import product, symmetric_part
from ..tolerances import F64, MAP_GRADIENT_SPAN, Cutoff, measuring, rank_rule
from . import on_card


@functools.lru_cache(maxsize=256)
def _maps(
    backend: Backend, kernel: str, dtype: torch.dtype, any_rank: bool, *shapes: tuple[int, ...]
) -> Plan:
    problem = Problem("maps", shapes, F64, rank_rule(dtype, shapes[0][-1]), measuring(dtype))
    plan = backend.plan(kernel, problem._replace(only_definite=not any_rank))
    assert plan is not None
    return plan


def weighted_maps(
    task: Task, a: Tensor, b: Tensor, slopes: Tensor, dtype: torch.dtype, any_rank: bool = False
) -> tuple[Tensor, bool]:
    """The sum of -slopes T over each A's pairs, and whether any is NaN because it was refused.

    The tensors are float64, and the matrices were of `dtype`.
    """
    if task.kernel in on_card.KERNELS:
        maps, any_refused = on_card.results(task, True, a.expand_as(b).contiguous(), b)
        return maps.mul_(-slopes[..., None, None]).sum_to_size(a.shape), any_refused
    found, plan = torch.empty_like(a), _maps(task.backend, task.kernel, dtype, any_rank, a.shape, b.shape)
    return found, plan.backward(slopes, (a, b), a.new_empty(0), [found, None])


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


def pull_back(task: Task, is_map: bool, upstream: Tensor, a: Tensor, b: Tensor) -> Tensors:
    """The gradients of <G, T> or of <G, A T + T A> for a definite A and B. They are NaN where it refuses.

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

    return [symmetric_part(gradient()).to(a.dtype) for gradient in compress((for_a, for_b), task.needs)]
