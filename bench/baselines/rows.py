"""Rivals for two batches. Each `by_` route gives the nuclear norm of Y X^T, and its gradient for Y."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..oracle import prepared
from . import nuclear

# The nuclear norm, and its gradient if that is wanted.
Norm = tuple[Tensor, Tensor | None]
NormRoute = Callable[[Tensor, Tensor, bool], Norm]
# Takes centred X and Y, and the weights of their two covariances.
Spread = Callable[[Tensor, Tensor, float, float], Tensor]


def squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square().sum(-1)


def reduced(x: Tensor) -> Tensor:
    """At most d rows with the same X^T X."""
    return torch.linalg.qr(x, mode="r").R if x.shape[-2] > x.shape[-1] else x


def by_gram(x: Tensor, y: Tensor, gradient: bool, *, solver: torch.dtype) -> Norm:
    """`eigh` of the smaller of M^T M and M M^T. Only that step is in the `solver` dtype."""
    centring_costs_a_rank = min(x.shape[-2], y.shape[-2]) <= x.shape[-1]
    x = reduced(x)
    m = (y @ x.mT).to(solver)
    tall = m.shape[-2] > m.shape[-1]
    value, half = nuclear.by_eigh(m.mT @ m if tall else m @ m.mT, gradient, centring_costs_a_rank)
    if half is None:
        return value, None
    polar = m @ (half @ half.mT) if tall else half @ (half.mT @ m)
    return value, polar.to(x.dtype) @ x


def by_polar(x: Tensor, y: Tensor, gradient: bool) -> Norm:
    x = reduced(x)
    value, polar = nuclear.by_polar(y @ x.mT)
    return value, polar @ x if gradient else None


def by_cholesky(x: Tensor, y: Tensor, gradient: bool, *, solver: torch.dtype) -> Norm:
    """From the two d x d covariances, of which the first must be definite."""
    return by_factor(torch.linalg.cholesky((x.mT @ x).to(solver)), y, gradient)


def by_factor(factor: Tensor, y: Tensor, gradient: bool) -> Norm:
    """For a known L with L L^T = X^T X, in the solver's dtype."""
    value, half = nuclear.by_eigh(factor.mT @ (y.mT @ y).to(factor.dtype) @ factor, gradient)
    return value, None if half is None else y @ nuclear.transport(factor, half).to(y.dtype)


def by_covariance(covariance: Tensor, y: Tensor, gradient: bool) -> Norm:
    """For a known X^T X and at most d centred rows: `eigh` of Y X^T X Y^T. The gradient reuses Y X^T X."""
    product = y @ covariance
    value, half = nuclear.by_eigh(product @ y.mT, gradient, singular=True)
    return value, None if half is None else half @ half.mT @ product


def hand_written(route: NormRoute, x: Tensor, y: Tensor, x_weight: float, y_weight: float) -> Tensor:
    return x_weight * squares(x) + beyond_first_trace(route, x, y, x_weight, y_weight)


def beyond_first_trace(route: NormRoute, x: Tensor, y: Tensor, x_weight: float, y_weight: float) -> Tensor:
    rows, weight = y.detach(), 2 * math.sqrt(x_weight * y_weight)
    norm, gradient = route(x, rows, y.requires_grad)
    if gradient is not None:
        gradient.mul_(-weight).add_(rows, alpha=2 * y_weight)
    return nuclear.with_gradient(y, y_weight * squares(rows) - weight * norm, gradient)


def svdvals(x: Tensor, y: Tensor, x_weight: float, y_weight: float) -> Tensor:
    """Singular values with autograd, after a QR of each tall batch that needs no gradient."""
    m = reduced(x) @ (y if y.requires_grad else reduced(y)).mT
    traces = x_weight * squares(x) + y_weight * y.square().sum((-2, -1))
    return traces - 2 * math.sqrt(x_weight * y_weight) * torch.linalg.svdvals(m).sum(-1)


def distance(spread: Spread, dtype: torch.dtype, real: Tensor, fake: Tensor, *, normalize: bool) -> Tensor:
    x, y = (prepared(batch, normalize=normalize).to(dtype) for batch in (real, fake))
    ratio = math.sqrt(y.shape[-2] / x.shape[-2])
    return spread(x, y, ratio, 1 / ratio)


def frechet(spread: Spread, dtype: torch.dtype, x: Tensor, y: Tensor) -> Tensor:
    x, y = x.to(dtype), y.to(dtype)
    x_mean, y_mean = x.mean(-2, keepdim=True), y.mean(-2, keepdim=True)
    shift = (x_mean - y_mean).square().sum((-2, -1))
    return shift + spread(x - x_mean, y - y_mean, 1 / (x.shape[-2] - 1), 1 / (y.shape[-2] - 1))
