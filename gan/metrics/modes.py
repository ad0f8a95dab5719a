"""Mode counts, for data whose modes are known."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gan.data.points import Mixture

STACKED_MODES = 1_000


def mixture_scores(batches: Iterable[Tensor], mixture: Mixture) -> dict[str, float]:
    """A point is good within 3 sigma of its nearest mean, and a mode counts once it has a good point."""
    good, count = torch.zeros(len(mixture.means), dtype=torch.int64), 0
    for points in batches:
        distances, nearest = (points[:, None] - mixture.means).norm(dim=-1).min(dim=1)
        good += nearest[distances <= 3 * mixture.sigma].bincount(minlength=len(good))
        count += len(points)
    return {"modes": int(good.count_nonzero()), "high_quality": int(good.sum()) / count}


def stacked_scores(batches: Iterable[Tensor]) -> dict[str, float]:
    """Modes and KL(generated || uniform) in nats, from the digit in each of three channels: (n, 3)."""
    counts = torch.zeros(STACKED_MODES, dtype=torch.float64)
    for digits in batches:
        counts += (digits * torch.tensor([100, 10, 1])).sum(1).bincount(minlength=STACKED_MODES)
    shares = counts[counts > 0] / counts.sum()
    return {"modes": len(shares), "kl": float((shares * (shares * STACKED_MODES).log()).sum())}
