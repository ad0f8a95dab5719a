"""The Fréchet distance between batches of features, fixed statistics, or one of each."""

import math

import torch
from torch import Tensor

from .backends.operands import wide_dtype
from .functional import BackendName, distance
from .ops import checks
from .ops.distance import finished
from .statistics.moments import Moments


def frechet_distance(
    x: Tensor | Moments, y: Tensor | Moments, *, squared: bool = True, backend: BackendName = "auto"
) -> Tensor:
    """The squared Fréchet distance, as in FID: |mean x - mean y|^2 plus the squared Bures distance between
    the unbiased covariances (Dowson and Landau, 1982).

    Args:
        x: Features of shape (..., n, d), or `Moments`.
        y: Features of shape (..., m, d), or `Moments`. Leading dimensions broadcast.
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (...), differentiable for the features and on their device. Two `Moments` give a float64 scalar.
    """
    if isinstance(x, Moments):
        if isinstance(y, Moments):
            return finished(_between_moments(x, y, backend), squared)
        return finished(_against_moments("y", y, x, backend), squared)
    if isinstance(y, Moments):
        return finished(_against_moments("x", x, y, backend), squared)
    result: Tensor = torch.ops.bures.frechet_distance.default(x, y, squared=squared, backend=backend)
    return result


def _between_moments(x: Moments, y: Moments, backend: BackendName) -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    _check_widths(x.features, y.features)
    mean = x.mean
    (mean_x, rx), (mean_y, ry) = (side.factored(mean.dtype, mean.device, backend) for side in (x, y))
    spread: Tensor = torch.ops.bures._between_factors.default(*rx, *ry, backend)
    return spread + (mean_x - mean_y).square().sum()


def _against_moments(name: str, batch: Tensor, fixed: Moments, backend: BackendName) -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    if not isinstance(batch, Tensor):
        raise TypeError(f"{name} must be a tensor or Moments, got {type(batch).__name__}")
    batch = checks.batch(name, batch, least_rows=2)
    m, d = batch.shape[-2:]
    _check_widths(d, fixed.features)
    fixed_mean, (r, _) = fixed.factored(batch.dtype, batch.device, backend)
    mean = batch.mean(-2, dtype=wide_dtype(batch.device))
    # Centring leaves m - 1 directions. A reflection puts them in as many rows, so that the iteration does not
    # search the rounding for one more.
    origin = torch.lerp(mean[..., None, :], batch[..., :1, :].to(mean.dtype), 1 / (1 + math.sqrt(m)))
    # The d rows of R act as a batch. "sum" compares R^T R sqrt((m - 1) / d) with Y^T Y sqrt(d / (m - 1)), so
    # the scale of Y and the final factor below turn that into R^T R against the unbiased covariance.
    rows = ((batch[..., 1:, :] - origin) / math.sqrt(d)).to(batch.dtype)
    spread = distance(r, rows, center=False, normalize=False, backend=backend) * math.sqrt(d / (m - 1))
    return spread + (mean - fixed_mean).square().sum(-1).to(spread.dtype)


def _check_widths(first: int, second: int) -> None:
    if first != second:
        raise ValueError(f"x and y must have the same number of features, got {first} and {second}")
