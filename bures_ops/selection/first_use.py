"""On a card, each family of kernels is tried when a call first needs it. One that fails costs only itself."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..backends.reasons import summary
from ..backends.reference import Backend, is_capturing
from . import plan_trial, trial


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
            warn(f"bures_ops skips backend {self.backend.name!r} on {self.device}: {reason}")
        return reason

    def verdict(self, primitive: str, arguments: trial.Arguments) -> str | None:
        """Why the kernels for this call must not be used, or None."""
        first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        return self._verdict(
            trial.family(self.backend, primitive, arguments, self.device),
            f"{primitive} of {first.dtype} {first.shape[-2]} x {first.shape[-1]}",
            lambda: trial.run(self.backend, primitive, arguments, self.device),
        )

    def plan_verdict(self, kernel: plan_trial.Kernel) -> str | None:
        return self._verdict(
            frozenset([kernel]), str(kernel), lambda: plan_trial.run(self.backend, kernel, self.device)
        )

    def _verdict(self, family: trial.Family, problem: str, run: Callable[[], None]) -> str | None:
        with self.lock:
            if not family <= self.passed and family not in self.failed:
                self._try(family, problem, run)
            return self.failed.get(family)

    def _try(self, family: trial.Family, problem: str, run: Callable[[], None]) -> None:
        if is_capturing(self.device):
            raise UncheckedError(
                f"backend {self.backend.name!r} has not checked these kernels on {self.device} yet: "
                "make the same call once before capturing a graph"
            )
        try:
            run()
        except torch.OutOfMemoryError:  # that says nothing about the kernels
            raise
        except Exception as error:
            self.failed[family] = f"its kernels for {problem} failed their first-use check ({summary(error)})"
        else:
            self.passed |= family


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
