"""A call that looks at its values skips kernels that it needs under capture, where none can be checked.

Graphs are warmed up on a side stream. So there, the first such call for a shape also runs as if captured.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.reference import REHEARSING, Kernel, is_capturing


def is_warming_up(device: torch.device) -> bool:
    if device.type != "cuda" or is_capturing(device):
        return False
    return bool(torch.cuda.current_stream(device) != torch.cuda.default_stream(device))


def rehearsed(kernel: Kernel, device: torch.device) -> Kernel:
    is_due = True

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        nonlocal is_due
        if is_due and is_warming_up(device):
            is_due, token = False, REHEARSING.set(True)
            try:
                kernel(inputs)
            finally:
                REHEARSING.reset(token)
        return kernel(inputs)

    return run
