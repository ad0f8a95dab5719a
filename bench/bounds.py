"""The accuracy that docs/reference.md and docs/roots.md promise. It is asked of every route alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from .oracle import at_unit_variances

# The docs state none for a streamed covariance but "rounding".
COVARIANCE = 1e-10
PROJECTOR = 2e-2
# In a singular float32 matrix at unit variances, eigenvalues up to this count as zero.
FLOAT32_NOISE = 4e-6


class Verdict(NamedTuple):
    value_error: float
    gradient_error: float | None
    accurate: bool


class Standard(NamedTuple):
    """The oracle's answer to one problem, and how near a route must come."""

    value: Tensor
    gradient: Tensor | None
    value_bound: Tensor | float
    gradient_bound: float
    traces: Tensor | None = None  # T of each distance; a matrix is judged against its own norm
    symmetric: bool = False  # only the symmetric part of the gradient has a meaning

    def judge(self, value: Tensor, gradient: Tensor | None) -> Verdict:
        """The worst value of a stack counts, and its gradient as a whole. A NaN is never accurate."""
        gap = value.to(self.value).reshape(self.value.shape) - self.value
        if self.traces is None:
            errors = torch.linalg.matrix_norm(gap) / torch.linalg.matrix_norm(self.value)
        else:
            errors = gap.abs() / self.traces
        accurate = bool((errors <= self.value_bound).all())
        if self.gradient is None:
            return Verdict(float(errors.max()), None, accurate)
        assert gradient is not None
        gap, expected = gradient.to(self.gradient) - self.gradient, self.gradient
        if self.symmetric:
            gap, expected = gap + gap.mT, expected + expected.mT
        error = float(gap.norm() / expected.norm())
        return Verdict(float(errors.max()), error, accurate and error <= self.gradient_bound)


class Whitening(Standard):
    """For an inverse root W of `value`, in any units: it is symmetric, and W A W is a projector."""

    def judge(self, value: Tensor, gradient: Tensor | None) -> Verdict:
        w, a = value.to(self.value), self.value
        if not w.isfinite().all():
            return Verdict(torch.nan, None, False)
        expected = torch.linalg.eigvalsh(at_unit_variances(a)[0]) > FLOAT32_NOISE
        gaps = torch.linalg.eigvalsh(w @ a @ w) - expected.double()
        error = float(max(gaps.abs().max(), (w - w.mT).norm() / w.norm()))
        return Verdict(error, None, error <= float(self.value_bound))


def gradient(dtype: torch.dtype, separated: bool = False) -> float:
    """`separated`: each non-zero singular value of X Y^T is at least 1e-3 |X|_2 |Y|_2.

    Otherwise this is the bound for real features, which also serves wherever the docs state none.
    """
    if dtype == torch.float32:
        return 3e-4 if separated else 2e-2
    return 1e-8 if separated else 1e-3


def training_loss(dtype: torch.dtype) -> float:
    return 1e-5 if dtype == torch.float32 else 1e-7


def measured_rows(dtype: torch.dtype, condition: float, share: Tensor) -> Tensor:
    """`share` is each distance over its T."""
    bound = 1e-10 if dtype == torch.float64 and condition <= 1e8 else training_loss(dtype)
    return _with_small_distances(bound, dtype, condition, share)


def covariance_distance(dtype: torch.dtype, condition: float, d: int, share: Tensor) -> Tensor:
    if dtype == torch.float32:
        bound = 1e-5 if condition <= 1e4 else 2e-3
    else:
        bound = 1e-10 if condition <= 1e8 else 1e-7 if condition <= 1e12 else 1e-7 * d**0.5
    return _with_small_distances(bound, dtype, condition, share)


def root(dtype: torch.dtype, condition: float, d: int, *, inverse: bool, singular: bool) -> float:
    single = dtype == torch.float32
    mild = condition <= (1e4 if single else 1e6)
    if inverse and not mild:
        raise ValueError(f"inv_sqrtm has no bound in {dtype} at condition {condition:g}")
    if inverse or (mild and not singular):
        return (3e-4 if inverse else 1e-4) if single else 1e-9
    return 2e-3 if single else 1e-7 * d**0.5


def _with_small_distances(bound: float, dtype: torch.dtype, condition: float, share: Tensor) -> Tensor:
    """The bound on the square root of a distance, restated for the distance itself."""
    on_root, limit = (1e-5, 1e3) if dtype == torch.float32 else (1e-11, 1e6)
    if condition > limit:
        return torch.full_like(share, bound)
    return (on_root * (2 * share.clamp_min(0).sqrt() + on_root)).clamp_max(bound)
