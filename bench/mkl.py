"""Lets MKL use its fast kernels on processors that are not Intel's. This module must not import torch."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

# MKL calls this to choose its kernels, and the first definition that was loaded answers.
SOURCE = "int asked; int mkl_serv_intel_cpu_true(void) { return asked = 1; }"


@functools.cache
def unhinder() -> ctypes.CDLL | None:
    """It works only before torch is imported. None if there is no compiler."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "vendor.so"))
        command = [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        try:
            subprocess.run(command, input=SOURCE, text=True, capture_output=True, check=True)
            return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        except (OSError, subprocess.CalledProcessError):
            return None


def is_unhindered() -> bool:
    """Whether MKL has taken our answer. It asks at its first product."""
    library = unhinder()
    return library is not None and bool(ctypes.c_int.in_dll(library, "asked").value)
