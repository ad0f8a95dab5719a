"""Single numbers that steer a computation: NumPy's where the device may be read, and else tensors.

The same formulas serve both. On the host they cost no launch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.reference import Backend

Number = Any


def read(backend: Backend, *scalars: Tensor) -> Sequence[Number]:
    return list(map(np.float64, torch.stack(scalars).tolist())) if backend.can_look(scalars[0]) else scalars


def written(numbers: Sequence[Number], like: Tensor) -> Tensor:
    is_read = not isinstance(numbers[0], Tensor)
    return like.new_tensor(list(map(float, numbers))) if is_read else torch.stack(list(numbers))


def functions_for(number: Number) -> Any:
    return torch if isinstance(number, Tensor) else np


def add_(total: Tensor, t: Tensor, times: Number) -> Tensor:
    return total.addcmul_(t, times) if isinstance(times, Tensor) else total.add_(t, alpha=times)
