"""VEEGAN (Srivastava et al. 2017): a reconstructor maps samples back to latents, and D judges the pairs."""

import torch

from gan.data.draws import Draws
from gan.methods.base import MOVE_D, Losses, Method, Networks, Phase, separating_loss, squared_error
from gan.networks.base import Architecture


class Veegan(Method):
    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return {
            "generator": architecture.generator(),
            "discriminator": architecture.joint_discriminator(),
            "reconstructor": architecture.reconstructor(),
        }

    def phases(self) -> list[Phase]:
        return [Phase(self.losses, {"generator": ("generator", "reconstructor")} | MOVE_D)]

    def losses(self, draws: Draws) -> Losses:
        real, z, reconstructor = draws.real(), draws.latents(), self.networks["reconstructor"]
        with torch.no_grad():
            inferred = reconstructor(real) + draws.latents()
        fake = self.generator(z)
        real_logits, fake_logits = self.discriminator(inferred, real), self.discriminator(z, fake)
        reconstruction = squared_error(z, reconstructor(fake)) / 2
        return {
            "generator": fake_logits.mean() + reconstruction,
            "reconstruction": reconstruction,
            # Here the generated pairs are the positive class, and the two classes are summed.
            "discriminator": 2 * separating_loss(fake_logits, real_logits),
        }
