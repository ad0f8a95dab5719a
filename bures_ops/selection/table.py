"""The backends, in the order that `auto` tries them, and the sizes at which each changes its route."""

import functools
import importlib
from typing import NamedTuple

import torch

from ..backends.reference import Backend
from .first_use import FirstUse

F32, F64 = torch.float32, torch.float64
# By operator and dtype, the size from which an eigensolver beats the iteration on a CPU.
Crossovers = dict[tuple[str, torch.dtype], int]
# On a CPU, an X Y^T with one side this many times the other is measured after a QR.
LONG_SIDE = 5


class Row(NamedTuple):
    module: str
    adapter: str
    device_type: str | None  # where `auto` tries it; None is everywhere
    crossovers: Crossovers
    builds_on: str | None = None


def _crossovers(**sizes: tuple[int, int]) -> Crossovers:
    return {
        (name, dtype): size
        for name, both in sizes.items()
        for dtype, size in zip((F32, F64), both, strict=True)
    }


TABLE = {
    "cpp": Row(
        "cpp",
        "CppBackend",
        "cpu",
        _crossovers(sqrtm=(128, 56), inv_sqrtm=(32, 24), covariance_distance=(704, 256)),
    ),
    "cupy": Row("cupy", "CupyBackend", "cuda", {}, builds_on="triton"),
    "triton": Row("triton", "TritonBackend", "cuda", {}),
    "torch": Row(
        "reference",
        "Backend",
        None,
        _crossovers(sqrtm=(8, 8), inv_sqrtm=(8, 8), covariance_distance=(32, 32)),
    ),
}


@functools.cache
def load(name: str) -> Backend:
    """The one instance of a backend. Adapters are imported late, so CPU users never import Triton."""
    row = TABLE[name]
    backend: Backend = getattr(
        importlib.import_module(f"..backends.{row.module}", __package__), row.adapter
    )()
    return backend


@functools.cache
def _first_use(backend: Backend) -> FirstUse:
    return FirstUse(backend)


def refusal(name: str, device: torch.device) -> str | None:
    """Why a backend cannot take tensors on `device`, or None if it can."""
    row, backend = TABLE[name], load(name)
    reason = backend.decline(device)
    if reason is not None or row.device_type != "cuda" or device.type != "cuda":
        return reason
    if row.builds_on is not None and (reason := refusal(row.builds_on, device)) is not None:
        return f"it builds on {row.builds_on}, and {reason}"
    indexed = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    return _first_use(backend).verdict(indexed)


@functools.cache
def _candidates(device: torch.device) -> list[str]:
    return [name for name, row in TABLE.items() if row.device_type in (device.type, None)]


def select(name: str, device: torch.device) -> Backend:
    """The named backend, or for "auto" the first that accepts `device`."""
    for candidate in _candidates(device) if name == "auto" else (name,):
        reason = refusal(candidate, device)
        if reason is None:
            return load(candidate)
    raise RuntimeError(f"backend {name!r} cannot take this call: {reason}")
