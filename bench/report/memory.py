"""Peak extra memory of one forward + backward, as resident memory in a fresh process. Linux only."""

import ctypes
import functools
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch

import bures_ops

from .. import cases
from ..baselines import familiar, rows
from ..timing import forward_backward

ROUTES: dict[str, Callable[..., torch.Tensor]] = {
    "bures_ops": bures_ops.distance,
    "svdvals f32": functools.partial(rows.distance, rows.svdvals, torch.float32, normalize=True),
    "paper": familiar.paper,
}


@functools.cache
def peak_extra_bytes(route: str, case: cases.Case) -> int:
    """Counts the gradient and native scratch space, but not the inputs."""
    # A low threshold makes the allocator return each freed block, so that none is reused unseen.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "bench.report.memory", route, *map(str, case)]
    return int(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _measure(route: str, case: cases.Case) -> int:
    call = forward_backward(ROUTES[route], *cases.features(case))
    # The first call pages code in. Its thread ends, and with it the scratch space that threads keep.
    warm_up = threading.Thread(target=call)
    warm_up.start()
    warm_up.join()
    threading.Event().wait(0.2)
    return peak_during(call)


def peak_during(call: Callable[[], object]) -> int:
    """How far this process's resident memory rises during `call`, in bytes."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


if __name__ == "__main__":
    print(_measure(sys.argv[1], cases.Case(*map(int, sys.argv[2:]))))
