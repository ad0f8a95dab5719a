"""MDGAN's manifold-diffusion training (Che et al. 2017): fit the data's manifold, then spread over it."""

from typing import ClassVar

import torch

from gan.data.draws import Draws
from gan.methods.base import (
    MOVE_D,
    MOVE_G,
    Losses,
    Method,
    Networks,
    Option,
    Phase,
    fooling_loss,
    separating_loss,
    squared_error,
)
from gan.networks.base import Architecture


class MdganV2(Method):
    options: ClassVar = {"weight": Option("Lambda", 0.01)}

    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return Method.build(architecture) | {
            "encoder": architecture.encoder(),
            "manifold_discriminator": architecture.discriminator(),
        }

    def phases(self) -> list[Phase]:
        # Each discriminator steps first, and G then meets it on the same samples.
        return [
            Phase(self.judge_manifold, {"manifold_discriminator": ("manifold_discriminator",)}),
            Phase(self.fit_manifold, {"autoencoder": ("generator", "encoder")}),
            Phase(self.judge_diffusion, MOVE_D),
            Phase(self.diffuse, MOVE_G),
        ]

    def judge_manifold(self, draws: Draws) -> Losses:
        self._real, judge = draws.real(), self.networks["manifold_discriminator"]
        self._rebuilt = self.generator(self.networks["encoder"](self._real))
        real_logits, rebuilt_logits = judge(self._real)[0], judge(self._rebuilt.detach())[0]
        return {"manifold_discriminator": separating_loss(real_logits, rebuilt_logits)}

    def fit_manifold(self, draws: Draws) -> Losses:
        fooling = fooling_loss(self.networks["manifold_discriminator"](self._rebuilt)[0])
        return {"autoencoder": squared_error(self._real, self._rebuilt) + self.settings["weight"] * fooling}

    def judge_diffusion(self, draws: Draws) -> Losses:
        with torch.no_grad():
            rebuilt = self.generator(self.networks["encoder"](draws.real()))
        self._fake = self.generator(draws.latents())
        rebuilt_logits, fake_logits = (self.discriminator(x)[0] for x in (rebuilt, self._fake.detach()))
        return {"discriminator": separating_loss(rebuilt_logits, fake_logits)}

    def diffuse(self, draws: Draws) -> Losses:
        return {"generator": fooling_loss(self.discriminator(self._fake)[0])}
