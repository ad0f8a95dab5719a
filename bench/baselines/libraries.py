"""The covariance distance by other packages. They are slow to import, which must not count as their time."""

import ot
import scipy.linalg
from torch import Tensor
from torchmetrics.image.fid import _compute_fid

from .nuclear import trace


def scipy_fid(a: Tensor, b: Tensor) -> Tensor:
    """As pytorch-fid computes it."""
    return trace(a + b) - 2 * scipy.linalg.sqrtm((a @ b).numpy()).real.trace()


def torchmetrics_fid(a: Tensor, b: Tensor) -> Tensor:
    mean = a.new_zeros(len(a))
    return _compute_fid(mean, a, mean, b)


def pot(a: Tensor, b: Tensor) -> Tensor:
    """Two matrices, or all pairs of two stacks with shapes (p, 1, d, d) and (q, d, d)."""
    distance: Tensor = ot.gaussian.bures_distance(a[:, 0] if a.dim() == 4 else a, b)
    return distance.square()
