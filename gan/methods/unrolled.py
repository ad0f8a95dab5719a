"""Unrolled GAN (Metz et al. 2017): the generator's loss is differentiated through D's next Adam steps."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.func import functional_call

from gan.data.draws import Draws
from gan.methods.base import MOVE_D, MOVE_G, Losses, Method, Phase, fooling_loss, separating_loss
from gan.methods.wgan_gp import WganGp
from gan.system import ranks

UNROLLED_STEPS = 5


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class UnrolledGan(Method):
    differentiated_twice = ("discriminator",)
    build = staticmethod(WganGp.build)

    def phases(self) -> list[Phase]:
        return [Phase(self.losses, MOVE_G | MOVE_D)]

    def losses(self, draws: Draws) -> Losses:
        real, fake = draws.real(), self.generator(draws.latents())
        logits = self.discriminator(torch.cat([real, fake.detach()]))[0]
        return {
            "generator": fooling_loss(self._logits(self._unroll(draws), fake)),
            "discriminator": separating_loss(*logits.chunk(2)),
        }

    def _logits(self, theta: Tensor, x: Tensor) -> Tensor:
        """D(x) with the flat weights `theta` in place of its own."""
        own = {name: p for name, p in self.discriminator.named_parameters() if p.requires_grad}
        parts = theta.split([p.numel() for p in own.values()])
        weights = {name: part.view(p.shape) for (name, p), part in zip(own.items(), parts, strict=True)}
        logits: Tensor = functional_call(self.discriminator, weights, (x,), tie_weights=False)[0]
        return logits

    def _unroll(self, draws: Draws) -> Tensor:
        """D's weights after its next Adam steps, as a differentiable function of G's."""
        optimizer = self.optimizers["discriminator"]
        group = optimizer.param_groups[0]
        beta1, beta2 = group["betas"]
        theta = _flat(group["params"]).requires_grad_()
        if optimizer.state:
            states = [optimizer.state[p] for p in group["params"]]
            m, v = _flat(s["exp_avg"] for s in states), _flat(s["exp_avg_sq"] for s in states)
            t = states[0]["step"].double()
        else:
            m, v, t = torch.zeros_like(theta), torch.zeros_like(theta), 0
        for _ in range(UNROLLED_STEPS):
            logits = self._logits(theta, torch.cat([draws.real(), self.generator(draws.latents())]))
            (g,) = torch.autograd.grad(separating_loss(*logits.chunk(2)), theta, create_graph=True)
            g = ranks.mean(g)
            m, v, t = m.lerp(g, 1 - beta1), v.lerp(g * g, 1 - beta2), t + 1
            # The root has no slope at 0, which a weight that never had a gradient would hit.
            root = (v / (1 - beta2**t) + 1e-24).sqrt()
            theta = theta - group["lr"] / (1 - beta1**t) * m / (root + group["eps"])
        return theta
