"""Rivals of `Moments`: running sums, and distances that keep all they can of the fixed side."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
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


class Average(NamedTuple):
    """A moving average whose one earlier step saw the rows `past`, about to take a batch. All is float64."""

    mean: Tensor
    rows: Tensor  # their X^T X is the past's part of the next covariance
    share: float  # of the batch

    @classmethod
    def of(cls, past: Tensor, n: int, decay: float) -> "Average":
        share, (mean, factor) = (n - 1) / (decay * (len(past) - 1) + n - 1), mean_and_factor(past)
        return cls(mean, factor * (1 - share) ** 0.5, share)

    def loss(self, target_mean: Tensor, traces: Tensor, norm: Loss, y: Tensor) -> Tensor:
        """`norm` takes the batch's part Z of the covariance, and gives the trace of the root of R C R^T."""
        y, share = y.double(), self.share
        mean = y.mean(0)
        z = (y - mean) * (share / (len(y) - 1)) ** 0.5
        growth, cross = z.square().sum(), norm(z)
        value = (self.mean.lerp(mean, share) - target_mean).square().sum() + traces + growth - 2 * cross
        steering = (mean - target_mean).square().sum() + (
            growth * (1 - (1 - share) / len(y)) - 2 * cross
        ) / share
        return value.detach() + (steering - steering.detach())

    def drift(self, factor: Tensor, past: Tensor, w: Tensor, own: Tensor) -> Tensor:
        """What the batch's change takes off the gradient of `norm` for w = Z R^T. `own` is w^T w."""
        n, share, lag = len(w), self.share, 1 - self.share
        variances = torch.maximum(past.diagonal() + own.diagonal(), own.diagonal() / (4 * share))
        s = ((factor.norm(dim=1) ** 4 + variances) / 2).sqrt()
        curvature = (s[:, None] + s).mul_(s[:, None]).mul_(s).mul_(max(n - 2, len(s))).reciprocal_()
        others = (own * ((n - 1) * lag / share)).sub_(past, alpha=n - 2).mul_(curvature)
        return (w @ others).sub_((w.square() @ curvature).mul_(w), alpha=lag * n / share)

    def drifted(self, factor: Tensor, norm: Loss) -> Loss:
        """`norm` with `drift` in its gradient."""
        kept = self.rows @ factor.mT
        past = kept.mT @ kept

        def total(z: Tensor) -> Tensor:
            w = z.detach() @ factor.mT
            return norm(z) - ((z - z.detach()) * (self.drift(factor, past, w, w.mT @ w) @ factor)).sum()

        return total


# Takes R and the average, keeps what it likes of them, and returns the `norm` of `Average.loss`.
StepRoute = Callable[[Tensor, Average], Loss]


def averaged(route: StepRoute, decay: float, real: Tensor, past: Tensor, y: Tensor) -> Loss:
    (mean, factor), average = mean_and_factor(real), Average.of(past, len(y), decay)
    factor = torch.linalg.svd(factor, full_matrices=False).U.mT @ factor  # the target's eigenbasis
    traces = factor.square().sum() + average.rows.square().sum()
    return functools.partial(average.loss, mean, traces, route(factor, average))


def step_by_svdvals(factor: Tensor, average: Average) -> Loss:
    kept = average.rows @ factor.mT
    return average.drifted(factor, lambda z: torch.linalg.svdvals(torch.cat([kept, z @ factor.mT])).sum())


def step_by_low_rank(factor: Tensor, average: Average) -> Loss:
    """The average is held as R C R^T, so that only the eigensolver takes d^3 operations."""
    gram = factor @ (average.rows.mT @ average.rows) @ factor.mT

    def norm(z: Tensor) -> Tensor:
        w = z.detach() @ factor.mT
        own = w.mT @ w
        value, half = nuclear.by_eigh(gram + own, z.requires_grad)
        slope = None if half is None else (w @ half @ half.mT - average.drift(factor, gram, w, own)) @ factor
        return nuclear.with_gradient(z, value, slope)

    return norm


def step_by_sandwich(factor: Tensor, average: Average) -> Loss:
    """The usual step: autograd through eigvalsh(R C R^T)."""
    covariance = average.rows.mT @ average.rows

    def norm(z: Tensor) -> Tensor:
        values = torch.linalg.eigvalsh(factor @ torch.addmm(covariance, z.mT, z) @ factor.mT)
        root_trace: Tensor = values.clamp_min(1e-30).sqrt().sum()
        return root_trace

    return average.drifted(factor, norm)


def scipy_from_features(x: Tensor, y: Tensor) -> Tensor:
    """np.cov of each side, and then the function that FID scripts paste in."""
    from .libraries import scipy_fid

    a, b = (torch.from_numpy(np.cov(batch.numpy(), rowvar=False)) for batch in (x, y))
    return (x.mean(0) - y.mean(0)).square().sum() + scipy_fid(a, b)
