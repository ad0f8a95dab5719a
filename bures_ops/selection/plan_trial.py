"""The trial of a plan's kernel: a definite, a singular and a slightly indefinite matrix, beside `torch`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.plans import Problem
from ..backends.reference import Backend
from ..linalg import covariance, roots
from ..linalg.route import Route, Task, specs_of
from . import trial

ROUTES: dict[str, tuple[Route, Any]] = {
    "sqrtm": (roots.ROOT, roots.Options("torch", None)),
    "inv_sqrtm": (roots.INVERSE_ROOT, roots.Options("torch", None)),
    "covariance_distance": (covariance.COVARIANCES, covariance.Options("torch", True)),
}


class Kernel(NamedTuple):
    """All that the one build of a plan's method depends on."""

    operator: str
    dtype: torch.dtype
    d: int
    is_backward: bool

    @classmethod
    def of(cls, problem: Problem, is_backward: bool) -> "Kernel":
        root = problem.reach
        operator = "covariance_distance" if root is None else "inv_sqrtm" if root.inverse else "sqrtm"
        return cls(operator, problem.dtype, problem.shapes[0][-1], is_backward)

    def __str__(self) -> str:
        return f"{'the gradient of ' * self.is_backward}{self.operator} of {self.dtype} {self.d} x {self.d}"


def run(backend: Backend, kernel: Kernel, device: torch.device) -> None:
    """Raises unless it works."""
    route, options = ROUTES[kernel.operator]
    inputs = [_matrices(kernel, [0.3, 0, -1e-3], seed=0)]
    if len(route.inputs) == 2:
        inputs = [inputs[0][:, None], _matrices(kernel, [0.5, 2], seed=1)[None]]
    specs = specs_of(inputs)
    result = route.layout(specs, options)[0]
    upstream = trial.sample(inputs[0].new_empty(result.shape), seed=2)
    expected = route.with_gradients(
        Task(trial.REFERENCE, options, None, [covariance.by_polar_factor]), upstream, *inputs
    )

    plan = backend.plan("threads", route.problem(specs, options))
    assert plan is not None
    inputs, state = [t.to(device) for t in inputs], torch.empty(0, device=device)
    expected = expected[1:] if kernel.is_backward else expected[:1]
    found = [torch.full_like(t, torch.nan, device=device) for t in expected]
    if kernel.is_backward:
        plan.backward(upstream.to(device), inputs, state, found)
    else:
        plan.forward(inputs, found[0], state)
    trial.compare(found, expected)


def _matrices(kernel: Kernel, last_eigenvalues: list[float], seed: int) -> Tensor:
    leading = [1, 0.6][: kernel.d - 1]
    values = torch.tensor([[*leading, last] for last in last_eigenvalues], dtype=torch.float64, device="cpu")
    axes = torch.linalg.qr(trial.sample(values.diag_embed(), seed)).Q
    matrices: Tensor = axes * values[:, None] @ axes.mT
    return matrices.to(kernel.dtype)
