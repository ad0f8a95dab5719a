"""The ResNets at 32, 48 and 96 pixels (Tables 23 and 24)."""

import math

from torch import Tensor, nn

from gan.networks.base import Family
from gan.networks.layers import conv, dense
from gan.system.errors import UserError

WIDTH = 200


class Block(nn.Module):
    def __init__(self, residual: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.residual = nn.Sequential(*residual)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.residual(x) + self.shortcut(x)
        return out


class MeanPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def _conv3(inputs: int = WIDTH) -> nn.Module:
    return conv(inputs, WIDTH, kernel=3, gain=math.sqrt(2))


def _batch_norm_relu() -> list[nn.Module]:
    # No running statistics: the generator samples on batch statistics too.
    return [nn.BatchNorm2d(WIDTH, track_running_stats=False), nn.ReLU()]


def _group_norm_relu() -> list[nn.Module]:
    return [nn.GroupNorm(1, WIDTH), nn.ReLU()]


def _up_block() -> Block:
    residual = [*_batch_norm_relu(), nn.Upsample(scale_factor=2), _conv3(), *_batch_norm_relu(), _conv3()]
    # A 1 x 1 convolution commutes with resampling, so the shortcuts run it at the smaller size.
    return Block(residual, [conv(WIDTH, WIDTH, kernel=1), nn.Upsample(scale_factor=2)])


def _down_block(inputs: int, residual: list[nn.Module]) -> Block:
    return Block([*residual, nn.AvgPool2d(2)], [nn.AvgPool2d(2), conv(inputs, WIDTH, kernel=1)])


def _discriminator_residual() -> list[nn.Module]:
    return [*_group_norm_relu(), _conv3(), *_group_norm_relu(), _conv3()]


class ResNet(Family):
    def __init__(self, shape: tuple[int, ...], latent_size: int) -> None:
        super().__init__(shape, latent_size)
        self.ups = 3 if self.side <= 48 else 4
        self.downs = 3 if self.side <= 32 else 4
        if self.side % 2**self.downs:
            raise UserError(f"--image-size for a ResNet is 8, 24 or a multiple of 16, not {self.side}.")

    def generator(self) -> nn.Module:
        side = self.side >> self.ups
        start = dense(self.latent_size, WIDTH * side**2), nn.Unflatten(1, (WIDTH, side, side))
        blocks = [_up_block() for _ in range(self.ups)]
        return nn.Sequential(
            *start, *blocks, *_batch_norm_relu(), conv(WIDTH, self.shape[0], kernel=3), nn.Tanh()
        )

    def body(self, channels: int, with_batch_norm: bool) -> tuple[nn.Module, int]:
        blocks = [_down_block(channels, [_conv3(channels), nn.ReLU(), _conv3()])]
        blocks += [_down_block(WIDTH, _discriminator_residual()) for _ in range(self.downs - 1)]
        blocks += [Block(_discriminator_residual(), []) for _ in range(2)]
        return nn.Sequential(*blocks, nn.ReLU(), MeanPool()), WIDTH
