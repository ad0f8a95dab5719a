"""The backends, in the order that `auto` tries them."""

import functools
import importlib
from typing import NamedTuple

import torch

from ..backends.reference import Backend
from .checked import Checked
from .first_use import FirstUse


class Row(NamedTuple):
    module: str
    adapter: str
    device_type: str | None  # where `auto` tries it; None is everywhere
    builds_on: str | None = None


TABLE = {
    "cpp": Row("cpp", "CppBackend", "cpu"),
    "cupy": Row("cupy", "CupyBackend", "cuda", builds_on="triton"),
    "triton": Row("triton", "TritonBackend", "cuda"),
    "torch": Row("library", "LibraryBackend", None),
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
def first_use(backend: Backend, device: torch.device) -> FirstUse:
    return FirstUse(backend, device)


def _is_on_a_card(name: str, device: torch.device) -> bool:
    return TABLE[name].device_type == "cuda" and device.type == "cuda"


def _indexed(device: torch.device) -> torch.device:
    return torch.device(device.type, torch.cuda.current_device()) if device.index is None else device


def refusal(name: str, device: torch.device) -> str | None:
    """Why a backend cannot take tensors on `device`, or None if it can."""
    row, backend = TABLE[name], load(name)
    reason = backend.decline(device)
    if reason is not None or not _is_on_a_card(name, device):
        return reason
    if row.builds_on is not None and (reason := refusal(row.builds_on, device)) is not None:
        return f"it builds on {row.builds_on}, and {reason}"
    return first_use(backend, _indexed(device)).obstacle


@functools.cache
def _candidates(device: torch.device) -> list[str]:
    return [name for name, row in TABLE.items() if row.device_type in (device.type, None)]


@functools.cache
def _checked(backend: Backend, device: torch.device, may_fall_back: bool) -> Checked:
    base = TABLE[backend.name].builds_on if may_fall_back else None
    candidates = [backend] if base is None else [backend, load(base)]
    return Checked([first_use(each, device) for each in candidates], load("torch") if may_fall_back else None)


def select(name: str, device: torch.device) -> Backend:
    """The named backend, or for "auto" the first that accepts `device`."""
    for candidate in _candidates(device) if name == "auto" else (name,):
        reason = refusal(candidate, device)
        if reason is None:
            if _is_on_a_card(candidate, device):
                return _checked(load(candidate), _indexed(device), name == "auto")
            return load(candidate)
    raise RuntimeError(f"backend {name!r} cannot take this call: {reason}")
