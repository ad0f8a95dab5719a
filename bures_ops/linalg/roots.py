"""The square root and the pseudo-inverse root by Newton-Schulz, and their gradients.

With A = R^T R and P the polar factor of R, the root is S = P^T R, its inverse is W = R^-1 P, and
Pi = P^T P projects on the range. Differentiating S S = A gives S dS + dS S = dA, an equation that is its own
adjoint. In an eigenbasis, with s the eigenvalues of S and l an eigenvalue of A that was dropped, the gradient
is G[i, j] times

                   range-range                range-null             null-null
    root           1 / (si + sj)              1 / si                 0
    inverse root   -1 / (si sj (si + sj))     1 / (si (si^2 - l))    0
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Cutoff, Factor, wide_dtype
from ..backends.plans import Problem, RootTerms
from ..backends.reference import Backend
from ..backends.scaling import frobenius, reciprocal_or_zero
from .factor import FAINTEST, factor_matrix, noise_level, rank_rule, shortest_row
from .polar import iteration_dtype, resolved_polar
from .route import Route, Spec
from .schedule import USUAL_FLOOR, deepest_sylvester_schedule, sylvester_schedule
from .symmetric import diagonal, graded_symmetric_part, identity, sandwich, symmetric_part

SMALLEST_RTOL = 1e-18
# Nearer to float64's rounding, an eigenvalue of a singular matrix has under three digits.
SMALLEST_DEFAULT_RTOL = 1e-13
# About the relative error of an inverse root that is taken from a singular matrix's factor.
LEFT_OUT = {torch.float32: 2e-4, torch.float64: 1e-10}


class Options(NamedTuple):
    backend: str
    rtol: float | None
    keeps: bool = True


class RootState(NamedTuple):
    root: Tensor
    projector: Tensor
    least: Tensor  # about the least non-zero eigenvalue of the root


class InverseState(NamedTuple):
    inverse: Tensor
    filled: Tensor  # the root, with its null space filled
    least: Tensor
    projector: Tensor  # wide
    threshold: Tensor  # wide; it lies between the eigenvalues of A that are dropped and those that are kept


def _cuts(dtype: torch.dtype, wide: torch.dtype, d: int, rtol: float | None) -> tuple[float, float]:
    """`cut_share` for a definite matrix, and for a singular one."""
    if rtol is None:
        return 0, max(noise_level(dtype, d), SMALLEST_DEFAULT_RTOL)
    return max(rtol, SMALLEST_RTOL), max(rtol, noise_level(wide, d))


def cut_share(a: Tensor, definite: Tensor, rtol: float | None) -> Tensor:
    """The share of the largest eigenvalue up to which the inverse root drops them; 0 drops only zero rows."""
    wide = wide_dtype(a.device)
    if_definite, if_singular = _cuts(a.dtype, wide, a.shape[-1], rtol)
    return torch.full_like(definite, if_singular, dtype=wide).masked_fill_(definite, if_definite)


class RootRoute(Route):
    inputs = ("a",)
    inverse: bool

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        ((shape, dtype),) = inputs
        terms = RootTerms(
            self.inverse, *_cuts(dtype, torch.float64, shape[-1], options.rtol), LEFT_OUT[dtype]
        )
        return Problem("roots", (shape,), dtype, rank_rule(dtype, shape[-1], self.inverse), root=terms)


def root_of(backend: Backend, a: Tensor, factor: Factor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """S and P, in `dtype`."""
    r = factor.r.to(dtype)
    p = resolved_polar(backend, r, factor.rank, FAINTEST**0.5)
    return graded_symmetric_part(backend.matmul(p.mT, r, dtype), diagonal(a)), p


def inverse_root_of(
    backend: Backend, a: Tensor, factor: Factor, share: Tensor, dtype: torch.dtype
) -> InverseState:
    """The roots are iterated in `dtype`, and returned wide."""
    wide = factor.r.dtype

    def cut(a: Tensor, share: Tensor, nan_if_refused: Tensor) -> Sequence[Tensor]:
        # A truncated factor would move the input's rounding into the small eigenvalues, so A itself is cut.
        a = symmetric_part(a.to(wide)) + nan_if_refused[..., None, None]
        largest = _largest_eigenvalue(backend, a)
        threshold = torch.where(largest > 0, share[..., None, None] * largest, 1)
        sign = resolved_polar(
            backend, a - threshold * identity(a), torch.full_like(share, a.shape[-1]), 1e-20
        )
        projector = symmetric_part(sign + identity(a)) / 2
        for _ in range(2):  # rounding turns the sign a little among eigenvalues near the threshold
            projector = sandwich(backend, projector, 3 * identity(a) - 2 * projector)
        filled = sandwich(backend, projector, a) + largest * _null_projector(backend, projector)
        r, pivots = backend.cholesky(filled, Cutoff(0, FAINTEST))
        return r + nan_if_refused[..., None, None], pivots, projector, threshold[..., 0, 0]

    def project(inverse: Tensor, projector: Tensor) -> list[Tensor]:
        return [sandwich(backend, projector, inverse)]

    is_cut, live = share > 0, factor.r.any(-2).to(wide)
    uncut = (*factor, live.diag_embed(), share)
    r, pivots, projector, threshold = backend.amend(is_cut, uncut, cut, a, share, 0 * factor.r[..., 0, 0])
    factor = Factor(r, pivots)
    root, p = root_of(backend, a, factor, dtype)
    inverse = graded_symmetric_part(backend.solve(factor, p), diagonal(a))
    (inverse,) = backend.amend(is_cut, [inverse], project, inverse, projector)
    least = reciprocal_or_zero(frobenius(inverse))[..., 0, 0]
    filled = root.to(wide) + (least[..., None] * ~r.any(-2)).diag_embed()
    return InverseState(inverse, filled, least, projector, threshold.maximum(least.square() / 2))


class Root(RootRoute):
    name, inverse, state = "root", False, RootState._fields[1:]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        (a,) = inputs
        return [a, a, a.each()]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        (a,) = inputs
        factor, _ = factor_matrix(backend, a)
        root, p = root_of(backend, a, factor, iteration_dtype(backend, a.dtype, factor.r.dtype))
        state = RootState(root, backend.matmul(p.mT, p, p.dtype), shortest_row(factor.r))
        return [t.to(a.dtype).contiguous() for t in state]

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        root, projector, least = RootState(*state)
        g, dtype = symmetric_part(upstream), root.dtype

        def fill(root: Tensor, projector: Tensor) -> list[Tensor]:
            return [root + frobenius(root) / root.shape[-1] * _null_projector(backend, projector)]

        def solve(filled: Tensor, sources: Tensor, least: Tensor) -> list[Tensor]:
            return [_sylvester(backend, filled, sources, least)]

        def across(z: Tensor, g: Tensor, inverse: Tensor, projector: Tensor) -> list[Tensor]:
            inverse = sandwich(backend, projector, inverse)
            cross = backend.matmul(inverse, g - backend.matmul(g, projector, dtype), dtype)
            return [sandwich(backend, projector, z) + (cross + cross.mT)]

        singular = diagonal(projector).sum(-1) < root.shape[-1] - 0.5
        (filled,) = backend.amend(singular, [root], fill, root, projector)
        # Only a singular root needs its inverse. As one more problem of the same solve it adds no launch.
        wanted = torch.stack([torch.ones_like(singular), singular])
        sources = torch.stack([g, projector + projector.mT])
        filled, least = torch.stack([filled, filled]), torch.stack([least, least])
        z, inverse = backend.amend(wanted, [sources], solve, filled, sources, least)[0]
        return [backend.amend(singular, [z], across, z, g, inverse, projector)[0].clone()]


class InverseRoot(RootRoute):
    name, inverse, state = "inverse_root", True, InverseState._fields[1:]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        (a,) = inputs
        return [a, a, a.each(), a._replace(dtype=wide), a.each(dtype=wide)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        (a,) = inputs
        factor, definite = factor_matrix(backend, a, inverse=True)
        dtype = iteration_dtype(backend, a.dtype, factor.r.dtype)
        found = inverse_root_of(backend, a, factor, cut_share(a, definite, options.rtol), dtype)
        return [
            *(t.to(a.dtype).contiguous() for t in found[:3]),
            found.projector.contiguous(),
            found.threshold,
        ]

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        inverse, filled, least, projector, threshold = InverseState(*state)
        g, wide = symmetric_part(upstream), projector.dtype

        def across(
            z: Tensor, g: Tensor, a: Tensor, inverse: Tensor, projector: Tensor, t: Tensor
        ) -> list[Tensor]:
            # si^2 - l is the sum of their distances from the threshold, so this too is a Sylvester equation.
            null = identity(a) - projector
            shifted = symmetric_part(a.to(wide)) - t[..., None, None] * identity(a)
            distances = symmetric_part(backend.matmul(projector - null, shifted, wide))
            source = backend.matmul(inverse.to(wide), backend.matmul(g.to(wide), null, wide), wide)
            cross = backend.sylvester(distances, 2 * symmetric_part(source), deepest_sylvester_schedule())
            cross = backend.matmul(projector, backend.matmul(cross, null, wide), wide)
            return [z + (cross + cross.mT).to(z.dtype)]

        z = _sylvester(backend, filled, -sandwich(backend, inverse, g), least)
        singular = diagonal(projector).sum(-1) < z.shape[-1] - 0.5
        return [
            backend.amend(singular, [z], across, z, g, inputs[0], inverse, projector, threshold)[
                0
            ].contiguous()
        ]


def _null_projector(backend: Backend, projector: Tensor) -> Tensor:
    """I - Pi, squared so that its rounding on the range is too small to swamp a thin direction."""
    null = identity(projector) - projector
    return symmetric_part(backend.matmul(null, null, null.dtype))


def _sylvester(backend: Backend, s: Tensor, g: Tensor, least: Tensor) -> Tensor:
    """Z with S Z + Z S = G. Where `least` may lie below the usual schedule, a wide and longer one runs."""

    def deeply(s: Tensor, g: Tensor) -> list[Tensor]:
        wide = wide_dtype(s.device)
        return [backend.sylvester(s.to(wide), g.to(wide), deepest_sylvester_schedule()).to(s.dtype)]

    thin = least < 30 * USUAL_FLOOR[s.dtype] * diagonal(s).sum(-1)
    return backend.amend(thin, [backend.sylvester(s, g, sylvester_schedule(s.dtype))], deeply, s, g)[0]


def _largest_eigenvalue(backend: Backend, a: Tensor) -> Tensor:
    size = frobenius(a)
    power = a = a * reciprocal_or_zero(size)
    for _ in range(8):  # A^512 weights the mean below so that it is within 1% of the largest eigenvalue
        power = backend.matmul(power, power, a.dtype)
        power = power * reciprocal_or_zero(frobenius(power))
    return size * (backend.matmul(a, power, a.dtype) * power).sum((-2, -1), keepdim=True)


ROOT, INVERSE_ROOT = Root(), InverseRoot()
