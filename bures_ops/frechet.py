"""The Fréchet distance between batches of features, fixed statistics, or one of each."""

import functools
import math

import torch
from torch import Tensor

from .backends.formulas import mean_less
from .backends.operands import Factor
from .functional import BackendName, call, covariance_distance, distance
from .linalg import few_rows
from .linalg.covariance import Options
from .linalg.route import specs_of
from .ops import checks, compat, fixed
from .ops import distance as batches
from .ops.distance import finished
from .selection.solvers import task_for
from .selection.table import select
from .statistics import arrays
from .statistics.arrays import Array, Numbers
from .statistics.moments import Moments


def fid(
    mu1: Numbers, sigma1: Numbers, mu2: Numbers, sigma2: Numbers, *, backend: BackendName = "auto"
) -> float:
    """|mu1 - mu2|^2 + Tr (sigma1 + sigma2 - 2 (sigma1 sigma2)^(1/2)): the score of FID, FAD and FVD.

    It is computed in float64, is never negative, and needs no ridge at any rank.

    Args:
        mu1: A mean of shape (d,), as an array or a tensor of any real dtype.
        sigma1: Its covariance, of shape (d, d).
        mu2: The other mean.
        sigma2: The other covariance.
        backend: "auto" takes the fastest that works on the covariances' device.

    Raises:
        ValueError: If a value is not finite, or a matrix is no covariance.
    """
    mean_a, a = arrays.mean_and_covariance(("mu1", "sigma1"), mu1, sigma1)
    mean_b, b = arrays.mean_and_covariance(("mu2", "sigma2"), mu2, sigma2)
    _check_widths("mu1 and mu2", len(a), len(b))
    device = b.device if a.is_cpu else a.device
    spread = float(covariance_distance(a.to(device), b.to(device), backend=backend))
    if math.isnan(spread):
        arrays.require_covariance("sigma1", a)
        arrays.require_covariance("sigma2", b)
    return spread + float((mean_a - mean_b.to(a.device)).square().sum())


def frechet_distance(
    x: Array | Moments, y: Array | Moments, *, squared: bool = True, backend: BackendName = "auto"
) -> Tensor:
    """The squared Fréchet distance, as in FID: |mean x - mean y|^2 plus the squared Bures distance between
    the unbiased covariances (Dowson and Landau, 1982).

    Args:
        x: Features of shape (..., n, d), as a tensor or a NumPy array, or `Moments`.
        y: Features of shape (..., m, d), or `Moments`. Leading dimensions broadcast.
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (...), differentiable for the features and on their device. It is float64 for two `Moments`
        or if any features are float64 or integers, and otherwise float32.
    """
    if isinstance(x, Moments):
        if isinstance(y, Moments):
            return finished(_between_moments(x, y, backend), squared)
        return finished(_against_moments("y", y, x, backend), squared)
    if isinstance(y, Moments):
        return finished(_against_moments("x", x, y, backend), squared)
    return call(batches.frechet_distance, _promoted(x, y), {"squared": squared, "backend": backend})


def _promoted(x: Array, y: Array) -> tuple[Tensor, Tensor]:
    first, second = arrays.as_tensor("x", x), arrays.as_tensor("y", y)
    if first.dtype != second.dtype:
        first, second = (arrays.on_float64_device(t).double() for t in (first, second))
    # An array has no device of its own.
    return (
        first if isinstance(x, Tensor) else first.to(second.device),
        second if isinstance(y, Tensor) else second.to(first.device),
    )


def _between_moments(x: Moments, y: Moments, backend: BackendName) -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    _check_widths("x and y", x.features, y.features)
    device = x.tally.origin.device
    rx, ry = (side.factored(device, backend) for side in (x, y))
    spread: Tensor = torch.ops.bures._between_factors.default(*rx, *ry, backend)
    first, second = _mean_of(x, device), _mean_of(y, device)
    # Saving rounds a mean to one number, which must not set statistics apart from their own file.
    return spread + (first - second).sum(0).square().sum() * (first.sum(0) != second.sum(0)).any()


def _against_moments(name: str, features: Array, target: Moments, backend: BackendName) -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    batch = checks.batch(name, arrays.as_tensor(name, features), least_rows=2)
    if batch.is_mps:
        return _against_moments(name, batch.cpu(), target, backend).to(batch.device)
    dtype, device = batch.dtype, batch.device
    _check_widths("x and y", batch.shape[-1], target.features)

    factor = functools.partial(target.factored, device, backend)
    mean, rows = target.derived(
        ("rows", dtype, device), lambda: [_mean_of(target, device), _stand_in(factor(), dtype)]
    )
    if compat.is_unobserved([batch]) and batch.dim() == 2:
        options = Options(backend, keeps=batch.requires_grad and torch.is_grad_enabled())
        if task_for("against_moments", select(backend, device), device, specs_of([batch]), options).solvers:
            triangle = target.derived("triangle", lambda: few_rows.triangle_of(factor()))
            value = fixed.TRIANGLE([batch, mean, rows, *triangle], options)[0]
            if not value.isnan():
                return value
    return _against_rows(mean, rows, backend, batch)


def _mean_of(moments: Moments, device: torch.device) -> Tensor:
    """As two rows that add up to it, since one float64 number would round a large mean too much."""
    return torch.stack([moments.tally.origin, moments.tally.offset]).to(device)


def _stand_in(factor: Factor, dtype: torch.dtype) -> Tensor:
    """d + 1 centred rows whose unbiased covariance is R^T R.

    Past R's rank k they are all equal, so that they span k directions even after rounding.
    """
    d, k = len(factor.r), factor.rank.double()
    r, others = torch.nn.functional.pad(factor.r, (0, 0, 0, 1)), d + 1 - k
    is_live = torch.arange(d + 1, device=r.device) < k
    shares = torch.where(is_live, (1 - (others / (d + 1)).sqrt()) / k, (others * (d + 1)).rsqrt())
    return (r.addr(shares, r.sum(0), alpha=-1) * d**0.5).to(dtype)


def _against_rows(mean: Tensor, rows: Tensor, backend: BackendName, batch: Tensor) -> Tensor:
    spread = distance(rows, batch, normalize=False, covariance="unbiased", backend=backend)
    if batch.dtype == mean.dtype:
        gap = mean_less(batch, mean[0])
    else:  # the gradient takes the narrow sum, whose own is a view and costs no pass
        narrow = batch.sum(-2)
        gap = (
            batch.detach().mean(-2, dtype=mean.dtype) - mean[0] + (narrow - narrow.detach()) / batch.shape[-2]
        )
    return spread + (gap - mean[1]).square().sum(-1).to(spread.dtype)


def _check_widths(names: str, first: int, second: int) -> None:
    if first != second:
        raise ValueError(f"{names} must have the same number of features, got {first} and {second}")
