"""The trial of a plan's kernel: a definite, a singular and a slightly indefinite matrix, beside `torch`.

A kernel for definite matrices must refuse the last two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.plans import Plan, Problem
from ..backends.reference import Backend
from ..geometry import transport
from ..kernels.common.tuning import THREAD_SIZES
from ..linalg import covariance, roots
from ..linalg.route import Route, Spec, Task, specs_of
from . import trial

ROUTES: dict[str, tuple[Route, Any]] = {
    "sqrtm": (roots.ROOT, roots.Options("torch", None)),
    "inv_sqrtm": (roots.INVERSE_ROOT, roots.Options("torch", None)),
    "covariance_distance": (covariance.COVARIANCES, covariance.Options("torch", True)),
    "transport_map": (transport.MAP, transport.Options("torch", True)),
    "cross_term": (transport.CROSS_TERM, transport.Options("torch", True, 0.3)),
}


class Kernel(NamedTuple):
    """All that a plan's method depends on, but for the leading dimensions."""

    operator: str
    dtype: torch.dtype
    d: int
    is_backward: bool

    @classmethod
    def of(cls, problem: Problem, is_backward: bool) -> "Kernel":
        return cls(problem.operator, problem.dtype, problem.shapes[0][-1], is_backward)

    def __str__(self) -> str:
        return f"{'the gradient of ' * self.is_backward}{self.operator} of {self.dtype} {self.d} x {self.d}"


def plan_for(backend: Backend, operator: str, inputs: Sequence[Spec]) -> Plan:
    route, options = ROUTES[operator]
    problem = route.problem(inputs, options)
    plan = backend.plan("threads" if inputs[0].shape[-1] in THREAD_SIZES else "programs", problem)
    assert plan is not None
    return plan


def state_for(operator: str, a: Tensor) -> Tensor:
    is_geometry = isinstance(ROUTES[operator][0], transport.Transport)
    return a.new_zeros(*a.shape[:-2], (1 + 2 * a.shape[-1]) * is_geometry)


def run(backend: Backend, kernel: Kernel, device: torch.device) -> None:
    """Raises unless it works."""
    route, options = ROUTES[kernel.operator]
    is_geometry = isinstance(route, transport.Transport)
    takes_all = kernel.d in THREAD_SIZES
    inputs = [_matrices(kernel, [0.3, 0, -1e-3], seed=0)]
    if len(route.inputs) == 2 and takes_all and not is_geometry:
        inputs = [inputs[0][:, None], _matrices(kernel, [0.5, 2], seed=1)[None]]
    elif len(route.inputs) == 2:
        inputs.append(_matrices(kernel, [2, 2, 2], seed=1))
    specs = specs_of(inputs)
    result = route.layout(specs, options)[0]
    upstream = trial.sample(inputs[0].new_empty(result.shape), seed=2)
    taken = slice(None if takes_all else 1)
    task = Task(
        trial.REFERENCE, options, None, [transport.by_factors if is_geometry else covariance.by_polar_factor]
    )
    expected = route.with_gradients(task, upstream[taken], *(t[taken] for t in inputs))

    plan = plan_for(backend, kernel.operator, specs)
    inputs, state = [t.to(device) for t in inputs], state_for(kernel.operator, inputs[0].to(device))
    found = [
        inputs[0].new_full(spec.shape, torch.inf) for spec in (specs if kernel.is_backward else [result])
    ]
    if kernel.is_backward:
        has_refused = plan.backward(upstream.to(device), inputs, state, found)
    else:
        has_refused = plan.forward(inputs, found[0], state)
    trial.compare([t[taken] for t in found], expected[1:] if kernel.is_backward else expected[:1])
    if not (takes_all or (has_refused and found[0][1:].isnan().all())):
        raise ArithmeticError("it does not refuse a matrix that is not definite")


def _matrices(kernel: Kernel, last_eigenvalues: list[float], seed: int) -> Tensor:
    leading = torch.linspace(1, 0.6, kernel.d - 1, device="cpu").tolist()
    values = torch.tensor([[*leading, last] for last in last_eigenvalues], dtype=torch.float64, device="cpu")
    axes = torch.linalg.qr(trial.sample(values.diag_embed(), seed)).Q
    matrices: Tensor = axes * values[:, None] @ axes.mT
    return matrices.to(kernel.dtype)
