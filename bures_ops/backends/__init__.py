"""The table of backends, in the order that `auto` tries them."""

import functools
import importlib
from typing import NamedTuple

import torch

from .reference import Backend


class Row(NamedTuple):
    module: str
    adapter: str
    device_type: str | None  # where `auto` tries it; None is everywhere


TABLE = {
    "cpp": Row("cpp", "CppBackend", "cpu"),
    "cupy": Row("cupy", "CupyBackend", "cuda"),
    "triton": Row("triton", "TritonBackend", "cuda"),
    "torch": Row("reference", "Backend", None),
}


@functools.cache
def load(name: str) -> Backend:
    """The one instance of a backend. Adapters are imported late, so CPU users never import Triton."""
    row = TABLE[name]
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{row.module}"), row.adapter)()
    return backend


@functools.cache
def _candidates(device: torch.device) -> list[Backend]:
    return [load(name) for name, row in TABLE.items() if row.device_type in (device.type, None)]


def select(name: str, device: torch.device) -> Backend:
    """The named backend, or for "auto" the first that accepts `device`."""
    if name == "auto":
        return next(backend for backend in _candidates(device) if backend.decline(device) is None)
    backend = load(name)
    reason = backend.decline(device)
    if reason is not None:
        raise RuntimeError(f"backend {name!r} cannot take this call: {reason}")
    return backend
