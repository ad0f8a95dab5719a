"""What a batch says has changed since a moving average was taken.

The gradient at an average lags, and under Adam that makes a cycle which the average itself hides. In the
target's eigenbasis it is G^(-1/2) that lags, for G = R C R^T. About a diagonal G = diag(s)^2, a change E of G
changes that by -E_ij / (s_i s_j (s_i + s_j)), so this term, with E from the batch, takes the lag off. Each
row meets the E of the other rows: its own would bring back the bias of single batches.

The same weights give the squared distance from the batch to the average, and the part of it that is chance.
One batch shows a leap. The rest of that distance, averaged over many, shows how the generator jitters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..tolerances import F32
from .numbers import Number, add_, functions_for
from .symmetric import product

# A batch with over this many times the average's variance sets s itself, or the term would overshoot. Chance
# seldom does that, and must not: weights that depend on a row would bias it.
LEAP = 4
# The cube of this s is still a number.
LEAST_ROOT = 1e-100
# The same in float32, for an s between this and its reciprocal, and an earlier s of at most so many times it.
LEAST_NARROW_ROOT, MOST_NARROW_LEAP = 1e-11, 1e3
# A difference on its way to float32 is taken so many rows at a time, which spares a float64 matrix.
STRIP = 128
# An average is stale once a batch is further from it than chance explains, by a MARGIN and then by STALE
# deviations. Lower numbers drop sound averages, and higher ones let deep generators swing.
MARGIN, STALE = 0.1, 1.65
# Single batches that chance puts at a relative distance c train a generator to about BIAS tanh(c)^2. An
# average only prevents their shrinking, so SWELL of any variance beyond the target's counts against it.
BIAS, SWELL = 0.5, 0.3
# Jitter must pass that by this many deviations, since a false alarm shrinks a sound generator.
SURE = 2.5


class Change:
    """From the `earlier` G to `gram`, in which a batch of n rows has this `share`. It may work in `dtype`."""

    def __init__(
        self, r: Tensor, earlier: Tensor, gram: Tensor, n: int, share: Number, dtype: torch.dtype
    ) -> None:
        self.n, self.share, variances = n, share, gram.diagonal()
        target = torch.linalg.vector_norm(r, dim=1).square_()
        larger = earlier.diagonal().lerp(variances, 1 / share).div_(LEAP).clamp_min_(variances)
        # s is taken halfway to the target, which bounds the term where the average has no variance.
        squares = larger.addcmul_(target, target).div_(2).clamp_min_(LEAST_ROOT**2)
        s = squares.sqrt()
        if dtype == F32 and _fits_float32(s, earlier):
            s, squares, gaps = s.float(), squares.float(), torch.empty_like(gram, dtype=F32)
            for strip, new, old in zip(*(t.split(STRIP) for t in (gaps, gram, earlier)), strict=True):
                torch.sub(new, old, out=strip)
        else:
            gaps = gram - earlier
        self.weights = torch.outer(squares, s).addr_(s, squares).reciprocal_()
        pulls = gaps * self.weights
        distance = torch.dot(gaps.view(-1), pulls.view(-1))
        self.others = pulls.mul_((n - 1) / share).addcmul_(earlier.to(s.dtype), self.weights)
        chances, normal = (
            variances.square().mul_(self.weights.diagonal()),
            self.weights.mv(squares).dot(squares),
        )
        # These and then the fourth powers are what `Drift` reads.
        self.sums = [distance, chances.max(), chances.sum(), normal, s.sum(), (variances / target).sum()]

    def steer(self, backend: Backend, w: Tensor, turned: Tensor) -> Tensor:
        """Takes the lag off `turned` = W G^(-1/2) for some rows W, and gives their fourth powers."""
        w = w.to(self.weights.dtype)
        itself = product(backend, w.square(), self.weights).mul_(w)
        pull = add_(product(backend, w, self.others), itself, -self.n / self.share)
        # With fewer rows than directions the batch's change is mostly noise, and counts in proportion.
        add_(turned, pull, (self.share - 1) / max(self.n - 2, w.shape[1]))
        return torch.dot(w.view(-1), itself.view(-1))


def _fits_float32(s: Tensor, earlier: Tensor) -> bool:
    """An average that was just dropped can be far larger than s."""
    is_moderate = (s > LEAST_NARROW_ROOT) & (s < 1 / LEAST_NARROW_ROOT)
    return bool((is_moderate & (earlier.diagonal().sqrt() < MOST_NARROW_LEAP * s)).all())


class Drift:
    """What the sums of a `Change` say, for a target of rank k."""

    def __init__(self, sums: Sequence[Number], n: int, k: int, share: Number) -> None:
        gaps, widest, all_chances, normal, self.size, self.inside, fourth = sums
        self.share, self.lag = share, 1 - share
        # Squared, from the batch's covariance to the average's, which includes it.
        self.distance = gaps * (self.lag / share) ** 2 / 2
        # What the batch's sampling alone puts between it and the truth.
        self.chance = fourth * (n / (2 * (n - 1))) / share**2
        # The same for normal rows, which no single row sways. It is a part of the variance `size`.
        self.normal = normal / (2 * (n - 1))
        # The root of `chance` varies by this. The average's widest direction sets it, and it has long tails
        # if few others share the variance.
        self.deviation = (widest * (2 / n)) ** 0.5 * (1 + widest / all_chances.clip(min=LEAST_ROOT**3))
        # The fourth powers also hold the variances' own squares, which are no noise.
        self.excess = self.distance - (self.chance - all_chances / (2 * n)) * self.lag * (1 + share)
        # A few rows tell little of their own noise, and need the average most.
        self.margin = MARGIN * max(1, k / n)

    def is_stale(self, mean_distance: Number, mean_chance: Number) -> Number:
        """Given the means' parts of `distance` and `chance`."""
        # The average's own noise counts twice, since it is only guessed from this batch's.
        noise = (self.chance + mean_chance) * self.lag * ((1 + self.margin) * self.lag + 2 * self.share)
        return (self.distance + mean_distance) ** 0.5 > noise**0.5 + self.lag * STALE * self.deviation

    def jitter(self, earlier: Number, own: Number, trace: Number, target: Number) -> tuple[Number, Number]:
        """The moving average of `excess`, and whether it costs more than the bias of single batches would.

        The traces are the batch's, the earlier average's and the target's.
        """
        functions = functions_for(earlier)
        ratio = functions.tanh(self.normal / self.size)
        # A generator that is too wide but narrowing is on its way, and one that widens is not.
        widening = self.lag * ratio * (own - trace) * (trace > target)
        jitter = functions.nan_to_num(self.lag * earlier + self.share * (self.excess + widening))
        bias = (BIAS * ratio**2 * target - SWELL * (trace - target).clip(min=0)).clip(min=0)
        return jitter, jitter > bias + SURE * (self.share * self.normal) ** 0.5 * self.deviation
