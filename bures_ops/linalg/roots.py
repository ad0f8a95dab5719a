"""The square root and the pseudo-inverse root by Newton-Schulz, and their gradients.

With A = R^T R and P the polar factor of R, the root is S = P^T R, its inverse is W = R^-1 P, and
Pi = P^T P projects on the range. Differentiating S S = A gives S dS + dS S = dA, an equation that is its own
adjoint. In an eigenbasis, with s the eigenvalues of S and l an eigenvalue of A that was dropped, the gradient
is G[i, j] times

                   range-range                range-null             null-null
    root           1 / (si + sj)              1 / si                 0
    inverse root   -1 / (si sj (si + sj))     1 / (si (si^2 - l))    0

Cutting a singular matrix's eigenvalues at a share of the largest can lose whole variables in small units.
Such a matrix is cut at unit diagonal: with D its deviations and K = D^-1 (D^-1 A D^-1)^(-1/2), the result
is the root of K K^T. That W is symmetric, and W A W is a projector.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.formulas import frobenius, inner, reciprocal_or_zero
from ..backends.operands import Factor
from ..backends.plans import Problem
from ..backends.reference import Backend
from ..backends.schedule import USUAL_FLOOR, deepest_sylvester_schedule, sylvester_schedule
from ..tolerances import (
    CUT_FLOOR,
    F64,
    FAINTEST,
    FEW,
    LEAST_SLACK,
    LIKE_UNITS,
    Cutoff,
    cuts,
    rank_rule,
    reach,
    rooting,
)
from .factor import factor_matrix, shortest_row, stays_definite
from .route import Route, Spec, Task, Tensors
from .symmetric import (
    deviations,
    diagonal,
    graded_symmetric_part,
    identity,
    outer,
    product,
    sandwich,
    symmetric_part,
)


class Options(NamedTuple):
    backend: str
    rtol: float | None
    keeps: bool = True
    is_doubled: bool = False  # whether it stands for a complex matrix, and so has each eigenvalue twice


class RootRoute(Route):
    inputs = ("a",)

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        ((shape, dtype),), inverse = inputs, isinstance(self, InverseRoute)
        limits = reach(dtype, shape[-1], inverse, options.rtol)
        rule = rank_rule(dtype, shape[-1], inverse, options.rtol)
        return Problem("roots", (shape,), dtype, rule, rooting(dtype), limits)


def root_of(backend: Backend, r: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """S and P, for an R whose rows or columns are graded."""
    p = backend.resolved_polar(r, rank, FAINTEST**0.5)
    return _root_from(backend, p, r), p


def _root_from(backend: Backend, p: Tensor, r: Tensor) -> Tensor:
    return graded_symmetric_part(product(backend, p.mT, r), r.square().sum(-2))


class Root(RootRoute):
    name, operator, is_own_adjoint = "root", "sqrtm", True
    state = ("root", "projector", "least")  # the last is about the least non-zero eigenvalue of the root

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        (a,), d = inputs, inputs[0].shape[-1]
        return [a, a.wide(d, d), a.wide(d, d), a.wide()]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        backend, (a,) = task.backend, inputs
        factor, _ = factor_matrix(backend, a)
        root, p = root_of(backend, factor.r, factor.rank)
        return root.to(a.dtype, copy=True), root, product(backend, p.mT, p), shortest_row(factor.r)

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        g = symmetric_part(upstream.double())
        return [_root_slope(task.backend, upstream.dtype, g, *state).to(upstream.dtype, copy=True)]


def _root_slope(
    backend: Backend, dtype: torch.dtype, g: Tensor, root: Tensor, projector: Tensor, least: Tensor
) -> Tensor:
    def fill(root: Tensor, projector: Tensor) -> list[Tensor]:
        return [root + frobenius(root) / root.shape[-1] * _null_projector(backend, projector)]

    def solve(filled: Tensor, sources: Tensor, least: Tensor) -> list[Tensor]:
        return [_sylvester(backend, dtype, filled, sources, least)]

    def across(z: Tensor, g: Tensor, inverse: Tensor, projector: Tensor) -> list[Tensor]:
        cross = product(backend, sandwich(backend, projector, inverse), g - product(backend, g, projector))
        return [sandwich(backend, projector, z) + (cross + cross.mT)]

    singular = _rank_of(projector) < root.shape[-1]
    (filled,) = backend.amend(singular, [root], fill, root, projector)
    # Only a singular root needs its inverse. As one more problem of the same solve it adds no launch.
    wanted = torch.stack([torch.ones_like(singular), singular])
    sources = torch.stack([g, projector + projector.mT])
    filled, least = torch.stack([filled, filled]), torch.stack([least, least])
    z, inverse = backend.amend(wanted, [sources], solve, filled, sources, least)[0]
    return backend.amend(singular, [z], across, z, g, inverse, projector)[0]


class Cut(NamedTuple):
    """The pseudo-inverse root of A, in float64."""

    inverse: Tensor
    rank: Tensor
    threshold: Tensor  # it lies between the eigenvalues of A that are dropped and those that are kept


class InverseRoute(RootRoute):
    """It picks the units in which A is cut. A subclass does the cutting, and adds its own state."""

    operator = "inv_sqrtm"
    state: tuple[str, ...] = ("units", *Cut._fields)

    @abstractmethod
    def cut(self, backend: Backend, a: Tensor, factor: Factor, share: Tensor) -> Tensors:
        """A `Cut`, then its own state. A `share` of 0 drops only zero rows; any other needs no factor."""

    @abstractmethod
    def slope(
        self, backend: Backend, dtype: torch.dtype, g: Tensor, a: Tensor, cut: Cut, state: Tensors
    ) -> Tensor:
        """The gradient of <G, cut.inverse>, for a symmetric G."""

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        (a,), d = inputs, inputs[0].shape[-1]
        return [a, a.wide(d), a.wide(d, d), a.wide(), a.wide()]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        def whiten(inverse: Tensor, units: Tensor, rank: Tensor) -> list[Tensor]:
            k = inverse / units[..., None, :]
            p = backend.turn(
                k * reciprocal_or_zero(frobenius(k)), rank.nan_to_num(), rooting(a.dtype), keeps=True
            ).p
            return [_root_from(backend, p, k)]

        backend, (a,), rtol = task.backend, inputs, task.options.rtol
        rule = rank_rule(a.dtype, a.shape[-1], True, rtol)
        factor, definite = factor_matrix(backend, a, rule, FEW * (1 + task.options.is_doubled))
        if_definite, if_singular = cuts(a.dtype, a.shape[-1], rtol)
        share = torch.full_like(definite, if_singular, dtype=F64).masked_fill_(definite, if_definite)
        units = _units(backend, a, factor, ~definite & (rtol is None), if_singular)
        is_scaled = (units != 1).any(-1)
        found = self.cut(backend, _in_units(backend, a, units, is_scaled), factor, share)
        (result,) = backend.amend(is_scaled, found[:1], whiten, found[0], units, found[1])
        # In mixed units, rounding would reach the rows of variables with no variance.
        return [(result * outer(a.any(-1))).to(a.dtype).contiguous(), units, *(t.contiguous() for t in found)]

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        def through_root(g: Tensor, inverse: Tensor, units: Tensor, rank: Tensor) -> list[Tensor]:
            """The gradients for the inverse root, and for the logarithms of the variances."""
            k = inverse / units[..., None, :]
            root, p = root_of(backend, k, rank)
            least = reciprocal_or_zero(units.amax(-1) * units.shape[-1] ** 0.5)
            for_square = _root_slope(backend, F64, g, root, product(backend, p.mT, p), least)
            half = product(backend, k, for_square).div_(units[..., None, :])
            return [half + half.mT, -(inverse * half).sum(-2)]

        def through_units(z: Tensor, a: Tensor, units: Tensor, for_logarithms: Tensor) -> list[Tensor]:
            moved = z + (for_logarithms - (a * z).sum(-1)).mul_(diagonal(a)).diag_embed()
            return [moved / outer(units)]

        backend, units, cut, g = task.backend, state[0], Cut(*state[1:4]), symmetric_part(upstream.double())
        is_scaled = (units != 1).any(-1)
        a = _in_units(backend, inputs[0], units, is_scaled)
        g, for_logarithms = backend.amend(
            is_scaled, [g, units], through_root, g, cut.inverse, units, cut.rank
        )
        z = self.slope(backend, upstream.dtype, g, a, cut, state[4:])
        return [
            backend.amend(is_scaled, [z], through_units, z, a, units, for_logarithms)[0].to(upstream.dtype)
        ]


def _units(backend: Backend, a: Tensor, factor: Factor, is_singular: Tensor, share: float) -> Tensor:
    """A's deviations if cutting A itself would drop more than the factor has, and otherwise ones."""

    def checked(r: Tensor, pivots: Tensor, own: Tensor) -> list[Tensor]:
        gram = product(backend, r, r.mT)  # definite, with A's eigenvalues
        diagonal(gram).sub_(share * _largest_eigenvalue(backend, gram, squarings=2)[..., 0])
        return [torch.where(stays_definite(gram, pivots >= 0, 0)[..., None], 1, own)]

    own, is_live = deviations(a), factor.r.any(-2)
    largest = own.amax(-1, keepdim=True)
    own = torch.where(is_live, own, largest)
    is_mixed = is_singular & (LIKE_UNITS * own.square() < largest.square()).any(-1)
    return backend.amend(is_mixed, [torch.ones_like(own)], checked, *factor, own)[0]


