"""BuresGAN: the generator also matches the covariance of the discriminator's features."""

from functools import cached_property

from torch import Tensor, nn

import bures_ops
from gan.methods.standard import DiverseGan
from gan.system import ranks


class BuresTerm:
    """The squared Bures distance between the features of the global batch."""

    @cached_property
    def _loss(self) -> nn.Module:
        return bures_ops.BuresLoss(distributed=ranks.count() > 1)

    def diversity(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        term: Tensor = self._loss(phi_real, phi_fake)
        return term


class BuresGan(BuresTerm, DiverseGan):
    term_name = "bures"
