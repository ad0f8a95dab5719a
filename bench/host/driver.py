"""A CUDA driver that runs nothing, under Triton's real compiler and launcher. It takes CPU tensors."""

import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import torch

STREAM = 0x5EED
SOURCE = """
#include <cuda.h>
long launches;
void (*on_launch)(unsigned, unsigned, unsigned, CUstream, void**);
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** parameters, void** extra) {
  unsigned blocks = c->gridDimX * c->gridDimY * c->gridDimZ;
  launches++;
  if (on_launch) on_launch(blocks, c->blockDimX, c->sharedMemBytes, c->hStream, parameters);
  return f ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute a, CUdevice d) { return *value = 232448, 0; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute a, CUfunction f) { return *value = 1024, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)1, 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)1, 0; }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) { return *f = (CUfunction)1, 0; }
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute a, CUdeviceptr p) {
  return *(CUdeviceptr*)out = p, 0;
}
"""


def build(folder: Path) -> dict[str, str]:
    """Builds the driver in `folder`. Returns the variables for a process that is to `install` it."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise RuntimeError("the mock driver needs Triton")
    nvidia = Path(triton.origin).parent / "backends/nvidia"
    # Every other function that Triton mentions succeeds and does nothing.
    mentioned = re.findall(
        r"\bcu[A-Z]\w+", "".join((nvidia / f"driver.{e}").read_text() for e in ("c", "py"))
    )
    names = sorted({name + version for name in mentioned for version in ("", "_v2")})
    (folder / "driver.c").write_text(SOURCE)
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names)
    )
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia / 'include'}"]
    subprocess.run(["gcc", *flags, "driver.c", "rest.c", "-o", "libcuda.so.1"], cwd=folder, check=True)
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": search, "TRITON_LIBCUDA_PATH": str(folder), "TRITON_INTERPRET": "0"}


def install() -> ctypes.CDLL:
    """Makes this process take its CPU, whose index is None, for the current device and for an H100."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    library = ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1")))
    pretences = {
        "is_available": lambda: False,
        "current_device": lambda: None,
        "get_device_capability": lambda _: (9, 0),
        "device": contextlib.nullcontext,
    }
    vars(torch.cuda).update(pretences)
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, {None: STREAM}.get
    triton.runtime.driver.set_active(driver)
    return library
