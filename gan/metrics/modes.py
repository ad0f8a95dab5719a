"""Mode counts, for data whose modes are known."""

from __future__ import annotations

import torch
from torch import Tensor

from gan.data.points import Mixture

STACKED_MODES = 1_000


def mixture_scores(points: Tensor, mixture: Mixture) -> dict[str, float]:
    """A point is good within 3 sigma of its nearest mean, and a mode counts once it has a good point."""
    distances, nearest = (points[:, None] - mixture.means).norm(dim=-1).min(dim=1)
    good = distances <= 3 * mixture.sigma
    return {"modes": len(nearest[good].unique()), "high_quality": int(good.sum()) / len(points)}


def stacked_scores(digits: Tensor) -> dict[str, float]:
    """Modes and KL(generated || uniform) in nats, from the digit in each of three channels: (n, 3)."""
    _, counts = (digits * torch.tensor([100, 10, 1])).sum(1).unique(return_counts=True)
    shares = counts.double() / len(digits)
    return {"modes": len(counts), "kl": float((shares * (shares * STACKED_MODES).log()).sum())}
