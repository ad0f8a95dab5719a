"""A method is a set of named networks and a list of phases."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Adam

from gan.config import Config
from gan.data.draws import Draws
from gan.networks.base import Architecture

Losses = dict[str, Tensor]
Networks = dict[str, nn.Module]


class Phase(NamedTuple):
    """One forward pass. All its gradients are taken before any network moves, and all its losses logged."""

    losses: Callable[[Draws], Losses]
    moves: dict[str, tuple[str, ...]]  # a loss's name -> the networks that step on it


MOVE_G: dict[str, tuple[str, ...]] = {"generator": ("generator",)}
MOVE_D: dict[str, tuple[str, ...]] = {"discriminator": ("discriminator",)}


class Option(NamedTuple):
    """A setting that a method owns. It becomes a flag of `gan.train`, of the type of its default."""

    meaning: str
    default: float
    on_points: float | None = None  # the default there, if it differs
    low: float = 0
    high: float = math.inf

    def default_for(self, config: Config) -> float:
        return self.on_points if self.on_points is not None and config.kind == "points" else self.default


class Method(ABC):
    options: ClassVar[dict[str, Option]] = {}
    uses_features: ClassVar[bool] = False  # the discriminator's, beside its logits
    differentiated_twice: ClassVar[tuple[str, ...]] = ()  # networks that torch.compile must leave alone

    def __init__(self, config: Config, networks: Networks, optimizers: dict[str, Adam]) -> None:
        self.config = config
        self.networks = networks
        self.optimizers = optimizers
        self.generator = networks["generator"]
        self.discriminator = networks["discriminator"]
        self.settings = self.settings_for(config)

    @classmethod
    def settings_for(cls, config: Config) -> dict[str, float]:
        return {name: option.default_for(config) for name, option in cls.options.items()} | config.options

    @staticmethod
    def build(architecture: Architecture) -> Networks:
        return {"generator": architecture.generator(), "discriminator": architecture.discriminator()}

    @abstractmethod
    def phases(self) -> list[Phase]:
        """The phases of one training step, in order."""


def fooling_loss(fake_logits: Tensor) -> Tensor:
    """The generator's non-saturating loss."""
    return softplus(-fake_logits).mean()


def separating_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """The discriminator's cross-entropy, averaged over the two classes."""
    return (softplus(-real_logits).mean() + softplus(fake_logits).mean()) / 2


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    """The batch mean of each sample's squared distance."""
    return (a.float() - b.float()).square().sum() / len(a)
