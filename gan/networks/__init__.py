"""The paper's networks, by the name that `--network` takes."""

from __future__ import annotations

from gan.config import Config
from gan.networks.base import Architecture
from gan.networks.dcgan import Dcgan
from gan.networks.mlp import Mlp
from gan.networks.resnet import ResNet


def architecture(config: Config) -> Architecture:
    shape, latent_size = config.sample_shape, config.latent_size
    if config.network == "mlp":
        return Mlp(shape, latent_size)
    if config.network.startswith("resnet"):
        return ResNet(shape, latent_size)
    return Dcgan(shape, latent_size, config.network)
