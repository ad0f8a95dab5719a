"""MDGAN's mode regulariser (Che et al. 2017): every real sample must have a convincing reconstruction."""

from __future__ import annotations

from gan.draws import Draws
from gan.methods.base import (
    MOVE_D,
    Losses,
    Method,
    Networks,
    Phase,
    fooling_loss,
    separating_loss,
    squared_error,
)
from gan.networks.base import Architecture


class MdganV1(Method):
    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return Method.build(architecture) | {"encoder": architecture.encoder()}

    def phases(self) -> list[Phase]:
        # E reaches G's loss only through the regulariser, so one backward pass serves both.
        return [Phase(self.losses, {"generator": ("generator", "encoder")} | MOVE_D)]

    def losses(self, draws: Draws) -> Losses:
        real = draws.real()
        real_logits = self.discriminator(real)[0]
        fake_logits = self.discriminator(self.generator(draws.latents()))[0]
        rebuilt = self.generator(self.networks["encoder"](real))
        regulariser = 0.2 * squared_error(real, rebuilt) + 0.4 * fooling_loss(self.discriminator(rebuilt)[0])
        return {
            "generator": fooling_loss(fake_logits) + regulariser,
            "regulariser": regulariser,
            "discriminator": separating_loss(real_logits, fake_logits),
        }
