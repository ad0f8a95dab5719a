"""Rivals of `Moments`: running sums, and distances that keep all they can of the fixed side."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import nuclear, rows

Loss = Callable[[Tensor], Tensor]


def running_sums(batches: Tensor) -> Tensor:
    """The covariance of a stream of batches, from float64 sums that are updated in place."""
    count, d = batches.shape[0] * batches.shape[1], batches.shape[2]
    total = batches.new_zeros(d, dtype=torch.float64)
    products = batches.new_zeros(d, d, dtype=torch.float64)
    for batch in batches:
        wide = batch.double()
        total += wide.sum(0)
        products.addmm_(wide.mT, wide)
    return products.addr_(total, total, alpha=-1 / count).div_(count - 1)


def mean_and_factor(real: Tensor) -> tuple[Tensor, Tensor]:
    """In float64, with R^T R the unbiased covariance."""
    mean = real.double().mean(0)
    return mean, rows.reduced((real - mean) / (len(real) - 1) ** 0.5)


def _loss(mean: Tensor, factor: Tensor, dtype: torch.dtype, rest: Callable[[Tensor, float], Tensor]) -> Loss:
    """`rest` takes the centred rows and their weight, and gives the terms that depend on them."""
    mean, trace = mean.to(dtype), factor.square().sum().to(dtype)

    def loss(y: Tensor) -> Tensor:
        y = y.to(dtype)
        centre = y.mean(0)
        return (centre - mean).square().sum() + trace + rest(y - centre, 1 / (len(y) - 1))

    return loss


def hand_written(route: rows.NormRoute, keep: Loss, dtype: torch.dtype, real: Tensor, _: Tensor) -> Loss:
    """`keep` turns R into the first argument of `route`."""
    mean, factor = mean_and_factor(real)
    kept = keep(factor)
    return _loss(mean, factor, dtype, lambda y, weight: rows.beyond_first_trace(route, kept, y, 1, weight))


def autograd(norm: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype, real: Tensor, _: Tensor) -> Loss:
    """`norm` takes R and Y, and gives the nuclear norm of Y R^T."""
    mean, factor = mean_and_factor(real)
    kept = factor.to(dtype)
    return _loss(mean, factor, dtype, lambda y, w: w * y.square().sum() - 2 * w**0.5 * norm(kept, y))


def svdvals(factor: Tensor, y: Tensor) -> Tensor:
    return torch.linalg.svdvals(y @ factor.mT).sum()


def between(by_svd: bool, x: Tensor, y: Tensor) -> Loss:
    """The distance between two sets of statistics whose factors are both kept."""
    (x_mean, rx), (y_mean, ry) = mean_and_factor(x), mean_and_factor(y)
    traces = rx.square().sum() + ry.square().sum()

    def distance(_: Tensor) -> Tensor:
        m = rx @ ry.mT
        root = nuclear.by_svd(m, False) if by_svd else nuclear.by_eigh(m @ m.mT, False)
        return (x_mean - y_mean).square().sum() + traces - 2 * root.value

    return distance
