"""How accurately a distance is computed, by the input's dtype. Each error is a share of the traces."""

import torch

from ..backends.operands import Aim

F32, F64 = torch.float32, torch.float64
# The error allowed in a distance that is measured, and in its root's square.
VALUE_ERROR = {F32: 1e-6, F64: 5e-11}
ROOT_ERROR = {F32: 5e-6, F64: 5e-12}

# A round that spans a ratio r of singular values turns the weakest directions by about 1e-16 / r^2.
LOSS = {
    F32: Aim(2e-6, 0, 0, floor=1.2e-7, last_span=1.2e-7, rough_span=1e-6, is_double=False),
    F64: Aim(1e-10, 0, 0, floor=1e-11, last_span=1e-5, rough_span=2e-4, is_double=True),
}


def measuring(dtype: torch.dtype, floor: float) -> Aim:
    near, last_span = (1e-10, 1e-6) if dtype == F32 else (1e-6, 1e-5)
    return LOSS[dtype]._replace(
        value_error=VALUE_ERROR[dtype],
        root_error=ROOT_ERROR[dtype],
        near=near,
        floor=floor,
        last_span=last_span,
    )
