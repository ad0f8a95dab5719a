"""The Fréchet distance of two populations, estimated from samples: without FID's bias, and with an error bar.

For Gaussian rows, random matrix theory gives the bias from the eigenvalues e of A B alone (compare Tiomoko
and Couillet 2019, arXiv 1903.03447). With N and M the counts less 1, and u(t) the sum of e / (e + t^2), the
populations' Tr (A B)^(1/2) is about 2 / pi times the integral over t > 0 of

    2 sqrt(N M) log((sqrt(N) + sqrt(M)) / (sqrt(N - u) + sqrt(M - u)))

whereas u itself integrates to the samples' own. Real features have heavier tails and more bias, by a factor
that is measured twice. The rows' leverages understate it, since a sample lacks its rarest rows. Random halves
of a side, whose true distance is 0, overstate it, since they have half the rows. The estimate lies between
the two, and their disagreement goes into its error.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .frechet import frechet_distance
from .statistics import arrays
from .statistics.arrays import Array
from .statistics.moments import CHUNK_ROWS, Moments
from .tolerances import PRODUCT_NOISE

# The count of statistics that came with none: so many rows leave no bias and no error.
EXACT = 2**53
# Statistics may hide tails that add (this times rank / count)^1.5 to their factor. That is 11 at 2 d rows,
# for sparse features, and 0.3 at 50,000 rows of Inception's, so that the usual case keeps a useful error.
HIDDEN_TAILS = 10
# The standard error of what is only known to lie within a bound. Over 1 / 2, since the bound is noisy too.
OF_A_BOUND = 2 / 3
# A row that is alone in its direction has leverage 1, whose logarithm below would be infinite.
MOST_LEVERAGE = 0.999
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
    if not isinstance(generator, torch.Generator | None):
        kind = f"{type(generator).__module__}.{type(generator).__name__}"
        raise TypeError(f"generator must be a torch.Generator or None, got {kind}")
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
    traces = [float(c.trace()) for c in covariances]
    means_bias = traces[0] / a.count + traces[1] / b.count
    # The sides' doubts have one cause, so they add up before they are squared.
    doubt, tails, variances = 0.0, {}, {}
    for side, shift, f, other_trace in ((a, gap, from_a, traces[1]), (b, -gap, from_b, traces[0])):
        if side.rows is not None:
            tails[side], own_doubt, variances[side] = side.measure(shift, f, roots, bias, other_trace)
            doubt += own_doubt
    value = plain - means_bias - sum(bias * tails.get(s, max(tails.values())) / s.count for s in sides)
    mean_part = float(gap @ gap) - means_bias
    if len(variances) == 1:
        # Statistics have the variance of Gaussian rows, times the excess that the other side's rows show.
        gaussian = {
            side: float(4 * gap @ c @ gap + 2 * (c.square().sum() - 2 * (c @ f).square().sum() + e.sum()))
            for side, c, f in zip(sides, covariances, (from_a, from_b), strict=True)
        }
        known, unknown = (a, b) if a in variances else (b, a)
        excess = variances[known] / gaussian[known] if gaussian[known] > 0 else 1
        variances[unknown] = max(gaussian[unknown], 0) * max(excess, 1)
        # Their tails may be as light as those of Gaussian rows, whose factor is a little over 1.
        lighter = (tails[known] - 1) * bias - float(roots.sum()) / 2
        # Heavier ones would pass for a difference in shape, so what stands out of the noise bounds them.
        shape = value - mean_part - (math.sqrt(traces[0]) - math.sqrt(traces[1])) ** 2
        clear = math.sqrt(max(shape**2 - sum(variances[side] / side.count for side in sides), 0))
        heavier = min(clear * unknown.count, (HIDDEN_TAILS * len(e) / unknown.count) ** 1.5 * bias)
        doubt = max(doubt, OF_A_BOUND * max(lighter, heavier) / unknown.count)
    variance = doubt**2 + sum(variances[side] / side.count for side in sides)
    return Estimate(value, math.sqrt(variance), plain, mean_part)


class _Side:
    """`apart` is the distance between two random halves, and `expected` is that of Gaussian rows."""

    def __init__(self, name: str, given: Array | Moments, generator: torch.Generator | None) -> None:
        self.name = name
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

    def measure(
        self, gap: Tensor, f: Tensor, roots: Tensor, bias: float, other_trace: float
    ) -> tuple[float, float, float]:
        """The tails' factor on `bias` / count, the doubt of that product, and the variance of a row's pull.

        A centred row z moves the score by (2 z . gap + z (I - T) z^T) / count, for the map T = F F^T.
        Its own part of the bias is taken off, which would hide its pull where this side is the narrower.
        That is |z|^2 / count for the mean, and for the covariance a share by its fourth powers.

        At each t, its leverage h is its part of u, and adds -log(1 - h) - h to the bias. That is least when
        all rows have the same, as Gaussian rows nearly do.
        """
        terms, mean = Moments(), self.moments.mean.to(gap.device)
        t = _nodes(roots)[::4]  # a ratio of two integrals needs fewer
        to_leverage = roots[:, None] / (roots[:, None].square() + t.square()) / (self.count - 1)
        sums = t.new_zeros(2, len(t))
        for chunk in self._chunks():
            z = chunk.to(gap.device) - mean
            along, length = (z @ f).square_(), z.norm(dim=1).square()
            influence = 2 * (z @ gap) + length * (1 - 1 / self.count) - along.sum(1)
            terms.update(torch.stack([influence, (along @ roots.rsqrt()).square()], 1))
            leverage = (along @ to_leverage).clamp_max_(MOST_LEVERAGE)
            sums += torch.stack([leverage, (-leverage).log1p() + leverage]).sum(1)
        even, found = sums / self.count
        low = float(found @ t / (((-even).log1p() + even) @ t)) if len(t) else 1
        # Up to the harmonic mean of the two factors, which stays finite when the halves share nothing.
        expected = low * self.expected
        excess = (self.apart - expected) / (max(self.apart, expected) + expected) if self.apart else 0
        own = low * bias / self.count
        doubt = abs(excess) * own
        if excess > 0:
            # Where samples share few directions, `bias` itself collapses. The halves' distance does not.
            doubt += excess**4 * self.apart / 2 * math.sqrt(other_trace / self.trace)
        total = float(terms.mean[1])
        weights = gap.new_tensor([1, -(1 + excess) * own / total if total else 0])
        return low * (1 + excess), doubt, max(float(weights @ terms.covariance @ weights), 0)

    def _split(self, generator: torch.Generator | None) -> None:
        device = "cpu" if generator is None else generator.device
        deal = torch.randperm(self.count, generator=generator, device=device).remainder_(2).bool().cpu()
        one, other = Moments(), Moments()
        for chunk, dealt in zip(self._chunks(), deal.split(CHUNK_ROWS), strict=True):
            if not chunk.sum(dtype=torch.float64).isfinite():
                raise ValueError(f"{self.name} holds NaN or infinite values")
            one.update(chunk[dealt])
            other.update(chunk[~dealt])
        r, product = _product(one, b := other.covariance)
        e = torch.linalg.eigvalsh(product)
        e = e[e > PRODUCT_NOISE * e[-1]]
        self.trace = float(r.square().sum() + b.trace()) / 2
        self.apart = max(2 * (self.trace - float(e.sqrt().sum())), 0)
        self.expected = _gaussian_bias(e, one.count or 0, other.count or 0)
        self.moments = one.merge(other)

    def _chunks(self) -> Iterator[Tensor]:
        assert self.rows is not None
        for start in range(0, self.count, CHUNK_ROWS):
            yield arrays.on_float64_device(arrays.as_tensor(self.name, self.rows[start : start + CHUNK_ROWS]))


def _product(a: Moments, b: Tensor) -> tuple[Tensor, Tensor]:
    """R with R^T R = A, and R B R^T, which has the eigenvalues of A B."""
    r = a.factored(b.device).r
    return r, r @ b @ r.mT


def _nodes(roots: Tensor) -> Tensor:
    """Empty if there are no roots."""
    steps = torch.arange(FIRST_NODE, LAST_NODE, SPACING, dtype=roots.dtype, device=roots.device)
    return torch.outer(roots[-1:], steps.exp()).flatten()


def _gaussian_bias(e: Tensor, n: int, m: int) -> float:
    """By how much the covariances of n and m Gaussian rows overstate the distance."""
    t = _nodes(e.sqrt())
    u = (e / (e + t[:, None].square())).sum(1)
    p, q = math.sqrt(n - 1), math.sqrt(m - 1)
    # Each is sqrt(N) - sqrt(N - u), in a form that keeps its digits at any count.
    first, second = (u / (root + (root**2 - u).clamp_min(0).sqrt()) for root in (p, q))
    unbiased = -2 * p * q * torch.log1p(-(first + second) / (p + q))
    return 4 / math.pi * SPACING * float((unbiased - u) @ t)
