"""Alt-BuresGAN: a generator step on the Bures term alone, then a plain GAN step on a fresh batch."""

import torch

from gan.data.draws import Draws
from gan.methods.base import Losses, Phase
from gan.methods.bures import BuresTerm
from gan.methods.standard import StandardGan


class AltBuresGan(BuresTerm, StandardGan):
    uses_features = True

    def phases(self) -> list[Phase]:
        return [Phase(self.match_features, {"bures": ("generator",)}), *super().phases()]

    def match_features(self, draws: Draws) -> Losses:
        with torch.no_grad():
            phi_real = self.discriminator(draws.real())[1]
        return {"bures": self.diversity(phi_real, self.discriminator(self.fake(draws))[1])}
