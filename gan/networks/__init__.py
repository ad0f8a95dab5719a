"""The networks, by the name that `--network` takes."""

from __future__ import annotations

import shlex

from gan.config import Config, is_own_network
from gan.networks.base import Architecture
from gan.networks.dcgan import Dcgan
from gan.networks.mlp import Mlp
from gan.networks.own import OwnArchitecture
from gan.networks.resnet import ResNet
from gan.system.errors import UserError


def architecture(config: Config, own: str | None = None, uses_features: bool = False) -> Architecture:
    """`own` is --network as the user typed it. The name in a config may come from a stranger's file."""
    shape, latent_size = config.sample_shape, config.latent_size
    if is_own_network(config.network):
        if own is None or not is_own_network(own):
            raise UserError(
                "This run has a network of its own, and a checkpoint never imports code by itself. "
                f"If you trust that code, add --network {shlex.quote(config.network)}"
            )
        return OwnArchitecture(own, config, uses_features)
    if own not in (None, config.network):
        raise UserError(f"This run has --network {config.network}, not {own}.")
    if config.network == "mlp":
        return Mlp(shape, latent_size)
    if config.network.startswith("resnet"):
        return ResNet(shape, latent_size)
    return Dcgan(shape, latent_size, config.network)
