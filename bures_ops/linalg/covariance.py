"""The squared Bures distance between covariance matrices, and its gradient.

With A = Ra^T Ra, B = Rb^T Rb and P the polar factor of M = Ra Rb^T, the distance is
|Ra|^2 + |Rb|^2 - 2 <P, M>, and its gradient for Ra is 2 (Ra - P Rb). A symmetric gradient Z for A must
give the same through 2 Ra Z, which fixes W = Pi Z = Ra^+ (Ra - P Rb), where Pi projects on the range of A.
With the null-null block zero, Z = W + W^T - W Pi.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.plans import Problem
from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from . import gap
from .aims import measuring
from .alignment import Turn, align, residual_operands
from .factor import FAINTEST, factor_matrix, rank_rule
from .nuclear import nuclear_norms
from .pairs import PairRoute, in_blocks
from .polar import resolved_polar
from .route import Spec
from .symmetric import diagonal, graded_symmetric_part, symmetric_part


class Options(NamedTuple):
    backend: str
    keeps: bool


class Factored(NamedTuple):
    values: Tensor
    r: Tensor  # of unit norm
    pivots: Tensor
    size: Tensor  # the root of the trace

    @classmethod
    def of(cls, values: Tensor, factor: Factor) -> "Factored":
        size = torch.linalg.matrix_norm(factor.r, keepdim=True)
        return cls(values, factor.r * reciprocal_or_zero(size), factor.pivots, size[..., 0, 0])

    @property
    def factor(self) -> Factor:
        return Factor(self.r, self.pivots)


def factored(backend: Backend, a: Tensor) -> Factored:
    return Factored(a, *in_blocks(lambda part: Factored.of(part, factor_matrix(backend, part)[0])[1:], a))


class Nothing(NamedTuple):
    pass


class CovarianceRoute(PairRoute):
    Side = Factored

    def turn(self, backend: Backend, a: Factored, b: Factored, meeting: Any) -> Tensor:
        """P, as the gradient needs it."""
        return align(backend, a.r, b.r, _rank(a, b))[0]

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        (a, dtype), (b, _) = inputs
        return Problem("covariances", (a, b), dtype, rank_rule(dtype, a[-1]), measuring(dtype, FAINTEST))

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        d = inputs[0].shape[-1]
        return [spec.each(d, d, dtype=inputs[0].dtype) for spec in inputs]

    def side_layout(self, values: Spec, wide: torch.dtype) -> list[Spec]:
        d = values.shape[-1]
        return [values.each(d, d, dtype=wide), values.each(d, dtype=torch.int32), values.each(dtype=wide)]

    def meeting_shape(self, x: Spec, y: Spec) -> tuple[int, int]:
        return x.shape[-1], x.shape[-1]

    def describe(self, backend: Backend, x: Tensor, y: Tensor, options: Options) -> tuple[Factored, Factored]:
        return factored(backend, x), factored(backend, y)

    def slopes(
        self,
        backend: Backend,
        upstream: Tensor,
        x: Any,
        y: Any,
        meeting: Any,
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        """Ra - P Rb, weighted. Summing it over the pairs first leaves one solve per matrix.

        One more row holds the size of the terms in each column, which their rounding is in proportion to.
        """
        p, slopes = self.turn(backend, x, y, meeting), []
        lengths = (diagonal(x.values).abs().sqrt() + diagonal(y.values).abs().sqrt()).to(x.r.dtype)
        lengths = (lengths * upstream.abs()[..., None])[..., None, :]
        for own, other, turn in compress(((x, y, p), (y, x, p.mT)), needs):
            aligned = backend.matmul(turn, other.r, p.dtype)
            weight_own, weight_other = ((upstream * side.size)[..., None, None] for side in (own, other))
            slopes.append(
                torch.cat([(weight_own * own.r).addcmul_(weight_other, aligned, value=-1), lengths], -2)
            )
        return slopes

    def gradients(
        self, backend: Backend, x: Any, y: Any, slopes: list[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        sides = zip(compress((x, y), needs), slopes, strict=True)
        return [in_blocks(functools.partial(_gradient, backend), *side, slope)[0] for side, slope in sides]


def _gradient(
    backend: Backend, a: Tensor, r: Tensor, pivots: Tensor, size: Tensor, slope: Tensor
) -> list[Tensor]:
    def on_the_range(sizes: Tensor, w: Tensor, r: Tensor, rank: Tensor) -> list[Tensor]:
        basis = resolved_polar(backend, r, rank, FAINTEST**0.5)
        projector = backend.matmul(basis.mT, basis, w.dtype)
        w = backend.matmul(projector, w, w.dtype)
        inside = backend.matmul(w, projector, w.dtype)
        return [graded_symmetric_part(inside, sizes) + 2 * symmetric_part(w - inside)]

    factor = Factor(r, pivots)
    w = backend.solve(factor, slope[..., :-1, :].contiguous()).mul_(reciprocal_or_zero(size)[..., None, None])
    # The error of W[i, j] is that of the slope's column j over the size of variable i.
    sizes, rank = diagonal(a).abs().sqrt() * slope[..., -1, :], factor.rank
    (z,) = backend.amend(
        rank < a.shape[-1], [graded_symmetric_part(w, sizes)], on_the_range, sizes, w, r, rank
    )
    return [z.to(a.dtype).contiguous()]


def _rank(a: Factored, b: Factored) -> Tensor:
    return a.factor.rank.minimum(b.factor.rank)


class Iterated(CovarianceRoute):
    name, Meeting = "covariance", Turn

    def turn(self, backend: Backend, a: Factored, b: Factored, meeting: Turn) -> Tensor:
        return meeting.p

    def meet(self, backend: Backend, x: Factored, y: Factored, options: Options) -> tuple[Tensor, Turn]:
        dtype, rank = x.values.dtype, _rank(x, y)
        if backend.is_rational:
            p, overlap = backend.meet(x.factor, y.factor, measuring(dtype, FAINTEST), options.keeps)
        else:
            p, overlap = align(backend, x.r, y.r, rank)
        terms = gap.Terms(x.size, y.size, overlap, torch.zeros_like(x.size))
        trust, operands = (
            gap.trust_of(dtype, p.dtype, not backend.is_rational),
            functools.partial(residual_operands, backend),
        )
        value = gap.distance(backend, terms, trust, (x.values, y.values), operands, x.r, y.r, rank, p)
        return value, Turn(p.to(dtype))


class Spectral(CovarianceRoute):
    """The value from singular values alone. Only a gradient or a small distance pays for P."""

    name, Meeting = "covariance_spectral", Nothing
    has_shortcut = False

    def meet(self, backend: Backend, x: Factored, y: Factored, options: Options) -> tuple[Tensor, Nothing]:
        def operands(ra: Tensor, rb: Tensor, rank: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return ra, rb, align(backend, ra, rb, rank)[0]

        overlap = nuclear_norms(backend, x.factor, y.factor, x.size, y.size, x.values.dtype)
        terms = gap.Terms(x.size, y.size, overlap, torch.zeros_like(x.size))
        trust = gap.trust_of(x.values.dtype, overlap.dtype, is_iterated=False)
        value = gap.distance(backend, terms, trust, (x.values, y.values), operands, x.r, y.r, _rank(x, y))
        return value, Nothing()


ITERATED, SPECTRAL = Iterated(), Spectral()
