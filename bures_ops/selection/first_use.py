"""A GPU backend is tried on small problems before it is trusted on a device."""

import threading
import warnings

import torch

from ..backends.reasons import summary
from ..backends.reference import Backend
from .trial import TRIALS


class FirstUse:
    """One backend's verdict per device: None, or why it must not be used there."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.verdicts: dict[torch.device, str | None] = {}
        self.lock = threading.RLock()

    def verdict(self, device: torch.device) -> str | None:
        """Any failure is announced once."""
        if device in self.verdicts:
            return self.verdicts[device]
        with self.lock:
            if device not in self.verdicts:
                if is_capturing(device):  # a trial must wait for its results, which a capture forbids
                    return "it has not been checked on this device yet: call it once before capturing a graph"
                reason = self.verdicts[device] = self.backend.obstacle(device) or self._failure(device)
                if reason is not None:
                    message = f"bures_ops skips backend {self.backend.name!r} on {device}: {reason}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self.verdicts[device]

    def _failure(self, device: torch.device) -> str | None:
        try:
            for trial in TRIALS:
                trial(self.backend, device)
        except torch.OutOfMemoryError:  # that says nothing about the kernels
            raise
        except Exception as error:
            return f"it failed its first-use check ({summary(error)})"
        return None


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
