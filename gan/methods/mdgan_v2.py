"""MDGAN's manifold-diffusion training (Che et al. 2017): fit the data's manifold, then spread over it."""

from __future__ import annotations

import torch

from gan.draws import Draws
from gan.methods.base import (
    MOVE_D,
    MOVE_G,
    Losses,
    Method,
    Networks,
    Phase,
    fooling_loss,
    separating_loss,
    squared_error,
)
from gan.networks.base import Architecture


class MdganV2(Method):
    default_weight = 0.01

    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return Method.build(architecture) | {
            "encoder": architecture.encoder(),
            "manifold_discriminator": architecture.discriminator(),
        }

    def phases(self) -> list[Phase]:
        moves = {
            "autoencoder": ("generator", "encoder"),
            "manifold_discriminator": ("manifold_discriminator",),
        }
        return [Phase(self.manifold, moves), Phase(self.diffusion, MOVE_G | MOVE_D)]

    def manifold(self, draws: Draws) -> Losses:
        real, judge = draws.real(), self.networks["manifold_discriminator"]
        rebuilt = self.generator(self.networks["encoder"](real))
        real_logits, rebuilt_logits = judge(real)[0], judge(rebuilt)[0]
        return {
            "autoencoder": squared_error(real, rebuilt) + self.weight * fooling_loss(rebuilt_logits),
            "manifold_discriminator": separating_loss(real_logits, rebuilt_logits),
        }

    def diffusion(self, draws: Draws) -> Losses:
        with torch.no_grad():
            rebuilt = self.generator(self.networks["encoder"](draws.real()))
        rebuilt_logits = self.discriminator(rebuilt)[0]
        fake_logits = self.discriminator(self.generator(draws.latents()))[0]
        return {
            "generator": fooling_loss(fake_logits),
            "discriminator": separating_loss(rebuilt_logits, fake_logits),
        }
