"""WGAN-GP (Gulrajani et al. 2017): a critic whose slope is held near 1."""

from typing import ClassVar

import torch

from gan.data.draws import Draws
from gan.methods.base import MOVE_D, MOVE_G, Losses, Method, Networks, Option, Phase
from gan.networks.base import Architecture


class WganGp(Method):
    # On points the usual 10 and 5 never gather clusters, and the authors of BuresGAN swap them too.
    options: ClassVar = {
        "weight": Option("Lambda", 10.0, on_points=5.0),
        "critic_steps": Option("The critic's steps to each of G's", 5, on_points=10, low=1, high=1_000),
    }
    differentiated_twice = ("discriminator",)

    @staticmethod
    def build(architecture: Architecture) -> Networks:
        generator = architecture.generator()
        return {"generator": generator, "discriminator": architecture.discriminator(with_batch_norm=False)}

    def phases(self) -> list[Phase]:
        critic_steps = int(self.settings["critic_steps"])
        return [Phase(self.critic_losses, MOVE_D)] * critic_steps + [Phase(self.generator_losses, MOVE_G)]

    def critic_losses(self, draws: Draws) -> Losses:
        real = draws.real()
        with torch.no_grad():
            fake = self.generator(draws.latents()).to(real.dtype)
        between = real.lerp(fake, draws.uniform(*[1] * (real.ndim - 1))).requires_grad_()
        (slope,) = torch.autograd.grad(self.discriminator(between)[0].sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        # With no batch norm, one pass over both batches equals two.
        real_scores, fake_scores = self.discriminator(torch.cat([real, fake]))[0].chunk(2)
        return {
            "discriminator": (fake_scores - real_scores).mean() + self.settings["weight"] * penalty,
            "penalty": penalty,
        }

    def generator_losses(self, draws: Draws) -> Losses:
        return {"generator": -self.discriminator(self.generator(draws.latents()))[0].mean()}
