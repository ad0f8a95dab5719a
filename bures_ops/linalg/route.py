"""A route is one way to compute an operator and its first derivative. It owns the state between the two."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.plans import Problem
from ..backends.reference import Backend


class Spec(NamedTuple):
    """What is known of a tensor before it exists."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def each(self, *shape: int, dtype: torch.dtype | None = None) -> "Spec":
        """For a stack of matrices: a tensor that holds `shape` for each of them."""
        return Spec((*self.shape[:-2], *shape), dtype or self.dtype)


class Route(ABC):
    """Inputs are stacks of matrices of one dtype and one number of dimensions. No tensor is empty."""

    name: str
    inputs: tuple[str, ...]
    state: tuple[str, ...]
    # Whether `backward` is handed the result too, in front of the state.
    needs_result = True
    # Whether a backend may take it over, given its `problem`.
    has_shortcut = True

    @abstractmethod
    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> list[Spec]:
        """The result, then the state."""

    @abstractmethod
    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
        """The result, then the state."""

    @abstractmethod
    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Any,
    ) -> list[Tensor]:
        """The gradients that `needs` asks for, in order."""

    def problem(self, inputs: Sequence[Spec], options: Any) -> Problem:
        """The call as a backend needs to see it, to take it over."""
        raise NotImplementedError(f"{self.name} has no shortcut")

    def planned(self, backend: Backend, inputs: Sequence[Spec], wide: torch.dtype, options: Any) -> "Route":
        """The route that runs such calls, with whatever can be worked out before their numbers are known."""
        return self

    def keeps_state(self, inputs: Sequence[Spec], wanted: bool) -> bool:
        """The option `keeps`, given whether a gradient is `wanted`."""
        return True

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        """What the inputs must be, if the first is taken as given."""
        return [inputs[0].each(inputs[0].shape[-1], inputs[0].shape[-1])]

    def with_gradients(
        self, backend: Backend, options: Any, upstream: Tensor, *inputs: Tensor
    ) -> list[Tensor]:
        """The result and every gradient, without autograd."""
        outputs = self.forward(backend, inputs, options)
        state = outputs if self.needs_result else outputs[1:]
        return [outputs[0], *self.backward(backend, upstream, inputs, state, [True] * len(inputs), options)]
