"""Transport maps between positive definite matrices, by a backend's shortcuts. They refuse any other.

The gradient of the distance for A is I - T. Enlarging B enlarges T alone, so that I costs it no digits and
no distance is small.
"""

import functools
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from ..backends.operands import Cutoff
from ..backends.plans import Plan
from ..backends.reference import Backend
from ..linalg import covariance, roots
from ..linalg.route import Spec
from ..linalg.shortcut import Shortcut
from ..linalg.symmetric import diagonal, symmetric_part
from .stacks import product
from .turns import inverse_of

F64 = torch.float64
# T is enlarged by this.
GAIN = 2.0**65
# `pull_back` squares the condition of M, which costs too many digits beyond this.
WORST_CONDITION = 1e10
# As tensors, since torch takes a microsecond to wrap a number.
_SQUARED_GAIN, _INVERSE_GAIN, _SLOPE = torch.tensor([GAIN**2, 1 / GAIN, -1 / GAIN], dtype=F64, device="cpu")

DISTANCE, ROOT = Shortcut(covariance.ITERATED), Shortcut(roots.ROOT)


@functools.lru_cache(maxsize=256)
def plan_for(
    backend: Backend, route: Shortcut, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> tuple[Plan, int] | None:
    """A plan for float64 copies of matrices of `dtype`, and the size of its state for one problem."""
    if not backend.is_rational:  # the others' plans take singular matrices too
        return None
    specs = [Spec(shape, dtype) for shape in shapes]
    options = roots.Options(backend.name, 1 / WORST_CONDITION, keeps=False)
    problem = route.careful.problem(specs, options)
    # With no variances counted as even, each matrix must pass the test of definiteness. With every pivot
    # counted as rounding, one that fails it has no factor.
    problem = problem._replace(dtype=F64, rule=problem.rule._replace(even=0, level=1))
    plan = backend.plan(problem)
    if plan is None or not plan.needs_state:
        return None if plan is None else (plan, 0)
    size = route.layout(specs, F64, options._replace(keeps=True))[1].shape[-1]
    plan = backend.plan(problem._replace(state_size=size))
    return None if plan is None else (plan, size)


def takes_lanes(backend: Backend, d: int) -> bool:
    """Whether the backend takes broadcast pairs of this size, for less than it costs to fetch factors."""
    return plan_for(backend, DISTANCE, F64, (2, 1, d, d), (1, 2, d, d)) is not None


def enlarged(b: Tensor) -> Tensor:
    return b.double() * _SQUARED_GAIN


def weighted_maps(plan: Plan, size: int, a: Tensor, large: Tensor, slopes: Tensor) -> tuple[Tensor, bool]:
    """The sum of -slopes (GAIN T - I) over each A's pairs, and whether any is NaN because it was refused."""
    inputs, state = (a, large), a.new_empty((*slopes.shape, size))
    if not size:
        found = torch.empty_like(a)
        return found, plan.backward(slopes, inputs, state, [found, None])
    refused = plan.forward(inputs, torch.empty_like(slopes), state)
    found = torch.full_like(a, torch.nan) if refused else torch.empty_like(a)
    plan.backward(slopes, inputs, state, [found, None])
    return found, refused


def maps(backend: Backend, a: Tensor, b: Tensor) -> tuple[Tensor, bool]:
    """The float64 T of matched pairs, and whether any is NaN because it was refused."""
    planned, wide = plan_for(backend, DISTANCE, a.dtype, a.shape, b.shape), a.double()
    if planned is None:
        return torch.full_like(wide, torch.nan), True
    slopes = _SLOPE if a.dim() == 2 else wide.new_full(a.shape[:-2], -1 / GAIN)
    found, refused = weighted_maps(*planned, wide, enlarged(b), slopes)
    diagonal(found).add_(_INVERSE_GAIN)
    return found, refused


def pull_back(
    backend: Backend, is_map: bool, needs: Sequence[bool], upstream: Tensor, a: Tensor, b: Tensor
) -> list[Tensor]:
    """The gradients of <G, T> or of <G, A T + T A> for a definite A and B. They are NaN where it refuses.

    With A = R^T R and H the root of R B R^T, T is R^-1 H R^-T. The root's own gradient Z gives R^T Z R for B,
    and T A T = B makes that -T R^T Z R T for A.
    """
    planned = plan_for(backend, ROOT, F64, a.shape)
    if planned is None:
        return [torch.full_like(a, torch.nan)] * sum(needs)
    factor = backend.cholesky(symmetric_part(a.double()), Cutoff(0, 0))
    r, inverse, g = factor.r, inverse_of(backend, factor), symmetric_part(upstream.double())
    square = [symmetric_part(product(backend, r, b.double(), r.mT))]
    for_root = product(backend, inverse.mT, g, inverse) if is_map else 2 * product(backend, r, g, inverse)
    (plan, size), root, z = planned, torch.empty_like(r), torch.full_like(r, torch.nan)
    state = r.new_empty((*r.shape[:-2], size))
    if size or needs[0]:
        plan.forward(square, root, state)
    plan.backward(for_root, square, state, [z])

    def for_a() -> Tensor:
        aligned = product(backend, root, inverse.mT)
        moved = -product(backend, aligned.mT, z, aligned)
        return moved if is_map else moved.add_(product(backend, g, inverse, aligned), alpha=2)

    def for_b() -> Tensor:
        return product(backend, r.mT, z, r)

    return [symmetric_part(gradient()).to(a.dtype) for gradient in compress((for_a, for_b), needs)]
