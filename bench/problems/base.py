"""What every kind of problem provides."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ..baselines.nuclear import HAS_POLAR
from ..bounds import Standard
from ..timing import forward_backward

BackendName = Literal["auto", "torch", "cpp", "triton", "cupy"]
# A value, and its gradient for the last input if the problem has a backward pass.
Answer = tuple[Tensor, Tensor | None]
Call = Callable[[], Answer]
SHORT = {torch.float32: "f32", torch.float64: "f64"}


class Kept(NamedTuple):
    """A route with untimed set-up: `prepare` takes the inputs and returns a function of the last one."""

    prepare: Callable[..., Callable[[Tensor], Tensor]]


Route = Callable[..., Tensor] | Kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(abc.ABC):
    dtype: torch.dtype = torch.float32
    backward: bool = True
    # Whether a CUDA graph can hold our call.
    capturable: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def inputs(self) -> tuple[Tensor, ...]:
        """On the CPU, and the same at every call."""

    @abc.abstractmethod
    def ours(self, backend: BackendName) -> Route: ...

    @abc.abstractmethod
    def rivals(self) -> dict[str, Route]: ...

    @abc.abstractmethod
    def standard(self, inputs: tuple[Tensor, ...]) -> Standard: ...

    def familiar(self) -> dict[str, Route]:
        """Slow, well-known routes for the CPU, which are timed for context."""
        return {}

    def upstream(self, last: Tensor) -> Tensor | None:
        """The gradient that reaches the result; by default that of its sum."""
        return None

    def call(self, route: Route, inputs: tuple[Tensor, ...]) -> Call:
        *fixed, last = inputs
        function = route.prepare(*inputs) if isinstance(route, Kept) else functools.partial(route, *fixed)
        if self.backward:
            return forward_backward(function, last, upstream=self.upstream(last))
        return lambda: (function(last), None)

    def _named(self, function: str, shape: object, data: str) -> str:
        words = (function, str(shape), SHORT[self.dtype], "" if self.backward else "value", data)
        return " ".join(filter(None, words))

    @property
    def _with_polar(self) -> bool:
        """For a value alone, `svdvals` does a part of its work."""
        return HAS_POLAR and self.backward

    def _dtypes(self) -> dict[str, torch.dtype]:
        """What a rival may compute in: the input's dtype, or float64."""
        return {SHORT[dtype]: dtype for dtype in (self.dtype, torch.float64)}

    def _precisions(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        """The dtypes of a rival's long products and of its eigensolver."""
        mixed = {"mixed": (self.dtype, torch.float64)} if self.dtype != torch.float64 else {}
        return {label: (dtype, dtype) for label, dtype in self._dtypes().items()} | mixed

    def _in_each_dtype(self, functions: dict[str, Callable[..., Tensor]]) -> dict[str, Route]:
        return {
            f"{name} {label}": function if dtype == self.dtype else functools.partial(_widened, function)
            for name, function in functions.items()
            for label, dtype in self._dtypes().items()
        }


def _widened(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*(tensor.double() for tensor in inputs)).to(inputs[0].dtype)


def spectrum_label(condition: float | None) -> str:
    return "" if condition is None else f"cond {condition:.0e}".replace("e+0", "e").replace("e+", "e")
