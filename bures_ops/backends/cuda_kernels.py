"""The kernels of `cuda/`: which build a problem gets, and its source text."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from .operands import Schedule

SOURCES = Path(__file__).parents[1] / "cuda"
OPTIONS = ("--std=c++17",)
WARP = 32


class CudaKernel(NamedTuple):
    """The function `name` of `name.cu`, with these macros, for blocks of so many threads."""

    name: str
    threads: int
    macros: tuple[tuple[str, object], ...]

    def source(self) -> str:
        """One text with no #include, so that CuPy's cache sees every change."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return defines + (SOURCES / "common.cuh").read_text() + (SOURCES / f"{self.name}.cu").read_text()


# The largest matrix, then threads down and across. A thread holds at most 64 entries, half its registers.
RESIDENT = {
    size: CudaKernel("cholesky_resident", down * across, (("SIZE", size), ("DOWN", down), ("ACROSS", across)))
    for size, down, across in ((16, 4, 8), (32, 4, 8), (64, 8, 16), (128, 16, 16))
}
PANEL = CudaKernel("cholesky_panel", 512, (("THREADS", 512),))
WARP_SIZES = (16, 32)


def resident_cholesky(d: int) -> CudaKernel | None:
    return next((kernel for size, kernel in RESIDENT.items() if d <= size), None)


@functools.cache
def warp_polar(size: int, dtype: torch.dtype, schedule: Schedule) -> CudaKernel | None:
    """None for a matrix that is too large for one warp."""
    if size > WARP_SIZES[-1]:
        return None
    real = "double" if dtype == torch.float64 else "float"
    steps = ", ".join(f"{{Real({a!r}), Real({b!r}), Real({c!r})}}" for a, b, c in schedule)
    padded = next(limit for limit in WARP_SIZES if size <= limit)
    return CudaKernel("polar_warp", WARP, (("REAL", real), ("SIZE", padded), ("SCHEDULE", steps)))
