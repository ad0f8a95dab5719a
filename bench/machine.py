"""What the figures were measured on."""

import datetime
import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch

from bures_ops.selection.table import select

from . import cases, mkl
from .timing import CPU, seconds

PACKAGES = ("bures-ops", "torch", "numpy", "scipy", "torchmetrics", "pot")


def describe() -> dict[str, Any]:
    information = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", information.read_text()) if information.exists() else []
    a = torch.randn(1024, 1024)
    rate = 2 * 1024**3 / min(seconds(lambda: a @ a, 1, CPU) for _ in range(20))
    library = "MKL unhindered" if mkl.is_unhindered() else "MKL as shipped"
    return {
        "date": datetime.date.today().isoformat(),
        "processor": names[0] if names else platform.machine(),
        "threads": torch.get_num_threads(),
        "backend": select("auto", CPU).describe(),
        "library": library if torch.backends.mkl.is_available() else "no MKL",
        "product_rate": rate,
        "inputs": cases.source(),
        "versions": {"python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in PACKAGES},
    }
