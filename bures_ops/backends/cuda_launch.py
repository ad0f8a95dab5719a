"""Compiling a CUDA kernel through CuPy, and launching it on torch's current stream."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..kernels.common import dry_run
from .cuda_kernels import OPTIONS, CudaKernel


def launch(kernel: CudaKernel, blocks: int, first: Tensor, *rest: Tensor | int | float) -> None:
    """CuPy passes a Python int as 64 bits and a float as a double. It never sees or owns the memory."""
    if (dry := dry_run.current()) is not None:
        return dry.note(kernel, blocks, first, *rest)
    arguments = tuple(value.data_ptr() if isinstance(value, Tensor) else value for value in (first, *rest))
    start(kernel, first.device, blocks, arguments)


def start(kernel: CudaKernel, device: torch.device, blocks: int, arguments: tuple[int | float, ...]) -> None:
    index = device.index
    # torch goes first: on leaving, CuPy returns to the device that it found, and would make a context there.
    with torch.cuda.device(index), cupy().cuda.Device(index):
        handle = torch.cuda.current_stream(index).cuda_stream
        with _stream(handle, index):
            _compiled(kernel)((blocks,), (kernel.threads,), arguments)


@functools.cache
def cupy() -> Any:
    return importlib.import_module("cupy")


@functools.cache
def _compiled(kernel: CudaKernel) -> Any:
    """CuPy builds it at its first launch on each device, and keeps the binary on disk."""
    return cupy().RawKernel(kernel.source(), kernel.name, options=OPTIONS)


class _ForeignStream:
    """A stream handle under the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=64)
def _stream(handle: int, index: int) -> Any:
    cuda = cupy().cuda
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
        return cuda.Stream.from_external(_ForeignStream(handle))
    return cuda.ExternalStream(handle, index)
