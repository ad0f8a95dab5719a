"""The definitions by float64 decompositions: what tests and benchmarks measure errors against."""

import math

import torch
from torch import Tensor


def prepared(phi: Tensor, center: bool = True, normalize: bool = True, eps: float = 1e-6) -> Tensor:
    if center:
        phi = phi - phi.mean(-2, keepdim=True)
    return torch.nn.functional.normalize(phi, dim=-1, eps=eps) if normalize else phi


def terms(
    real: Tensor,
    fake: Tensor,
    *,
    center: bool = True,
    normalize: bool = True,
    covariance: str = "sum",
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """T, the sum of the two trace terms, and the nuclear term: the distance is their difference."""
    x, y = real.double(), fake.double()
    if center:  # so that equal rows centre to exactly zero
        x, y = x - x[..., :1, :].detach(), y - y[..., :1, :].detach()
    x, y = prepared(x, center, normalize, eps), prepared(y, center, normalize, eps)
    n, m = x.shape[-2], y.shape[-2]
    divisors = {"sum": (math.sqrt(n / m), math.sqrt(m / n)), "mean": (n, m), "unbiased": (n - 1, m - 1)}
    x, y = x / math.sqrt(divisors[covariance][0]), y / math.sqrt(divisors[covariance][1])
    traces = x.square().sum((-2, -1)) + y.square().sum((-2, -1))
    if min(n, m) > max(x.shape[-1], 512):
        # Exact, for value and gradient: rotations onto the column spaces, held fixed.
        x, y = (torch.linalg.qr(z.detach()).Q.mT @ z for z in (x, y))
    return traces, 2 * torch.linalg.svdvals(x @ y.mT).sum(-1)


def root(a: Tensor, power: float = 0.5, rank: int | None = None) -> Tensor:
    """A^power over the `rank` largest eigenvalues, by default all that are positive."""
    values, vectors = torch.linalg.eigh(a.double())
    kept = values > 0
    if rank is not None:
        kept &= torch.arange(a.shape[-1], device=a.device) >= a.shape[-1] - rank
    return vectors * torch.where(kept, values**power, 0)[..., None, :] @ vectors.mT


def at_unit_variances(a: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation matrix, and the inverse deviations. A variable with no variance has zeros in both."""
    scales = a.diagonal(dim1=-2, dim2=-1).rsqrt().nan_to_num(posinf=0)
    return a * scales[..., None] * scales[..., None, :], scales


def covariance_distance(a: Tensor, b: Tensor) -> Tensor:
    traces = (a.double() + b.double()).diagonal(dim1=-2, dim2=-1).sum(-1)
    return traces - 2 * torch.linalg.svdvals(root(a) @ root(b)).sum(-1)


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())
