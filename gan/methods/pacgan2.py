"""PacGAN2 (Lin et al. 2018): the discriminator judges two samples at once."""

import torch
from torch import Tensor

from gan.data.draws import Draws
from gan.methods.base import Networks
from gan.methods.standard import StandardGan
from gan.networks.base import Architecture


class PacGan2(StandardGan):
    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return {"generator": architecture.generator(), "discriminator": architecture.discriminator(pack=2)}

    def real(self, draws: Draws) -> Tensor:
        return torch.cat([draws.real(), draws.real()], dim=1)

    def fake(self, draws: Draws) -> Tensor:
        return torch.cat([super().fake(draws), super().fake(draws)], dim=1)
