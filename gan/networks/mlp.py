"""The networks for points, as on Ring and Grid (Tables 12 and 13)."""

from typing import Any

import torch
from torch import Tensor, nn

from gan.networks.base import Discriminator, Family, JointDiscriminator
from gan.networks.layers import dense

WIDTH = 128


class _SigmoidTanh(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1. On a CPU, torch's sigmoid can be many times faster than its tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_()
        ctx.save_for_backward(y.add_(y).sub_(1))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result: Tensor = torch.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)
        return result


class Tanh(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            y: Tensor = _SigmoidTanh.apply(x)
            return y
        return x.tanh()


class Mlp(Family):
    def generator(self) -> nn.Module:
        hidden, _ = self.body(self.latent_size)
        return nn.Sequential(*hidden, dense(WIDTH, self.shape[0]))

    def body(self, channels: int, with_batch_norm: bool = False) -> tuple[nn.Sequential, int]:
        return nn.Sequential(dense(channels, WIDTH), Tanh(), dense(WIDTH, WIDTH), Tanh()), WIDTH

    def encoder(self) -> nn.Module:
        return nn.Sequential(dense(self.shape[0], WIDTH), Tanh(), dense(WIDTH, self.latent_size))

    def joint_discriminator(self) -> JointDiscriminator:
        return JointDiscriminator(nn.Identity(), Discriminator(*self.body(self.latent_size + self.shape[0])))
