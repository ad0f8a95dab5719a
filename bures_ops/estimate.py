"""The Fréchet distance of two populations, estimated from samples: without FID's bias, and with an error bar.

For Gaussian rows, random matrix theory gives the bias from the eigenvalues e of A B alone (compare Tiomoko
and Couillet 2019, arXiv 1903.03447). With N and M the counts less 1, and u(t) the sum of e / (e + t^2), the
populations' Tr (A B)^(1/2) is about 2 / pi times the integral over t > 0 of

    2 sqrt(N M) log((sqrt(N) + sqrt(M)) / (sqrt(N - u) + sqrt(M - u)))

whereas u itself integrates to the samples' own. Real features have heavier tails and more bias, by a factor
that is measured between random halves of a side, whose true distance is 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .frechet import frechet_distance
from .functional import covariance_distance
from .statistics import arrays
from .statistics.arrays import Array
from .statistics.moments import CHUNK_ROWS, Moments
from .tolerances import PRODUCT_NOISE

# The count of statistics that came with none: so many rows leave no bias and no error.
EXACT = 2**53
# Halves have half the rows, and so overstate the tails' part of the bias by about this times rank / count.
# That is measured on real features, and is no more certain than its own size.
OVERSHOOT = 0.2
# The trapezoid rule's nodes in log(t / the largest root). Beyond them the integrand is negligible.
FIRST_NODE, LAST_NODE, SPACING = -20, 10, 0.25


class Estimate(NamedTuple):
    value: float  # may be negative, as an unbiased estimate of 0 must
    standard_error: float
    plain: float  # the standard score
    mean_part: float  # the part of `value` that comes from the means


def rows_needed(features: int) -> int:
    """The least count of a side. Halves with fewer rows than features overstate the bias."""
    return max(2 * features, 4)


@torch.no_grad()
def frechet_estimate(
    x: Array | Moments, y: Array | Moments, *, generator: torch.Generator | None = None
) -> Estimate:
    """The squared Fréchet distance between the populations that two independent samples were drawn from.

    Args:
        x: Features of shape (n, d), as a tensor, an array or a memory map, which is read twice in chunks.
            Or `Moments`, which are taken as exact if they have no count.
        y: Likewise. At least one side must be features.
        generator: For the random halves, in place of torch's global one.

    Raises:
        ValueError: If a side has fewer than 2 d rows.
    """
    if isinstance(x, Moments) and isinstance(y, Moments):
        raise TypeError("x or y must be features, since statistics alone do not show their tails")
    sides = a, b = _Side("x", x, generator), _Side("y", y, generator)
    plain = float(frechet_distance(a.moments, b.moments))
    device = a.moments.mean.device
    covariances = [side.moments.covariance.to(device) for side in sides]
    gap = a.moments.mean - b.moments.mean.to(device)

    r, product = _product(a.moments, covariances[1])
    e, basis = torch.linalg.eigh(product)
    is_kept = e > PRODUCT_NOISE * e[-1]
    e, roots = e[is_kept], e[is_kept].sqrt()
    # The transport map from a side to the other is F F^T, with these F.
    from_b = r.mT @ (basis[:, is_kept] / roots.sqrt())
    from_a = covariances[1] @ from_b / roots

    bias = _gaussian_bias(e, a.count, b.count) / (1 / a.count + 1 / b.count)
    means_bias = sum(float(c.trace()) / side.count for side, c in zip(sides, covariances, strict=True))
    value, variance, variances = plain - means_bias, 0.0, {}
    for side, other, shift, f in ((a, b, gap, from_a), (b, a, -gap, from_b)):
        measured = side if side.tails else other
        first, second = (bias * tails / side.count for tails in measured.tails)
        own = (first + second) / 2
        doubt = (own - bias / side.count) * OVERSHOOT * len(e) / min(side.count, measured.count)
        value, variance = value - own, variance + (first - second) ** 2 / 4 + doubt**2
        if side.rows is not None:
            variances[side] = side.influence_variance(shift, f, roots, own)
    if len(variances) == 1:
        # Statistics have the variance of Gaussian rows, times the excess that the other side's rows show.
        gaussian = {
            side: float(4 * gap @ c @ gap + 2 * (c.square().sum() - 2 * (c @ f).square().sum() + e.sum()))
            for side, c, f in zip(sides, covariances, (from_a, from_b), strict=True)
        }
        known, unknown = (a, b) if a in variances else (b, a)
        excess = variances[known] / gaussian[known] if gaussian[known] > 0 else 1
        variances[unknown] = max(gaussian[unknown], 0) * max(excess, 1)
    variance += sum(variances[side] / side.count for side in sides)
    return Estimate(value, math.sqrt(variance), plain, float(gap @ gap) - means_bias)


class _Side:
    """`tails` is the bias over that of Gaussian rows, from each of two splits. Statistics have none."""

    def __init__(self, name: str, given: Array | Moments, generator: torch.Generator | None) -> None:
        self.name, self.tails = name, list[float]()
        if isinstance(given, Moments):
            self.rows, self.moments = None, given
            self.count, d = given.count or EXACT, given.features
        else:
            self.rows = arrays.as_rows(name, given)
            self.count, d = self.rows.shape
        if self.count < rows_needed(d):
            raise ValueError(
                f"{name} has {self.count} rows, and an estimate from {d} features needs {rows_needed(d)}"
            )
        if self.rows is not None:
            self._split(generator)

    def influence_variance(self, gap: Tensor, f: Tensor, roots: Tensor, bias: float) -> float:
        """A centred row z moves the score by (2 z . gap + z (I - T) z^T) / count, for the map T = F F^T.

        Its own part of the bias is taken off, which would hide its pull where this side is the narrower.
        That is |z|^2 / count for the mean, and for the covariance a share of `bias` by its fourth powers.
        """
        terms, mean = Moments(), self.moments.mean.to(gap.device)
        for chunk in self._chunks():
            z = chunk.to(gap.device) - mean
            along, length = (z @ f).square_(), z.norm(dim=1).square()
            influence = 2 * (z @ gap) + length * (1 - 1 / self.count) - along.sum(1)
            terms.update(torch.stack([influence, (along @ roots.rsqrt()).square()], 1))
        total = float(terms.mean[1])
        weights = gap.new_tensor([1, -bias / total if total else 0])
        return max(float(weights @ terms.covariance @ weights), 0)

    def _split(self, generator: torch.Generator | None) -> None:
        device = "cpu" if generator is None else generator.device
        deal = torch.randperm(self.count, generator=generator, device=device).remainder_(4).cpu()
        quarters = [Moments() for _ in range(4)]
        for chunk, dealt in zip(self._chunks(), deal.split(CHUNK_ROWS), strict=True):
            if not chunk.sum(dtype=torch.float64).isfinite():
                raise ValueError(f"{self.name} holds NaN or infinite values")
            for k, quarter in enumerate(quarters):
                quarter.update(chunk[dealt == k])

        def half(i: int, j: int) -> Moments:
            return Moments().merge(quarters[i]).merge(quarters[j])

        first = float(covariance_distance(half(0, 1).covariance, half(2, 3).covariance))
        one, other = half(0, 2), half(1, 3)
        r, product = _product(one, b := other.covariance)
        e = torch.linalg.eigvalsh(product).clamp_min(0)
        second = float(r.square().sum() + b.trace() - 2 * e.sqrt().sum())
        e = e[e > PRODUCT_NOISE * e[-1]]
        predicted = _gaussian_bias(e, one.count or 0, other.count or 0)
        share = 1 - OVERSHOOT * len(e) / self.count
        self.tails = [1 + share * (found / predicted - 1) if predicted else 1 for found in (first, second)]
        self.moments = one.merge(other)

    def _chunks(self) -> Iterator[Tensor]:
        assert self.rows is not None
        for start in range(0, self.count, CHUNK_ROWS):
            yield arrays.on_float64_device(arrays.as_tensor(self.name, self.rows[start : start + CHUNK_ROWS]))


def _product(a: Moments, b: Tensor) -> tuple[Tensor, Tensor]:
    """R with R^T R = A, and R B R^T, which has the eigenvalues of A B."""
    r = a.factored(b.device).r
    return r, r @ b @ r.mT


def _gaussian_bias(e: Tensor, n: int, m: int) -> float:
    """By how much the covariances of n and m Gaussian rows overstate the distance."""
    if len(e) == 0:
        return 0.0
    t = e[-1].sqrt() * torch.arange(FIRST_NODE, LAST_NODE, SPACING, dtype=e.dtype, device=e.device).exp()
    u = (e / (e + t[:, None].square())).sum(1)
    p, q = math.sqrt(n - 1), math.sqrt(m - 1)
    # Each is sqrt(N) - sqrt(N - u), in a form that keeps its digits at any count.
    first, second = (u / (root + (root**2 - u).clamp_min(0).sqrt()) for root in (p, q))
    unbiased = -2 * p * q * torch.log1p(-(first + second) / (p + q))
    return 4 / math.pi * SPACING * float((unbiased - u) @ t)
