"""What a family of networks provides, and the parts that all families share."""

import math
from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor, nn

from gan.networks.layers import batch_norm, conv, dense, halved


class Discriminator(nn.Module):
    """Returns the logits and the features, which are the input of the last dense layer."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body = body
        self.head = dense(width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(x)
        return self.head(features).squeeze(-1).float(), features


class JointDiscriminator(nn.Module):
    """VEEGAN's discriminator of a latent and a sample together."""

    def __init__(self, embed: nn.Module, judge: Discriminator) -> None:
        super().__init__()
        self.embed = embed
        self.judge = judge

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        logits: Tensor = self.judge(torch.cat([z, self.embed(x)], dim=1))[0]
        return logits


class Architecture(Protocol):
    """Builds fresh networks for samples of one shape, as a method asks for them."""

    memory_format: torch.memory_format

    def generator(self) -> nn.Module: ...

    def discriminator(self, pack: int = 1, with_batch_norm: bool = True) -> nn.Module: ...

    def encoder(self) -> nn.Module: ...

    def reconstructor(self) -> nn.Module: ...

    def joint_discriminator(self) -> nn.Module: ...


class Family(ABC):
    """An architecture that makes all its parts from a generator and a body. The defaults suit images."""

    memory_format = torch.channels_last

    def __init__(self, shape: tuple[int, ...], latent_size: int) -> None:
        self.shape = shape
        self.side = shape[-1]
        self.latent_size = latent_size

    @abstractmethod
    def generator(self) -> nn.Module: ...

    @abstractmethod
    def body(self, channels: int, with_batch_norm: bool) -> tuple[nn.Module, int]:
        """The discriminator up to its features, and their width."""

    def discriminator(self, pack: int = 1, with_batch_norm: bool = True) -> Discriminator:
        return Discriminator(*self.body(pack * self.shape[0], with_batch_norm))

    def encoder(self) -> nn.Module:
        """MDGAN's encoder (Tables 18, 20 and 22)."""
        widths = (3, 64, 128) if self.side <= 48 else (3, 64, 128, 256)
        layers: list[nn.Module] = []
        for inputs, outputs in zip((self.shape[0], *widths), widths, strict=False):
            stride = 1 if outputs == widths[-1] else 2
            layers += [conv(inputs, outputs, stride=stride), nn.ReLU(), batch_norm(outputs)]
        flat = widths[-1] * halved(self.side, len(widths) - 1) ** 2
        return nn.Sequential(*layers, nn.Flatten(), dense(flat, self.latent_size))

    def reconstructor(self) -> nn.Module:
        """VEEGAN's map from a sample to the mean of its latent (Table 13)."""
        hidden = _two_relu_layers(math.prod(self.shape), 128)
        return nn.Sequential(nn.Flatten(), *hidden, dense(128, self.latent_size))

    def joint_discriminator(self) -> JointDiscriminator:
        body, width = self.body(self.shape[0], with_batch_norm=True)
        return JointDiscriminator(body, Discriminator(_two_relu_layers(self.latent_size + width, 512), 512))


def _two_relu_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(dense(inputs, width), nn.ReLU(), dense(width, width), nn.ReLU())
