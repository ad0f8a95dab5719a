"""`torch.ops.bures.frechet_distance`."""

from torch import Tensor

from ..backends.operands import wide_dtype
from . import checks
from .dispatch import Kernel
from .distance import DISTANCE, distance_through


def _frechet_distance(kernel: Kernel, x: Tensor, y: Tensor, *, backend: str = "auto") -> Tensor:
    x, y = checks.batch("x", x, least_rows=2), checks.batch("y", y, least_rows=2)
    checks.pair("x and y", x, y)
    spread = distance_through(kernel, x, y, normalize=False, covariance="unbiased", backend=backend)
    wide = wide_dtype(x.device)
    shift = x.mean(-2, dtype=wide) - y.mean(-2, dtype=wide)
    return spread + shift.square().sum(-1).to(spread.dtype)


DISTANCE.publish('frechet_distance(Tensor x, Tensor y, *, str backend="auto") -> Tensor', _frechet_distance)
