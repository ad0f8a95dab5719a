"""What the gradients of the map, the geodesic and the barycentre share: each goes through a polar factor.

With M = P H, the derivative of P is its own adjoint, and takes G to

    P Z + (I - P P^T) G H^+,  where  H Z + Z H = P^T G - G^T P.

In the eigenvectors of H that is a division, so a barycentre can afford it at every step of an iteration.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import tolerances
from ..backends.formulas import inner, reciprocal_or_zero
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..linalg.factor import span
from ..linalg.roots import root_of
from ..linalg.route import Tensors
from ..linalg.symmetric import among_last, eigenpairs, outer_sum, product, symmetric_part
from ..tolerances import F64, FAINTEST, Cutoff, measuring


class Slope(NamedTuple):
    """M = U S V^T, for the derivative of its polar factor."""

    left: Tensor  # U^T, with zero rows where S is zero
    right: Tensor  # V^T
    values: Tensor  # S

    @classmethod
    def of(cls, backend: Backend, m: Tensor, p: Tensor) -> "Slope":
        def by_root(h: Tensor, m: Tensor, p: Tensor) -> Tensors:
            factor = backend.cholesky(h, Cutoff(tolerances.noise_level(F64, h.shape[-1]), FAINTEST))
            roots, right = eigenpairs(root_of(backend, factor.r, factor.rank)[0])
            values = roots.square() * among_last(factor.rank, roots)
            # The entry of a large singular value's vector in a small row has more digits as M v / s.
            left, rows = product(backend, right, p.mT), torch.linalg.vector_norm(m, dim=-1)
            is_small = rows[..., None, :] < values[..., None]
            left = torch.where(is_small, product(backend, right, m.mT) / values[..., None], left)
            # That of a small one's in a large row follows from their being perpendicular.
            return left - product(backend, product(backend, left, left.mT).triu(1), left), right, values

        h = symmetric_part(product(backend, p.mT, m))
        values, right = eigenpairs(h)
        kept = among_last(inner(p, p).round(), values)
        is_faint = (kept & (values < tolerances.FAINT_SINGULAR_VALUE * values[..., -1:])).any(-1)
        found = cls(
            *backend.amend(is_faint, [product(backend, right, p.mT), right, values], by_root, h, m, p)
        )
        return found.within(kept & (found.values > 0))

    def within(self, kept: Tensor) -> "Slope":
        return Slope(self.left * kept[..., None], self.right, self.values * kept)

    def at(self, backend: Backend, g: Tensor) -> Tensor:
        def outside(found: Tensor, turned: Tensor, core: Tensor, left: Tensor, values: Tensor) -> Tensors:
            rest = turned - product(backend, left.mT, core)
            # Twice, since a faint value would magnify the rounding that the first projection leaves.
            rest = rest - product(backend, left.mT, product(backend, left, rest))
            return [found.addcmul(rest, reciprocal_or_zero(values)[..., None, :])]

        left, right, values = self
        turned = product(backend, g, right.mT)
        core, sums = product(backend, left, turned), outer_sum(values)
        found = product(backend, left.mT, (core - core.mT).div_(sums.masked_fill_(sums == 0, 1)))
        is_partial = (values == 0).any(-1) | (g.shape[-2] > g.shape[-1])
        (found,) = backend.amend(is_partial, [found], outside, found, turned, core, left, values)
        return product(backend, found, right)


def linearised(backend: Backend, x: Tensor, y: Tensor, rank: Tensor) -> tuple[Tensor, Slope]:
    """The P of M = X Y^T, for graded factors with norms of at most 1, and its derivative."""

    def iterated(m: Tensor, rank: Tensor) -> Tensors:
        return [backend.resolved_polar(m, rank, FAINTEST)]

    m = product(backend, x, y.mT)
    p, _, is_iterated = backend.turn(m, rank, measuring(F64), True)
    if not is_iterated:
        (p,) = backend.amend(span(x) * span(y) < tolerances.WIDE_SPAN, [p], iterated, m, rank)
    return p, Slope.of(backend, m, p)


def measured(backend: Backend, x: Factor, y: Factor, dtype: torch.dtype) -> tuple[Tensor, Slope]:
    """`linearised`, less the singular values that are only the rounding of input of `dtype`.

    Where both sides are singular, a direction of one can be perpendicular to all of the other. M then has a
    lower rank than either, and rounding stands in for its zeros.
    """

    def without_noise(p: Tensor, *fields: Tensor) -> Tensors:
        x, y, slope = Factor(*fields[:2]), Factor(*fields[2:4]), Slope(*fields[4:])
        kept = slope.values > rounding_noise(backend, x, y, slope, dtype)
        dropped = slope.right * ~kept[..., None]
        return p - product(backend, p, dropped.mT, dropped), *slope.within(kept)

    p, slope = linearised(backend, x.r, y.r, x.rank.minimum(y.rank))
    p, *fields = backend.amend(x.is_singular & y.is_singular, (p, *slope), without_noise, p, *x, *y, *slope)
    return p, Slope(*fields)


def rounding_noise(backend: Backend, x: Factor, y: Factor, slope: Slope, dtype: torch.dtype) -> Tensor:
    """How large rounding alone can make each singular value, which is the product of X^T u and Y^T v.

    A change dA tilts A's range, and moves that product by (X^+ u) dA (Y^T v) over the variables that are no
    pivots. In mixed units that can pass for any value, so only a sum whose terms cancel counts as zero.
    """
    sizes, terms, tilts = [torch.linalg.vector_norm(side.r, dim=-2) for side in (x, y)], [], []
    sides = zip((x, y), (y, x), sizes, (slope.left, slope.right), (slope.right, slope.left), strict=True)
    for own, other, size, u, v in sides:
        reach = torch.linalg.vector_norm(backend.solve(own, u.mT.contiguous()) * size[..., None], dim=-2)
        across = product(backend, v, other.r) * (size * ~own.is_pivot)[..., None, :]
        tilts.append(reach * torch.linalg.vector_norm(across, dim=-1))
        terms.append(product(backend, u.square(), own.r.square()))
    whole = (terms[0] * terms[1]).sum(-1).sqrt()
    return (tolerances.RANGE_NOISE[dtype] * (tilts[0] + tilts[1])).minimum(
        tolerances.PERPENDICULAR * whole
    ) + tolerances.RANGE_NOISE[F64] * whole
