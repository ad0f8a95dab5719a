"""What the gradients of the map, the geodesic and the barycentre share: each goes through a polar factor.

With M = P H, the derivative of P is its own adjoint, and takes G to

    P Z + (I - P P^T) G H^+,  where  H Z + Z H = P^T G - G^T P.

In the eigenvectors of H that is a division, so a barycentre can afford it at every step of an iteration.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Cutoff, Factor
from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from ..linalg import covariance
from ..linalg.aims import measuring
from ..linalg.covariance import Factored
from ..linalg.factor import FAINTEST, noise_level, shortest_row
from ..linalg.polar import resolved_polar
from ..linalg.roots import root_of
from ..linalg.spectral import among_last, eigenpairs
from ..linalg.symmetric import diagonal, identity, symmetric_part
from .stacks import product

# An eigenvalue of H below this share of the largest is taken from H's root, where it has twice the digits.
FAINT = 1e-8
# A ratio of singular values beyond which a gradient needs each entry of P to have its own digits.
WIDE = 1e-6


def graded_turns(backend: Backend, m: Tensor, ranks: Tensor) -> list[Tensor]:
    """The P of each M by Newton-Schulz, which keeps even its small entries."""
    return [resolved_polar(backend, m, ranks, FAINTEST)]


def rational_turns(backend: Backend, dtype: torch.dtype, m: Tensor, ranks: Tensor) -> list[Tensor]:
    """The same more quickly, as well as input of `dtype` needs it. M's norm is at most about 1."""

    def of_rank(rank: int, m: Tensor) -> list[Tensor]:
        return [backend.turn(m, max(rank, 1), measuring(dtype, FAINTEST), True)[0]]

    least, most = map(int, ranks.aminmax())
    if least == most:
        return of_rank(most, m)
    found: Sequence[Tensor] = [m]
    for rank in ranks.unique().tolist():
        found = backend.amend(ranks == rank, found, functools.partial(of_rank, rank), m)
    return list(found)


def linearised(backend: Backend, x: Tensor, y: Tensor, ranks: Tensor) -> tuple[Tensor, "Slope"]:
    """The P of M = X Y^T, for graded factors with norms of at most 1, and its derivative."""
    m, graded = product(backend, x, y.mT), functools.partial(graded_turns, backend)
    if backend.is_rational:
        is_wide = _span(x) * _span(y) < WIDE
        found = backend.amend(is_wide, [m], graded, m, ranks)
        (p,) = backend.amend(~is_wide, found, functools.partial(rational_turns, backend, m.dtype), m, ranks)
    else:
        (p,) = graded(m, ranks)
    return p, Slope.of(backend, m, p)


def _span(r: Tensor) -> Tensor:
    """About the ratio of a graded factor's least and largest singular values."""
    return shortest_row(r) * reciprocal_or_zero(torch.linalg.vector_norm(r[..., 0, :], dim=-1))


def lifted(backend: Backend, a: Factored, rows: Tensor, lengths: Tensor) -> Tensor:
    """The symmetric Z with R Z = `rows` and no null-null block, for the factor R of A at its true size.

    The rounding in each column of `rows` is in proportion to its entry of `lengths`.
    """
    slope = torch.cat([rows, lengths[..., None, :].to(rows.dtype)], -2)
    return covariance.ITERATED.gradients(backend, a, a, [slope], (True, False))[0]


def inverse_of(backend: Backend, factor: Factor) -> Tensor:
    return backend.solve(factor, identity(factor.r).expand_as(factor.r).contiguous())


def deviations(a: Tensor) -> Tensor:
    return diagonal(a).abs().sqrt()


class Slope(NamedTuple):
    """The derivative of P, for M = U S V^T."""

    left: Tensor  # U^T, with zero rows where S is zero
    right: Tensor  # V^T
    sums: Tensor  # 1 / (si + sj)

    @classmethod
    def of(cls, backend: Backend, m: Tensor, p: Tensor) -> "Slope":
        def by_root(h: Tensor) -> list[Tensor]:
            factor = backend.cholesky(h, Cutoff(noise_level(h.dtype, h.shape[-1]), FAINTEST))
            values, vectors = eigenpairs(root_of(backend, h, factor, h.dtype)[0])
            return [values.square(), vectors]

        h = symmetric_part(product(backend, p.mT, m))
        values, vectors = eigenpairs(h.clone())
        kept = among_last(p.square().sum((-2, -1)).round(), values)
        is_faint = (kept & (values < FAINT * values[..., -1:])).any(-1)
        values, vectors = backend.amend(is_faint, [values, vectors], by_root, h)
        values = values * kept
        left = product(backend, vectors, p.mT).mul_(kept[..., None])
        return cls(left, vectors, reciprocal_or_zero(values[..., :, None] + values[..., None, :]))

    def at(self, backend: Backend, g: Tensor) -> Tensor:
        def outside(found: Tensor, turned: Tensor, core: Tensor, left: Tensor, sums: Tensor) -> list[Tensor]:
            rest = turned - product(backend, left.mT, core)
            return [found.addcmul(rest, diagonal(sums)[..., None, :], value=2)]

        turned = product(backend, g, self.right.mT)
        core = product(backend, self.left, turned)
        found = product(backend, self.left.mT, (core - core.mT).mul_(self.sums))
        is_partial = (self.sums[..., 0, 0] == 0) | (g.shape[-2] > g.shape[-1])
        (found,) = backend.amend(is_partial, [found], outside, found, turned, core, self.left, self.sums)
        return product(backend, found, self.right)
