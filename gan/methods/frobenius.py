"""Frobenius2GAN: BuresGAN with the squared Frobenius distance between the covariances."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gan.methods.standard import DiverseGan
from gan.system import ranks


def _prepared(phi: Tensor) -> Tensor:
    # In float64, equal rows centre to zero instead of to rounding noise that the division would blow up.
    phi = phi.double()
    return normalize(phi - phi.mean(-2, keepdim=True), dim=-1, eps=1e-6).float()


def frobenius_term(phi_real: Tensor, phi_fake: Tensor) -> Tensor:
    """|X^T X - Y^T Y|_F^2 for centred features with unit rows."""
    x, y = _prepared(phi_real), _prepared(phi_fake)
    if x.shape[-1] <= x.shape[-2]:
        return (x.mT @ x - y.mT @ y).square().sum((-2, -1))
    return ((x @ x.mT).square() + (y @ y.mT).square() - 2 * (x @ y.mT).square()).sum((-2, -1))


class FrobeniusGan(DiverseGan):
    term_name = "frobenius"

    def diversity(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        with torch.autocast(phi_fake.device.type, enabled=False):
            return frobenius_term(ranks.all_rows(phi_real), ranks.all_rows(phi_fake)).mean()
