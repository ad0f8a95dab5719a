"""A backend under test, called with CPU tensors wherever it runs."""

import contextlib
import functools
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from torch.utils._python_dispatch import TorchDispatchMode

import bures_ops
from bures_ops.linalg.route import specs_of
from bures_ops.ops.choice import known_choice
from bures_ops.ops.registration import known_kernel
from bures_ops.selection.solvers import SOLVERS, task_for
from bures_ops.selection.table import load

# Multiplies the number of Hypothesis examples, for a deeper search.
DEPTH = float(os.environ.get("BURES_TEST_DEPTH", "1"))
CARD = torch.device("cuda")
KERNELS = ("lanes", "threads", "programs", "library", "native")
EIGENSOLVERS = ("eigenvalues", "eigenvectors")


@dataclass(frozen=True)
class Subject:
    name: str
    device: torch.device

    @property
    def interpreted(self):
        return self.name in ("triton", "cupy") and self.device.type == "cpu"

    def skip_if_interpreted(self):
        if self.interpreted:
            pytest.skip("too many kernel calls for the interpreter")

    def warns_on_a_cpu(self, cause):
        can_look = load(self.name).can_look(torch.empty(0, device=self.device))
        return pytest.warns(RuntimeWarning, match=cause) if can_look else contextlib.nullcontext()

    def call(self, function, *inputs, **options):
        moved = [t.to(self.device) if isinstance(t, torch.Tensor) else t for t in inputs]
        return function(*moved, backend=self.name, **options).cpu()

    distance = functools.partialmethod(call, bures_ops.distance)
    frechet_distance = functools.partialmethod(call, bures_ops.frechet_distance)
    covariance_distance = functools.partialmethod(call, bures_ops.covariance_distance)
    sqrtm = functools.partialmethod(call, bures_ops.sqrtm)
    inv_sqrtm = functools.partialmethod(call, bures_ops.inv_sqrtm)
    transport_map = functools.partialmethod(call, bures_ops.transport_map)
    geodesic = functools.partialmethod(call, bures_ops.geodesic)
    barycenter = functools.partialmethod(call, bures_ops.barycenter)
    pairwise = functools.partialmethod(call, bures_ops.pairwise)

    def for_all(self, *strategies):
        """Decorates a property and checks it at once, on seeded examples."""
        examples = 6 if self.interpreted else 40 if self.name == "cpp" else 20
        seeded = settings(
            max_examples=max(1, round(examples * DEPTH)),
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        return lambda check: seeded(given(*strategies)(check))()


class Recording(TorchDispatchMode):
    """The last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "bures":
            self.calls[operator] = [t.detach() if isinstance(t, torch.Tensor) else t for t in arguments]
        return operator(*arguments, **(options or {}))


def forget_decisions():
    known_choice.cache_clear()
    known_kernel.cache_clear()


def steer(monkeypatch, without=(), always=()):
    """Until the test ends, no call takes the first solvers, and the second apply at any size."""
    for operator, solvers in SOLVERS.items():
        kept = [s._replace(applies=lambda _: True) if s.name in always else s for s in solvers]
        monkeypatch.setitem(SOLVERS, operator, [s for s in kept if s.name not in without])
    forget_decisions()


def without_the_library(monkeypatch):
    """Until the test ends, `torch` takes the pivoted factor and the iteration, which keep the most digits."""
    steer(monkeypatch, without=("library", *EIGENSOLVERS))
    monkeypatch.setattr(load("torch"), "most_iterated", 10**6)


def task_of(route, backend, options, *inputs):
    """What a route is handed when it is called directly, as on a card."""
    return task_for(route.operator, backend, CARD, specs_of(inputs), options)


def run_route(route, backend, options, upstream, *inputs):
    return route.with_gradients(task_of(route, backend, options, *inputs), upstream, *inputs)


def gradients(function, *inputs, upstream=None, **options):
    """The result, then its gradient for each input."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    result = function(*leaves, **options)
    upstream = torch.ones_like(result) if upstream is None else upstream.to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)
