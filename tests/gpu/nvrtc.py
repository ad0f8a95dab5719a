"""Compiles every CUDA kernel as CuPy would, with no GPU, and reports what each needs.

`python tests/gpu/nvrtc.py 90` prints one JSON line per kernel, for whichever `bures_ops` it imports.
"""

import json
import re
import sys

import torch
from cupy.cuda import nvrtc

from bures_ops.backends import cuda_kernels
from bures_ops.backends.schedule import polar_rounds, polar_schedule


def every_kernel():
    yield from cuda_kernels.RESIDENT.values()
    yield cuda_kernels.PANEL
    for dtype in (torch.float32, torch.float64):
        for size in cuda_kernels.WARP_SIZES:
            yield cuda_kernels.warp_polar(size, dtype, polar_schedule(dtype, size))
    for size in cuda_kernels.WARP_SIZES:
        yield cuda_kernels.warp_polar(size, torch.float64, polar_rounds(torch.float64, 1e-5)[0])


def build(kernel, architecture):
    program = nvrtc.createProgram(kernel.source(), f"{kernel.name}.cu", [], [])
    options = [*cuda_kernels.OPTIONS, f"-arch=sm_{architecture}", "-ftz=true", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise RuntimeError(nvrtc.getProgramLog(program)) from None
    log = nvrtc.getProgramLog(program)
    return {
        "kernel": kernel.name,
        "macros": {name: value for name, value in kernel.macros if name != "SCHEDULE"},
        "sources": str(cuda_kernels.SOURCES),
        "threads": kernel.threads,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": int(re.search(r"(\d+) bytes stack frame", log)[1]),
        "shared": int(re.search(r"(\d+) bytes smem", log)[1]),
        "warnings": log.count("warning"),
    }


if __name__ == "__main__":
    for kernel in every_kernel():
        print(json.dumps(build(kernel, int(sys.argv[1]))))
