"""MDGAN's mode regulariser (Che et al. 2017): every real sample must have a convincing reconstruction."""

from torch import Tensor

from gan.data.draws import Draws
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


class MdganV1(Method):
    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return Method.build(architecture) | {"encoder": architecture.encoder()}

    def phases(self) -> list[Phase]:
        return [
            Phase(self.discriminator_losses, MOVE_D),
            Phase(self.encoder_losses, {"regulariser": ("encoder",)}),
            Phase(self.generator_losses, MOVE_G),
        ]

    def discriminator_losses(self, draws: Draws) -> Losses:
        """Draws the batch of all three phases. G moves last, so its samples and their graph stay valid."""
        self._real, self._fake = draws.real(), self.generator(draws.latents())
        real_logits, fake_logits = (self.discriminator(x)[0] for x in (self._real, self._fake.detach()))
        return {"discriminator": separating_loss(real_logits, fake_logits)}

    def encoder_losses(self, draws: Draws) -> Losses:
        return {"regulariser": self._regulariser()}

    def generator_losses(self, draws: Draws) -> Losses:
        return {"generator": fooling_loss(self.discriminator(self._fake)[0]) + self._regulariser()}

    def _regulariser(self) -> Tensor:
        rebuilt = self.generator(self.networks["encoder"](self._real))
        return 0.2 * squared_error(self._real, rebuilt) + 0.4 * fooling_loss(self.discriminator(rebuilt)[0])
