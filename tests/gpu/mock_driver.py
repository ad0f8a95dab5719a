"""Sends real binaries through Triton's real launcher to a mock CUDA driver, and reports what arrives there.

The interpreter bypasses this code. `python -m tests.gpu.mock_driver FOLDER` builds the mock in FOLDER, which
must be on LD_LIBRARY_PATH, and prints one JSON line per launch.
"""

import contextlib
import ctypes
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import launch

from . import edges

STREAM, DEVICE = 0x5EED, torch.device("cuda", 0)
NVIDIA = Path(triton.__file__).parent / "backends/nvidia"
DRIVER = """
#include <cuda.h>
void (*on_launch)(unsigned, unsigned, unsigned, CUstream, void**);
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** parameters, void** extra) {
  on_launch(c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX, c->sharedMemBytes, c->hStream, parameters);
  return f ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute a, CUdevice d) { return *value = 232448, 0; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute a, CUfunction f) { return *value = 1024, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)1, 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)1, 0; }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) { return *f = (CUfunction)1, 0; }
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute a, CUdeviceptr p) { return *(CUdeviceptr*)out =
p, 0; }
"""
Callback = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def build_driver(folder):
    """Every other function that Triton mentions succeeds and does nothing."""
    names = set(
        re.findall(r"\bcu[A-Z]\w+", "".join((NVIDIA / f"driver.{end}").read_text() for end in ("c", "py")))
    )
    weak = "".join(
        f"__attribute__((weak)) int {n}{end}() {{ return 0; }}\n" for n in names for end in ("", "_v2")
    )
    (folder / "driver.c").write_text(DRIVER)
    (folder / "rest.c").write_text(weak)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{NVIDIA / 'include'}"]
    subprocess.run(["gcc", *flags, "driver.c", "rest.c", "-o", "libcuda.so.1"], cwd=folder, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


def packed(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from packed(argument)
        elif isinstance(argument, torch.Tensor):
            yield struct.pack("Q", argument.data_ptr()).hex()
        else:
            yield struct.pack("d" if isinstance(argument, float) else "i", argument).hex()


def reporting_launcher(library):
    launcher = launch.launcher

    def reporting(variant, _, example):
        start = launcher(variant, DEVICE, example)
        metadata = start.binary.metadata
        declared = start.binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]

        def run(programs, *arguments):
            scratch = ["00" * 8] * 2  # Triton appends two pointers, unused here
            sent = [
                programs,
                32 * variant.config.warps,
                metadata.shared,
                STREAM,
                *packed(arguments),
                *scratch,
            ]
            received = []

            @Callback
            def on_launch(blocks, threads, shared, stream, parameters):
                values = [ctypes.string_at(parameters[i], width).hex() for i, width in enumerate(widths)]
                received.extend([blocks, threads, shared, stream, *values])

            ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
            start(programs, *arguments)
            print(json.dumps({"kernel": variant.kernel.__name__, "sent": sent, "received": received}))

        return run

    return reporting


def main(folder):
    library = build_driver(folder)
    pretences = {"current_device": 0, "get_device_capability": (9, 0), "device": contextlib.nullcontext()}
    for name, value in pretences.items():
        mock.patch.object(torch.cuda, name, return_value=value).start()
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_stream = {DEVICE.index: STREAM}.get
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(launch, "launcher", reporting_launcher(library)):
        for edge in (edges.loss(256, 256, 128, "feature"), edges.loss(256, 256, 4096, "kernel")):
            edge.compute(TritonBackend(), *edge.inputs())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