def _in_units(backend: Backend, a: Tensor, units: Tensor, is_scaled: Tensor) -> Tensor:
    a = symmetric_part(a.double())
    return backend.amend(is_scaled, [a], lambda a, units: [a / outer(units)], a, units)[0]


class InverseRoot(InverseRoute):
    name = "inverse_root"
    # The first is the root, with its null space filled.
    state = (*InverseRoute.state, "filled", "least", "projector")

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        *_, matrix, number, _ = common = super().layout(inputs, options)
        return [*common, matrix, number, matrix]

    def cut(self, backend: Backend, a: Tensor, factor: Factor, share: Tensor) -> Tensors:
        def by_sign(a: Tensor, share: Tensor, nan_if_refused: Tensor) -> Tensors:
            # A truncated factor would move rounding into the small eigenvalues, so A itself is cut.
            a, d = a + nan_if_refused[..., None, None], torch.full_like(share, a.shape[-1])
            largest = _largest_eigenvalue(backend, a, squarings=8)
            threshold = torch.where(largest > 0, share[..., None, None] * largest, 1)
            sign = backend.resolved_polar(a - threshold * identity(a), d, CUT_FLOOR)
            projector = symmetric_part(sign + identity(a)) / 2
            for _ in range(2):  # rounding turns the sign a little among eigenvalues near the threshold
                projector = sandwich(backend, projector, 3 * identity(a) - 2 * projector)
            filled = sandwich(backend, projector, a) + largest * _null_projector(backend, projector)
            r, pivots = backend.cholesky(filled, Cutoff(0, FAINTEST))
            return r + nan_if_refused[..., None, None], pivots, projector, threshold[..., 0, 0]

        def project(inverse: Tensor, projector: Tensor) -> list[Tensor]:
            return [sandwich(backend, projector, inverse)]

        is_cut, uncut = share > 0, (*factor, factor.r.any(-2).double().diag_embed(), share)
        r, pivots, projector, threshold = backend.amend(
            is_cut, uncut, by_sign, a, share, 0 * factor.r[..., 0, 0]
        )
        factor = Factor(r, pivots)
        root, p = root_of(backend, r, factor.rank)
        inverse = graded_symmetric_part(backend.solve(factor, p), diagonal(a))
        (inverse,) = backend.amend(is_cut, [inverse], project, inverse, projector)
        least = reciprocal_or_zero(frobenius(inverse))[..., 0, 0]
        filled = root + (least[..., None] * ~r.any(-2)).diag_embed()
        found = Cut(inverse, _rank_of(projector), threshold.maximum(least.square() / 2))
        return *found, filled, least, projector

    def slope(
        self, backend: Backend, dtype: torch.dtype, g: Tensor, a: Tensor, cut: Cut, state: Tensors
    ) -> Tensor:
        def across(z: Tensor, g: Tensor, a: Tensor, projector: Tensor, inverse: Tensor, t: Tensor) -> Tensors:
            # si^2 - l is the sum of their distances from the threshold, so this too is a Sylvester equation.
            null, shifted = identity(a) - projector, a - t[..., None, None] * identity(a)
            distances = symmetric_part(product(backend, projector - null, shifted))
            source = 2 * symmetric_part(product(backend, inverse, g, null))
            cross = backend.sylvester(distances, source, deepest_sylvester_schedule())
            cross = product(backend, projector, cross, null)
            return [z + (cross + cross.mT)]

        (filled, least, projector), (inverse, rank, threshold) = state, cut
        z = _sylvester(backend, dtype, filled, -sandwich(backend, inverse, g), least)
        return backend.amend(rank < z.shape[-1], [z], across, z, g, a, projector, inverse, threshold)[0]


