"""Finds in interpreted kernels what only a card would punish: stray addresses, and unordered accesses.

The interpreter runs programs, and a program's statements, one after another. A card promises neither:
programs overlap, and so do a program's warps between two barriers.
"""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

from bures_ops.kernels.common import launch

NEVER = 0


class MemoryFault(AssertionError):
    pass


class _History:
    """Per element, the stretches in which it was written, first read and last read."""

    def __init__(self, tensor):
        self.start, self.size, self.width = tensor.data_ptr(), tensor.numel(), tensor.element_size()
        self.written, self.first_read, self.last_read = np.full((3, self.size), NEVER, np.int32)


class _Checker:
    """A stretch is a part of one program between barriers. Stretches are numbered from 1 as they begin."""

    def begin_launch(self, arguments):
        self.histories = [_History(tensor) for tensor in launch.tensors_in(arguments)]
        self.stretch = self.program_start = NEVER

    def begin_program(self):
        self.stretch = self.program_start = self.stretch + 1

    def barrier(self):
        self.stretch += 1

    def access(self, pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)].astype(np.int64)
        if addresses.size == 0:
            return
        low, high = addresses.min(), addresses.max()
        history = next(
            (h for h in self.histories if h.start <= low and high < h.start + h.size * h.width), None
        )
        if history is None:
            raise MemoryFault("an access outside the kernel's tensors")
        elements = (addresses - history.start) // history.width
        self._require_order(history.written[elements], "a write")
        if writes:
            self._require_order(history.first_read[elements], "a read")
            self._require_order(history.last_read[elements], "a read")
            history.written[elements] = self.stretch
        else:
            history.first_read[elements[history.first_read[elements] == NEVER]] = self.stretch
            history.last_read[elements] = self.stretch

    def _require_order(self, earlier, what):
        if ((earlier != NEVER) & (earlier < self.program_start)).any():
            raise MemoryFault(f"a race with {what} by another program")
        if (earlier == self.stretch).any():
            raise MemoryFault(f"a race with {what} by this program, with no barrier between")


@contextlib.contextmanager
def checking_memory():
    if not launch.INTERPRETED:
        yield
        return
    checker, launcher = _Checker(), launch.launcher

    def checked_launcher(*key):
        def run(programs, *arguments):
            checker.begin_launch(arguments)
            launcher(*key)(programs, *arguments)

        return run

    hooks = {
        "set_grid_idx": lambda *_: checker.begin_program(),
        "create_barrier": checker.barrier,
        "create_masked_load": lambda pointers, mask, *_: checker.access(pointers, mask, writes=False),
        "create_masked_store": lambda pointers, value, mask, *_: checker.access(pointers, mask, writes=True),
    }
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(launch, "launcher", checked_launcher))
        for name, hook in hooks.items():
            patches.enter_context(mock.patch.object(InterpreterBuilder, name, _preceded(name, hook)))
        yield


def _preceded(name, hook):
    method = getattr(InterpreterBuilder, name)

    def both(self, *arguments):
        hook(*arguments)
        return method(self, *arguments)

    return both
