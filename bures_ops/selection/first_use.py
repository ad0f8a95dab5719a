"""On a card, each family of kernels is tried when a call first needs it. One that fails costs only itself."""

import functools
import threading
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.reasons import summary
from ..backends.reference import Backend
from . import trial

# Calls of so many different shapes are remembered.
REMEMBERED = 4096


class UncheckedError(RuntimeError):
    """A trial must wait for its results, which a graph capture forbids."""


class FirstUse:
    """What is known of one backend on one device."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.passed: set[Hashable] = set()
        self.failed: dict[trial.Family, str] = {}
        self.lock = threading.RLock()

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why none of its kernels can run there. It is announced once."""
        reason = self.backend.obstacle(self.device)
        if reason is not None:
            _warn(f"bures_ops skips backend {self.backend.name!r} on {self.device}: {reason}")
        return reason

    def verdict(self, primitive: str, arguments: trial.Arguments) -> str | None:
        """Why the kernels for this call must not be used, or None."""
        family = trial.family(self.backend, primitive, arguments, self.device)
        with self.lock:
            if not family <= self.passed and family not in self.failed:
                self._try(family, primitive, arguments)
            return self.failed.get(family)

    def _try(self, family: trial.Family, primitive: str, arguments: trial.Arguments) -> None:
        if is_capturing(self.device):
            raise UncheckedError(
                f"backend {self.backend.name!r} has not checked these kernels on {self.device} yet: "
                "make the same call once before capturing a graph"
            )
        try:
            trial.run(self.backend, primitive, arguments, self.device)
        except torch.OutOfMemoryError:  # that says nothing about the kernels
            raise
        except Exception as error:
            first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
            problem = f"{primitive} of {first.dtype} {first.shape[-2]} x {first.shape[-1]}"
            self.failed[family] = f"its kernels for {problem} failed their first-use check ({summary(error)})"
        else:
            self.passed |= family


class Checked(Backend):
    """Hands each primitive to the first of `candidates` whose kernels for it pass, and else to `fallback`."""

    def __init__(self, candidates: Sequence[FirstUse], fallback: Backend | None) -> None:
        self.candidates, self.fallback, self.name = candidates, fallback, candidates[0].backend.name
        self.chosen: dict[Hashable, Backend] = {}
        self.announced: set[str] = set()
        for primitive in trial.PROBLEMS:
            setattr(self, primitive, functools.partial(self._call, primitive))

    def describe(self) -> str:
        return self.candidates[0].backend.describe()

    def _call(self, primitive: str, *arguments: Any) -> Any:
        key = (primitive, *map(_outline, arguments))
        backend = self.chosen.get(key)
        if backend is None:
            try:
                backend = self._choose(primitive, arguments)
            except UncheckedError:
                if self.fallback is None:
                    raise
                return getattr(self.fallback, primitive)(*arguments)
            if len(self.chosen) >= REMEMBERED:
                self.chosen.clear()
            self.chosen[key] = backend
        return getattr(backend, primitive)(*arguments)

    def _choose(self, primitive: str, arguments: trial.Arguments) -> Backend:
        chosen, first_reason = self.fallback, None
        for candidate in self.candidates:
            reason = candidate.verdict(primitive, arguments)
            if reason is None:
                chosen = candidate.backend
                break
            first_reason = first_reason or reason
        if chosen is None:
            raise RuntimeError(f"backend {self.name!r} cannot take this call: {first_reason}")
        if first_reason is not None and first_reason not in self.announced:
            self.announced.add(first_reason)
            skipped = f"backend {self.name!r} on {self.candidates[0].device}"
            _warn(f"bures_ops takes {chosen.name!r} for one step of {skipped}: {first_reason}")
        return chosen


def _outline(argument: Any) -> Hashable:
    """What the choice of kernels can depend on. A batch or a factor goes by its first tensor."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.data_ptr() & 15
    if isinstance(argument, tuple | list):
        holds_tensors = isinstance(argument[0], Tensor) or hasattr(argument[0], "_fields")
        return _outline(argument[0]) if holds_tensors else tuple(argument)
    plain: Hashable = argument
    return plain


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