def _rank_of(projector: Tensor) -> Tensor:
    return diagonal(projector).sum(-1).round()


def _null_projector(backend: Backend, projector: Tensor) -> Tensor:
    """I - Pi, squared so that its rounding on the range is too small to swamp a thin direction."""
    null = identity(projector) - projector
    return symmetric_part(product(backend, null, null))


def _sylvester(backend: Backend, dtype: torch.dtype, s: Tensor, g: Tensor, least: Tensor) -> Tensor:
    """Z with S Z + Z S = G, solved in `dtype` unless `least` may lie below that dtype's schedule."""

    def deeply(s: Tensor, g: Tensor) -> list[Tensor]:
        return [backend.sylvester(s, g, deepest_sylvester_schedule())]

    def usually(s: Tensor, g: Tensor) -> list[Tensor]:
        return [backend.sylvester(s.to(dtype), g.to(dtype), sylvester_schedule(dtype)).double()]

    thin = least < LEAST_SLACK * USUAL_FLOOR[dtype] * diagonal(s).sum(-1)
    return backend.amend(thin, backend.amend(~thin, [g], usually, s, g), deeply, s, g)[0]


def _largest_eigenvalue(backend: Backend, a: Tensor, squarings: int) -> Tensor:
    """A mean of the eigenvalues, weighted by a power. After 8 squarings it is within 1% of the largest."""
    size = frobenius(a)
    power = a = a * reciprocal_or_zero(size)
    for _ in range(squarings):
        power = product(backend, power, power)
        power = power * reciprocal_or_zero(frobenius(power))
    return size * inner(product(backend, a, power), power)[..., None, None]


ROOT, INVERSE_ROOT = Root(), InverseRoot()
