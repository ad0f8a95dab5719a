"""The networks, by the name that `--network` takes."""

import shlex

from gan.config import Config, is_own_network
from gan.networks.base import Architecture
from gan.networks.dcgan import Dcgan
from gan.networks.mlp import Mlp
from gan.networks.own import OwnArchitecture
from gan.networks.resnet import ResNet
from gan.system.errors import UserError


def is_flag_for(config: Config, own: str) -> bool:
    """Whether a --network is for this run. STORED=NEW gives the new name of a class that has moved."""
    return own.partition("=")[0] == config.network


def architecture(
    config: Config, own: str | None = None, uses_features: bool = False, is_new: bool = False
) -> Architecture:
    """`own` is --network as the user typed it. The name in a config may come from a stranger's file."""
    shape, latent_size = config.sample_shape, config.latent_size
    if own is not None and not is_flag_for(config, own):
        moved = shlex.quote(f"{config.network}={own}")
        hint = f" If that class has only moved, give --network {moved}" * is_own_network(config.network)
        raise UserError(f"This run has --network {config.network}, not {own}.{hint}")
    if is_own_network(config.network):
        if own is None:
            raise UserError(
                "This run has a network of its own, and a checkpoint never imports code by itself. "
                f"If you trust that code, add --network {shlex.quote(config.network)}"
            )
        return OwnArchitecture(own.rpartition("=")[2], config, uses_features, is_new)
    if config.network == "mlp":
        return Mlp(shape, latent_size)
    if config.network.startswith("resnet"):
        return ResNet(shape, latent_size)
    return Dcgan(shape, latent_size, config.network)
