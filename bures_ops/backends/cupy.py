"""The Triton backend with CUDA C++ for what Triton does badly: pivoted Cholesky, and tiny problems."""

import importlib.util
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..kernels.common.dry_run import Launch
from ..kernels.common.tape import Bound
from . import cuda_kernels, cuda_launch
from .operands import Schedule
from .reasons import summary
from .triton import TritonBackend

if TYPE_CHECKING:
    from ..kernels.factor.panels import Panel


class CupyBackend(TritonBackend):
    name = "cupy"

    def __init__(self) -> None:
        self.installed = _is_installed()

    def decline(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"it needs CUDA tensors, and these are on {device}"
        if not self.installed:  # CuPy is optional, so this is no cause for a warning
            return "CuPy is not installed: add the extra cuda12 or cuda13, whichever matches torch's CUDA"
        return None

    def obstacle(self, device: torch.device) -> str | None:
        try:
            cuda_launch.cupy()
        except Exception as error:  # a CuPy for another CUDA version raises more than ImportError
            return f"CuPy cannot be imported ({summary(error)})"
        return None

    def describe(self) -> str:
        return f"CuPy {cuda_launch.cupy().__version__} over {super().describe()}"

    def bound(self, asked: Launch, device: torch.device) -> Bound | None:
        kernel = asked.build
        if not isinstance(kernel, cuda_kernels.CudaKernel):
            return super().bound(asked, device)
        return Bound(lambda blocks, _y, _z, _stream, *given: cuda_launch.start(kernel, device, blocks, given))

    def run_panel(self, matrices: int, panel: "Panel") -> None:
        a, state, first, second, entries, d, start, stop, *cutoff = panel
        resident = cuda_kernels.resident_cholesky(d) if stop - start == d else None
        if resident is None:
            arguments = (state, *first, *second, entries, d, start, stop, *cutoff)
            cuda_launch.launch(cuda_kernels.PANEL, matrices, a, *arguments)
        else:
            cuda_launch.launch(resident, matrices, a, *first, *second, entries, d, *cutoff)

    def polar(self, m: Tensor, schedule: Schedule) -> Tensor:
        height, width = m.shape[-2:]
        kernel = cuda_kernels.warp_polar(max(height, width), m.dtype, schedule)
        if kernel is None:
            return super().polar(m, schedule)
        p = m.new_empty(m.shape)
        cuda_launch.launch(kernel, m.numel() // (height * width), m.contiguous(), p, height, width)
        return p


def _is_installed() -> bool:
    try:
        return importlib.util.find_spec("cupy") is not None
    except ValueError:  # something in sys.modules stands in for it
        return True
