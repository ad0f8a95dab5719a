"""The squared Bures distance between two batches, and its gradient.

With X and Y prepared and M = X Y^T, the paper's Tr (M M^T)^(1/2) is the nuclear norm |M|_* = <P, M>,
where P is the polar factor of M. P maximises <., M> over contractions, so it is held fixed when
differentiating: d|M|_*/dX = P Y and d|M|_*/dY = P^T X.

The kernel expression uses M as it stands. The feature expression first writes X = Qx Rx and Y = Qy Ry with
orthonormal Q, which leaves the singular values alone: M = Rx Ry^T, and d|M|_*/dX = Qx P Ry.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Batch, Cutoff, Factor, Preparation, wide_dtype
from ..backends.reference import Backend
from .schedule import polar_schedule


class Options(NamedTuple):
    center: bool
    eps: float | None  # None: rows are not normalised
    covariance: str
    expression: str  # "feature" or "kernel"


def cheaper_expression(n: int, m: int, d: int) -> str:
    """By operation count, with the feature expression's float64 work counted twice."""

    def iteration(rows: int, columns: int) -> int:
        short = min(rows, columns)
        return 14 * short * short * (3 * max(rows, columns) + short)

    if d < min(n, m):
        return "feature"
    kernel = 4 * n * m * d + iteration(n, m)
    feature = 6 * (n + m) * d * d + 16 * d * d * d + iteration(d, d)
    return "feature" if feature < kernel else "kernel"


def factors_by_qr(x: Tensor) -> bool:
    """A covariance squares the condition number, so Cholesky needs a dtype twice as wide as the input."""
    return x.dtype == wide_dtype(x.device)


def forward(backend: Backend, real: Tensor, fake: Tensor, options: Options) -> list[Tensor]:
    """The distance, then what `backward` needs: both sides' statistics, P, and M or the factors."""
    x, y = backend.prepare(real, fake, *_preparations(real, fake, options))
    if options.expression == "kernel":
        m = backend.cross(x, y)
        kept = [m]
    else:
        kept = _factors(backend, x, y)
        m = backend.matmul(kept[0], kept[2].mT, real.dtype)
    p = backend.polar(m, polar_schedule(real.dtype, min(m.shape[-2:])))
    return [backend.combine(x, y, p, m), x.mean, x.norms, x.trace, y.mean, y.norms, y.trace, p, *kept]


def backward(
    backend: Backend,
    upstream: Tensor,
    real: Tensor,
    fake: Tensor,
    saved: Sequence[Tensor],
    needs: Sequence[bool],
    options: Options,
) -> list[Tensor]:
    """The gradients that `needs` asks for, in order."""
    mean_x, norms_x, trace_x, mean_y, norms_y, trace_y, p, *kept = saved
    how_x, how_y = _preparations(real, fake, options)
    x, y = Batch(real, mean_x, norms_x, trace_x, how_x), Batch(fake, mean_y, norms_y, trace_y, how_y)
    if options.expression == "kernel":
        return backend.kernel_gradients(x, y, p, kept[0], upstream, needs)
    if not factors_by_qr(real):
        return backend.feature_gradients(x, y, p, (Factor(*kept[:2]), Factor(*kept[2:])), upstream, needs)
    rx, qx, ry, qy = kept
    sides = ((x, y, qx, p, ry), (y, x, qy, p.mT, rx))
    return [_gradient_by_qr(backend, upstream, *side) for side in compress(sides, needs)]


def _preparations(real: Tensor, fake: Tensor, options: Options) -> tuple[Preparation, Preparation]:
    n, m = real.shape[-2], fake.shape[-2]
    if options.covariance == "sum":
        weight_x, weight_y = math.sqrt(m / n), math.sqrt(n / m)
    else:
        lost = options.covariance == "unbiased"
        weight_x, weight_y = 1 / (n - lost), 1 / (m - lost)
    return Preparation(options.center, options.eps, weight_x), Preparation(
        options.center, options.eps, weight_y
    )


def _factors(backend: Backend, x: Batch, y: Batch) -> list[Tensor]:
    """Rx and what stands for Qx (Q itself, or the pivots that give it as X R^+), then the same for Y."""
    if factors_by_qr(x.values):
        qx, rx = torch.linalg.qr(backend.unit_rows(x))
        qy, ry = torch.linalg.qr(backend.unit_rows(y))
        return [t.contiguous() for t in (rx, qx, ry, qy)]
    # Dropping a share s of a trace moves the distance by at most sqrt(s) of the traces: here 2e-6.
    factor_x, factor_y = backend.factor(x, y, Cutoff(own=1e-15, largest=4e-12 / x.values.shape[-1]))
    return [*factor_x, *factor_y]


def _gradient_by_qr(
    backend: Backend, upstream: Tensor, own: Batch, other: Batch, q: Tensor, p: Tensor, other_r: Tensor
) -> Tensor:
    h = backend.matmul(q, backend.matmul(p, other_r, p.dtype), p.dtype)
    return backend.pull_back(own, other, h, upstream)
