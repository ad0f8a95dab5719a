"""What the primitives of every backend take and return."""

from typing import NamedTuple

import torch
from torch import Tensor


class Preparation(NamedTuple):
    """How one side's rows are prepared and weighted."""

    center: bool
    eps: float | None  # rows are divided by max(norm, eps); None leaves their lengths alone
    weight: float  # the side's covariance is weight * X^T X


class Batch(NamedTuple):
    """A prepared batch X, held as its raw values and a few statistics so that it is never copied.

    Row i of X is `(values[i] - origin - mean) / max(norms[i], eps)`. The origin is the first row of centred
    float64 values, since one number would round a large mean too much, and otherwise zero. Products use the
    *unit rows* `X / sqrt(trace)`, whose Frobenius norm is 1 (or 0), so no scale of input overflows them.
    """

    values: Tensor  # (..., n, d), float32 or float64
    mean: Tensor  # (..., d), float64, from the origin; zero without centring
    norms: Tensor  # (..., n), float64: the lengths of the centred rows
    trace: Tensor  # (...), float64: |X|_F^2
    how: Preparation

    @property
    def size(self) -> Tensor:
        """The root of this side's trace term."""
        return (self.how.weight * self.trace).sqrt()


class Factor(NamedTuple):
    """A pivoted Cholesky factor, A = R^T R, with the columns of R in their original order.

    Row i of R is zero in the columns `pivots[:i]`. Past the rank, rows are zero and pivots are -1.
    """

    r: Tensor  # (..., d, d), float64
    pivots: Tensor  # (..., d), int32

    @property
    def rank(self) -> Tensor:
        return (self.pivots >= 0).sum(-1)

    @property
    def is_singular(self) -> Tensor:
        return self.pivots[..., -1] < 0

    @property
    def is_pivot(self) -> Tensor:
        """For each column."""
        marks = self.pivots.new_zeros((*self.pivots.shape[:-1], self.pivots.shape[-1] + 1), dtype=torch.bool)
        return marks.scatter_(-1, self.pivots.long().clamp(-1, self.r.shape[-1] - 1) + 1, True)[..., 1:]


class Polar(NamedTuple):
    """The polar factor P of some M, in float64."""

    p: Tensor  # it may be 0 x 0 if it is not kept
    overlap: Tensor  # <P, M>, which is the sum of M's singular values
    is_iterated: bool  # if so, each entry of P has its own digits. If not, P is only as good as was asked


# Coefficients (a, b, c) per step: each singular value s in (0, 1] becomes a s + b s^3 + c s^5.
Schedule = tuple[tuple[float, float, float], ...]
