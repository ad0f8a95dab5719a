"""A route computes an operator and its first derivative with the solvers that it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.plans import Plan, Problem
from ..backends.reference import Backend

Tensors = Sequence[Tensor]


class Spec(NamedTuple):
    """What is known of a tensor before it exists."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def each(self, *shape: int, dtype: torch.dtype | None = None) -> "Spec":
        """For a stack of matrices: a tensor that holds `shape` for each of them."""
        return Spec((*self.shape[:-2], *shape), dtype or self.dtype)

    def wide(self, *shape: int) -> "Spec":
        return self.each(*shape, dtype=torch.float64)


def specs_of(tensors: Tensors) -> list[Spec]:
    return [Spec(t.shape, t.dtype) for t in tensors]


class Task(NamedTuple):
    """How one call is to be computed. `selection/solvers.py` decides it."""

    backend: Backend
    options: Any
    kernel: str | None = None  # the backend's kernel that is offered the whole call first
    solvers: Sequence[Callable[..., Any]] = ()  # those that follow it, in order
    needs: Sequence[bool] = (True, True)  # which gradients are wanted; none if the state is thrown away

    def plan(self, problem: Problem) -> Plan | None:
        return None if self.kernel is None else self.backend.plan(self.kernel, problem)

    def solve(self, *problem: Any) -> Any:
        """The answer of the first solver that gives one. The last always does."""
        return next(found for solver in self.solvers if (found := solver(self, *problem)) is not None)

    def keeping(self, keeps: bool) -> "Task":
        return self._replace(options=self.options._replace(keeps=keeps))


class Route(ABC):
    """Inputs are stacks of matrices of one dtype and one number of dimensions. No tensor is empty."""

    name: str
    operator: str  # whose list of solvers it takes
    inputs: tuple[str, ...]
    state: tuple[str, ...]
    # If neither holds, forward mode takes the operator's definition.
    gives_numbers, is_own_adjoint = False, False
    # Whether forward, and backward, always wait for a GPU.
    waits = (False, False)

    @abstractmethod
    def layout(self, inputs: Sequence[Spec], options: Any) -> list[Spec]:
        """The result, then the state."""

    @abstractmethod
    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        """The result, then the state."""

    @abstractmethod
    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        """The gradients that the task needs, in order."""

    def problem(self, inputs: Sequence[Spec], options: Any) -> Problem:
        """The call as a backend's kernel needs to see it."""
        raise NotImplementedError(f"no kernel takes {self.name}")

    def planned(self, task: Task, inputs: Sequence[Spec]) -> "Route":
        """The route that runs such calls, with whatever can be worked out before their numbers are known."""
        return self

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        """The option `keeps`, given whether a gradient is `wanted`."""
        return True

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        """What the inputs must be, if the first is taken as given."""
        d = inputs[0].shape[-1]
        return [spec.each(d, d, dtype=inputs[0].dtype) for spec in inputs]

    def with_gradients(self, task: Task, upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
        """The result and every gradient, without autograd."""
        outputs = self.forward(task, inputs)
        return [outputs[0], *self.backward(task, upstream, inputs, outputs[1:])]
