"""GDPP (Elfeki et al. 2019): the generator matches the eigenpairs of the features' kernel matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gan.methods.standard import DiverseGan
from gan.system import ranks

# Eigenvalues, and gaps between them, below this count as zero. Rows have unit norm, so it needs no scale.
NEGLIGIBLE = 1e-8


class _Eigh(torch.autograd.Function):
    """`eigh` whose gradient does not rotate within a repeated eigenvalue, where torch's divides by zero."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor) -> tuple[Tensor, Tensor]:
        # The solver raises on a NaN. Passing it on lets the loop stop the run in its usual way.
        values, vectors = torch.linalg.eigh(gram.nan_to_num(0.0, 0.0, 0.0))
        values = values + 0 * gram.diagonal(dim1=-2, dim2=-1)
        ctx.save_for_backward(values, vectors)
        return values, vectors

    @staticmethod
    def backward(ctx: Any, d_values: Tensor, d_vectors: Tensor) -> Tensor:
        values, vectors = ctx.saved_tensors
        gaps = values[..., None, :] - values[..., :, None]
        inner = (vectors.mT @ d_vectors) * gaps / (gaps.square() + NEGLIGIBLE**2) + d_values.diag_embed()
        d_gram: Tensor = vectors @ inner @ vectors.mT
        return d_gram


def _eigenpairs(phi: Tensor) -> tuple[Tensor, Tensor]:
    """All n eigenvalues of X X^T, rising, and the eigenvectors of the last min(n, d) as columns."""
    x = phi.double()
    x = normalize(x, dim=-1) * x.any(-1, keepdim=True)  # a zero row has no direction to turn
    n, d = x.shape[-2:]
    values, vectors = _Eigh.apply(x @ x.mT if n <= d else x.mT @ x)
    if n > d:
        vectors = normalize(x @ vectors, dim=-2, eps=NEGLIGIBLE)
    largest = vectors.detach().gather(-2, vectors.detach().abs().argmax(-2, keepdim=True))
    # A zero eigenvalue's vector is arbitrary, so it is left out.
    signs = largest.sign() * (values[..., None, :] > NEGLIGIBLE)
    return pad(values, (max(n - d, 0), 0)), vectors * signs


def gdpp_term(phi_real: Tensor, phi_fake: Tensor) -> Tensor:
    real_values, real_vectors = _eigenpairs(phi_real)
    fake_values, fake_vectors = _eigenpairs(phi_fake)
    above_least = real_values - real_values[..., :1]
    weights = above_least / above_least[..., -1:].clamp_min(NEGLIGIBLE)
    cosines = (real_vectors * fake_vectors).sum(-2)
    structure = (weights[..., -cosines.shape[-1] :] * cosines).sum(-1)
    return (1e-4 * (fake_values - real_values).square().mean(-1) - structure).float()


class Gdpp(DiverseGan):
    term_name = "gdpp"

    def diversity(self, phi_real: Tensor, phi_fake: Tensor) -> Tensor:
        return gdpp_term(ranks.all_rows(phi_real), ranks.all_rows(phi_fake)).mean()
