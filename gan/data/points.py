"""Batches from a table of points, and Ring and Grid: mixtures of Gaussians in the plane."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gan.data.draws import Draws

MIXTURE_POINTS = 10_000  # in a training set


class Mixture(NamedTuple):
    means: Tensor
    sigma: float

    def sample(self, count: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        modes = torch.randint(len(self.means), (count,), generator=generator)
        return self.means[modes] + self.sigma * torch.randn(count, 2, generator=generator)


_ANGLES = torch.arange(8) * (2 * math.pi / 8)
_TICKS = torch.linspace(-4, 4, 5)
MIXTURES = {
    "ring": Mixture(2.5 * torch.stack([_ANGLES.cos(), _ANGLES.sin()], dim=1), sigma=0.01),
    "grid": Mixture(torch.cartesian_prod(_TICKS, _TICKS), sigma=0.05),
}


class PointSource:
    def __init__(self, points: Tensor, device: torch.device) -> None:
        self.points = points.to(device)

    def batch(self, draws: Draws) -> Tensor:
        return self.points.index_select(0, draws.indices(self.points))
