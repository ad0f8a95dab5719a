"""The non-saturating GAN, and the base of the methods that add a diversity term to its generator."""

from typing import ClassVar

import torch
from torch import Tensor

from gan.data.draws import Draws
from gan.methods.base import MOVE_D, MOVE_G, Losses, Method, Option, Phase, fooling_loss, separating_loss


class StandardGan(Method):
    term_name: ClassVar[str | None] = None  # the diversity term's field in the log

    def diversity(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        """The term for features (n, d) and (..., n, d), averaged over the leading dimensions."""
        raise NotImplementedError(f"{type(self).__name__} has no diversity term")

    def real(self, draws: Draws) -> Tensor:
        return draws.real()

    def fake(self, draws: Draws) -> Tensor:
        samples: Tensor = self.generator(draws.latents())
        return samples

    def phases(self) -> list[Phase]:
        if self.config.alternate:
            return [Phase(self.generator_alone, MOVE_G), Phase(self.discriminator_alone, MOVE_D)]
        return [Phase(self.together, MOVE_G | MOVE_D)]

    def together(self, draws: Draws) -> Losses:
        real_logits, phi_real = self.discriminator(self.real(draws))
        fake_logits, phi_fake = self.discriminator(self.fake(draws))
        losses = self._generator_losses(fake_logits, phi_real.detach(), phi_fake)
        return losses | {"discriminator": separating_loss(real_logits, fake_logits)}

    def generator_alone(self, draws: Draws) -> Losses:
        """Two groups of fakes, each against the same real batch."""
        self._real = self.real(draws)
        fake_logits, phi_fake = self.discriminator(torch.cat([self.fake(draws), self.fake(draws)]))
        with torch.no_grad():
            phi_real = self.discriminator(self._real)[1] if self.term_name else phi_fake
        return self._generator_losses(fake_logits, phi_real, phi_fake.unflatten(0, (2, -1)))

    def discriminator_alone(self, draws: Draws) -> Losses:
        """The real batch that the generator just met, against fresh fakes."""
        with torch.no_grad():
            fake = self.fake(draws)
        real_logits, fake_logits = self.discriminator(self._real)[0], self.discriminator(fake)[0]
        return {"discriminator": separating_loss(real_logits, fake_logits)}

    def _generator_losses(self, fake_logits: Tensor, phi_real: Tensor, phi_fake: Tensor) -> Losses:
        fooling = fooling_loss(fake_logits)
        if self.term_name is None:
            return {"generator": fooling / 2 if self.config.alternate else fooling}
        term = self.diversity(phi_real, phi_fake)
        return {"generator": (fooling + self.settings["weight"] * term) / 2, self.term_name: term}


class DiverseGan(StandardGan):
    """Adds `diversity` to the generator's loss."""

    options: ClassVar = {"weight": Option("Lambda", 1.0)}
    uses_features = True
