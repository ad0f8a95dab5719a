"""The convolutional networks for Stacked MNIST, CIFAR and STL-10 (Tables 15, 16, 19 and 21)."""

from typing import NamedTuple

from torch import nn

from gan.networks.base import Family
from gan.networks.layers import batch_norm, conv, dense, glorot, halved


class Layout(NamedTuple):
    generator: tuple[int, ...]  # channels after the reshape and after each hidden convolution
    discriminator: tuple[int, ...]
    first_stride: int = 1
    generator_bias: bool = False


LAYOUTS = {
    "conv2": Layout((256, 128, 64), (64, 128)),
    "conv3": Layout((256, 128, 64), (64, 128, 256)),
    "conv4": Layout((512, 256, 128, 64), (64, 128, 256, 512), first_stride=2, generator_bias=True),
    "cifar": Layout((256, 128, 64), (64, 128, 256)),
    "stl": Layout((256, 256, 128, 64), (64, 128, 256, 512)),
}


class Dcgan(Family):
    def __init__(self, shape: tuple[int, ...], latent_size: int, network: str = "dcgan") -> None:
        super().__init__(shape, latent_size)
        if network == "dcgan":
            network = "cifar" if self.side <= 48 else "stl"
        self.layout = LAYOUTS[network]

    def generator(self) -> nn.Module:
        widths, _, first_stride, bias = self.layout
        strides = [first_stride] + [2] * (len(widths) - 1)
        doublings = strides.count(2)
        side = halved(self.side, doublings)
        flat = widths[0] * side**2
        layers = [dense(self.latent_size, flat, bias), nn.ReLU(), batch_norm(flat, spatial=False)]
        layers.append(nn.Unflatten(1, (widths[0], side, side)))
        for inputs, outputs, stride in zip(widths, (*widths[1:], self.shape[0]), strides, strict=True):
            doublings -= stride == 2
            # A stride-2 layer gives an odd side, unless the output is padded.
            even = stride == 2 and halved(self.side, doublings) % 2 == 0
            layers.append(glorot(nn.ConvTranspose2d(inputs, outputs, 5, stride, 2, int(even), bias=bias)))
            layers += [nn.ReLU(), batch_norm(outputs)] if doublings else [nn.Tanh()]
        return nn.Sequential(*layers)

    def body(self, channels: int, with_batch_norm: bool) -> tuple[nn.Module, int]:
        widths = self.layout.discriminator
        layers: list[nn.Module] = []
        for depth, (inputs, outputs) in enumerate(zip((channels, *widths), widths, strict=False)):
            layers += [conv(inputs, outputs, stride=2), nn.LeakyReLU(0.3)]
            if with_batch_norm and depth > 0:
                layers.append(batch_norm(outputs))
        return nn.Sequential(*layers, nn.Flatten()), widths[-1] * halved(self.side, len(widths)) ** 2
