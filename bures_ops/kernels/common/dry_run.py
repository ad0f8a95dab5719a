"""Listing the launches that a call would make, by running it on meta tensors."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch


class Launch(NamedTuple):
    build: Hashable  # all that the binary depends on
    programs: int
    arguments: tuple[Any, ...]


class DryRun(NamedTuple):
    device: torch.device  # the one that the meta tensors stand for
    launches: list[Launch]

    def note(self, build: Hashable, programs: int, *arguments: Any) -> None:
        self.launches.append(Launch(build, programs, arguments))


_current: contextvars.ContextVar[DryRun | None] = contextvars.ContextVar("dry_run", default=None)
current = _current.get


@contextlib.contextmanager
def dry_run(device: torch.device) -> Iterator[list[Launch]]:
    """Within it, this thread compiles and launches nothing. Yields what it asks for."""
    launches: list[Launch] = []
    token = _current.set(DryRun(device, launches))
    try:
        yield launches
    finally:
        _current.reset(token)
