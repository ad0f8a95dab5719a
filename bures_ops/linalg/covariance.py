"""The squared Bures distance between covariance matrices, and its gradient.

With A = Ra^T Ra, B = Rb^T Rb and P the polar factor of M = Ra Rb^T, the distance is
|Ra|^2 + |Rb|^2 - 2 <P, M>, and its gradient for Ra is 2 (Ra - P Rb). A symmetric gradient Z for A must
give the same through 2 Ra Z, which fixes W = Pi Z = Ra^+ (Ra - P Rb), where Pi projects on the range of A.
With the null-null block zero, Z = W + W^T - W Pi.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.formulas import reciprocal_or_zero
from ..backends.operands import Factor, Polar
from ..backends.plans import Problem
from ..backends.reference import Backend
from ..tolerances import FAINTEST, measuring, rank_rule
from . import alignment
from .blocks import blockwise
from .factor import factor_matrix
from .pairs import PairRoute
from .route import Spec, Task, Tensors
from .symmetric import deviations, graded_symmetric_part, product, symmetric_part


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


def factored(backend: Backend, a: Tensor, is_graded: bool = True) -> Factored:
    """A value is right beside the traces without grading, which costs mixed units a second factorisation."""

    def fields(part: Tensor) -> Tensors:
        return Factored.of(part, factor_matrix(backend, part, rule)[0])[1:]

    rule = None if is_graded else rank_rule(a.dtype, a.shape[-1])._replace(even=torch.inf)
    return Factored(a, *blockwise(fields, a.shape[:-2], 4 * a.shape[-1] ** 2, [a]))


def by_polar_factor(task: Task, x: Factored, y: Factored) -> Polar:
    return task.backend.meet(x.factor, y.factor, measuring(x.values.dtype), task.options.keeps)


class Covariances(PairRoute):
    """Its solvers take two sides and give their `Polar`."""

    name, operator, Side = "covariance", "covariance_distance", Factored

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        (a, dtype), (b, _) = inputs
        return Problem("covariances", (a, b), dtype, rank_rule(dtype, a[-1]), measuring(dtype))

    def side_layout(self, values: Spec) -> list[Spec]:
        d = values.shape[-1]
        return [values.wide(d, d), values.each(d, dtype=torch.int32), values.wide()]

    def describe(self, task: Task, x: Tensor, y: Tensor) -> tuple[Factored, Factored]:
        return factored(task.backend, x, any(task.needs)), factored(task.backend, y, any(task.needs))

    def meet(self, task: Task, x: Factored, y: Factored) -> Tensors:
        polar = task.solve(x, y)
        terms = alignment.Terms(x.size, y.size, polar.overlap, torch.zeros_like(x.size))
        operands = alignment.Operands(lambda *given: given, (x.r, y.r, x.factor.rank.minimum(y.factor.rank)))
        value = alignment.distance(task.backend, terms, polar, (x.values, y.values), operands)
        return value, polar.p.to(value.dtype)

    def slopes(self, task: Task, upstream: Tensor, x: Any, y: Any, *kept: Tensor) -> Tensors:
        """Ra - P Rb, weighted. Summing it over the pairs first leaves one solve per matrix.

        One more row holds the size of the terms in each column, which their rounding is in proportion to.
        """
        (p,), slopes = kept, []
        lengths = ((deviations(x.values) + deviations(y.values)) * upstream.abs()[..., None])[..., None, :]
        for own, other, turn in compress(((x, y, p), (y, x, p.mT)), task.needs):
            aligned = task.backend.matmul(turn, other.r, p.dtype)
            weight_own, weight_other = ((upstream * side.size)[..., None, None] for side in (own, other))
            rows = (weight_own * own.r).addcmul_(weight_other, aligned, value=-1)
            slopes.append(torch.cat([rows, lengths], -2))
        return slopes

    def gradients(self, task: Task, sides: Sequence[Factored], slopes: Tensors) -> Tensors:
        pairs = zip(sides, slopes, strict=True)
        return [lifted(task.backend, side, slope[..., :-1, :], slope[..., -1, :]) for side, slope in pairs]


def range_projector(backend: Backend, r: Tensor, rank: Tensor) -> Tensor:
    basis = backend.resolved_polar(r, rank, FAINTEST**0.5)
    return product(backend, basis.mT, basis)


def lifted(
    backend: Backend,
    a: Factored,
    rows: Tensor,
    lengths: Tensor,
    projector_of: Callable[[Backend, Tensor, Tensor], Tensor] = range_projector,
) -> Tensor:
    """The symmetric Z with R Z = `rows` and no null-null block, for the factor R of A at its true size.

    The rounding in each column of `rows` is in proportion to its entry of `lengths`.
    """

    def on_the_range(sizes: Tensor, w: Tensor, r: Tensor, rank: Tensor) -> list[Tensor]:
        projector = projector_of(backend, r, rank)
        w = product(backend, projector, w)
        inside = product(backend, w, projector)
        return [graded_symmetric_part(inside, sizes) + 2 * symmetric_part(w - inside)]

    def lift(rows: Tensor, lengths: Tensor, *fields: Tensor) -> list[Tensor]:
        a = Factored(*fields)
        w = backend.solve(a.factor, rows).mul_(reciprocal_or_zero(a.size)[..., None, None])
        # The error of W[i, j] is that of column j of the rows over the size of variable i.
        sizes, rank = deviations(a.values) * lengths, a.factor.rank
        found = [graded_symmetric_part(w, sizes)]
        (z,) = backend.amend(rank < w.shape[-1], found, on_the_range, sizes, w, a.r, rank)
        return [z.to(a.values.dtype).contiguous()]

    return blockwise(lift, a.size.shape, 4 * rows.shape[-1] ** 2, (rows, lengths, *a))[0]


COVARIANCES = Covariances()
