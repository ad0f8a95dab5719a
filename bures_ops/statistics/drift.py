"""What a batch says has changed since a moving average was taken.

The gradient at an average lags, and under Adam that makes a cycle which the average itself hides. In the
target's eigenbasis it is G^(-1/2) that lags, for G = R C R^T. About a diagonal G = diag(s)^2, a change E of G
changes that by -E_ij / (s_i s_j (s_i + s_j)), so this term, with E from the batch, takes the lag off. Each
row meets the E of the other rows: its own would bring back the bias of single batches.

The same weights give the squared distance from the batch to the average, and the part of it that is chance.
One batch shows a leap. The rest of that distance, averaged over many, shows how the generator jitters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A batch with over this many times the average's variance sets s itself, or the term would overshoot. Chance
# seldom does that, and must not: weights that depend on a row would bias it.
LEAP = 4
# An average is stale once a batch is further from it than chance explains, by a MARGIN and then by STALE
# deviations. Lower numbers drop sound averages, and higher ones let deep generators swing.
MARGIN, STALE = 0.1, 1.65
# Single batches that chance puts at a relative distance c train a generator to about BIAS tanh(c)^2. An
# average only prevents their shrinking, so SWELL of any variance beyond the target's counts against it.
BIAS, SWELL = 0.5, 0.3
# Jitter must pass that by this many deviations, since a false alarm shrinks a sound generator.
SURE = 2.5


class Drift(NamedTuple):
    pull: Tensor  # to add to the batch's gradient
    distance: Tensor  # squared, from the batch's covariance to the average's, which includes it
    chance: Tensor  # what the batch's sampling alone puts between it and the truth
    deviation: Tensor  # by how much the root of that varies
    share: Tensor
    margin: float
    excess: Tensor  # of `distance` over what chance makes of it on average
    normal: Tensor  # `chance` for normal rows, which no single row sways
    size: Tensor  # the variance that `normal` is a part of

    def is_stale(self, mean_distance: Tensor, mean_chance: Tensor) -> Tensor:
        """Given the means' parts of `distance` and `chance`."""
        lag = 1 - self.share
        # The average's own noise counts twice, since it is only guessed from this batch's.
        noise = (self.chance + mean_chance) * lag * ((1 + self.margin) * lag + 2 * self.share)
        return (self.distance + mean_distance).sqrt() > noise.sqrt() + lag * STALE * self.deviation

    def jitter(self, earlier: Tensor, own: Tensor, trace: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The moving average of `excess`, and whether it costs more than the bias of single batches would.

        The traces are the batch's, the earlier average's and the target's.
        """
        lag, ratio = 1 - self.share, (self.normal / self.size).tanh()
        # A generator that is too wide but narrowing is on its way, and one that widens is not.
        widening = lag * ratio * (own - trace) * (trace > target)
        jitter = earlier.lerp(self.excess + widening, self.share).nan_to_num()
        bias = (BIAS * ratio**2 * target - SWELL * (trace - target).clamp_min(0)).clamp_min(0)
        return jitter, jitter > bias + SURE * (self.share * self.normal).sqrt() * self.deviation


def drift(
    parts: Sequence[Tensor], r: Tensor, past: Tensor, gram: Tensor, share: Tensor, dtype: torch.dtype
) -> Drift:
    """For the centred batch in `parts`, which has the weight `share` in `gram`. `past` is the rest of it."""
    n, lag, tiny = sum(len(part) for part in parts), 1 - share, torch.finfo(dtype).tiny
    # s is taken halfway to the target, which bounds the term where the average has no variance.
    larger = torch.maximum((gram.diagonal() - past.diagonal()) / (share * LEAP), gram.diagonal())
    s = ((torch.linalg.vector_norm(r, dim=1) ** 4 + larger) / 2).sqrt().clamp_min(tiny)
    # In units of s all is near 1, so the features' dtype will do.
    own = (gram - past).div_(share * s).div_(s[:, None]).to(dtype)
    change = (gram / s).div_(s[:, None]).to(dtype).neg_().add_(own)
    basis, root = (r / s.sqrt()[:, None]).to(dtype), s.sqrt().to(dtype)
    sizes = (s / s.max()).clamp_min(tiny).to(dtype)
    weights = (sizes[:, None] + sizes).reciprocal_().mul_(sizes[:, None])
    others = own.mul_(lag).add_(change, alpha=n - 2).mul_(weights)
    distance = change.square_().mul_(weights).sum(0).double() @ s / 2
    # With fewer rows than directions the batch's change is mostly noise, and counts in proportion.
    gain, limit = root * (2 / (n - 1) / max(n - 2, len(r))), (2 * LEAP * n) ** 0.5
    pulls, fourth = [], torch.zeros_like(s)
    for part in parts:
        # Only rounding can pass the limit, in a direction with no variance.
        u = (part.to(dtype) @ basis.mT).div_(root).clamp_(-limit, limit)
        itself = (u.square() @ weights).mul_(u)
        fourth += (u * itself).sum(0)
        pulls.append((u @ others).sub_(itself.mul_(lag * (n / (n - 1)))).mul_(gain) @ basis)
    pull = torch.cat(pulls)
    # The average's widest direction sets the deviation, and has long tails if few others share the variance.
    variances = (gram.diagonal() / s).square() / (s * n)
    deviation = variances.max().sqrt() * (1 + variances.max() / variances.sum().clamp_min(tiny))
    chance = fourth @ s * (n / (2 * (n - 1) ** 3))
    # A few rows tell little of their own noise, and need the average most.
    margin = MARGIN * max(1, len(r) / n)
    # The fourth powers also hold the variances' own squares, which are no noise.
    excess = distance - (chance - variances.sum() / 4) * lag * (1 + share)
    normal = weights.sum(0).double() @ s / (2 * (n - 1))
    return Drift(pull.sub_(pull.mean(0)), distance, chance, deviation, share, margin, excess, normal, s.sum())
