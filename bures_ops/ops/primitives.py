"""`factor`, `solve`, `polar` and `sylvester`, with derivative rules written in each other.

Whatever is composed of these and plain torch has derivatives of every order and both modes, wherever its
ranks are locally constant. They compute and return float64 where the device has it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Factor, wide_dtype
from ..backends.reference import Backend
from ..linalg.factor import FAINTEST, factor_matrix
from ..linalg.polar import resolved_polar
from ..linalg.route import Spec
from ..linalg.schedule import deepest_sylvester_schedule
from ..linalg.symmetric import identity, symmetric_part
from .checks import leading
from .registration import Derivatives, Operator, Tensors, or_zero

Signature = tuple[list[Spec], list[Spec]]


class Options(NamedTuple):
    backend: str


class PolarOptions(NamedTuple):
    backend: str
    floor: float


def factor(a: Tensor, backend: str = "auto") -> Factor:
    """The pivoted R with R^T R = A, for a float32 or float64 A that is symmetric positive semi-definite."""
    return Factor(*_FACTOR([a], Options(backend)))


def solve(of: Factor, b: Tensor, backend: str = "auto") -> Tensor:
    """A W with R W = B in the rows up to the rank. It is zero outside the pivot rows."""
    r, b = _stacked(of.r, b)
    return _SOLVE([r, of.pivots.expand(r.shape[:-1]), b], Options(backend))[0]


def polar(m: Tensor, backend: str = "auto", floor: float = FAINTEST) -> Tensor:
    """U V^T over the non-zero singular values of M = U S V^T.

    The default suits factors and their products, whose zeros are exact. Where rounding stands in for
    zeros, give a `floor` well above it, as a share of the norm.
    """
    return _POLAR(_stacked(m), PolarOptions(backend, floor))[0]


def sylvester(s: Tensor, g: Tensor, backend: str = "auto") -> Tensor:
    """The Z with S Z + Z S = G, for the symmetric parts of G and of a positive definite S."""
    return _SYLVESTER(_stacked(symmetric_part(s), symmetric_part(g)), Options(backend))[0]


def nuclear_norm(m: Tensor, backend: str = "auto", floor: float = FAINTEST) -> Tensor:
    """The sum of singular values. Its gradient is `polar(m)`, with no term from that one's own derivative."""
    return _OVERLAP([*_stacked(m), polar(m, backend, floor)], Options(backend))[0]


def range_projector(of: Factor, backend: str = "auto") -> Tensor:
    p = polar(of.r, backend)
    return p.mT @ p


def _stacked(*matrices: Tensor) -> list[Tensor]:
    shape = torch.broadcast_shapes(*(t.shape[:-2] for t in matrices))
    return [t.to(wide_dtype(t.device)).expand(*shape, -1, -1) for t in matrices]


def _inverse(of: Factor, backend: str) -> Tensor:
    return solve(of, identity(of.r), backend)


def _upper(x: Tensor) -> Tensor:
    """The upper triangular U with U + U^T = X, for a symmetric X."""
    return x.triu() - x * identity(x) / 2


class _Factor(Operator):
    """With J = solve(R, I), R is J^T A. So dR = J^T dA - U^T R, where U + U^T = J^T dA J."""

    def signature(self, given: Sequence[Spec], wide: torch.dtype, options: Options) -> Signature:
        a = leading(given[0])
        d = a.shape[-1]
        return [a.each(d, d)], [a.each(d, d, dtype=wide), a.each(d, dtype=torch.int32)]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [t.contiguous() for t in factor_matrix(backend, inputs[0])[0]]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Options) -> Derivatives:
        r, j = outputs[0], _inverse(Factor(*outputs), options.backend)
        moved = j.mT @ symmetric_part(or_zero(tangents[0], r)).to(r.dtype)
        return [moved - _upper(moved @ j).mT @ r]

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: Options,
    ) -> Derivatives:
        of, g = Factor(*outputs), or_zero(cotangents[0], outputs[0])
        j = _inverse(of, options.backend)
        z = symmetric_part(j @ (g - _upper(of.r @ g.mT) @ j.mT))
        # No matrix of the same rank lies along the null-null block, and zero there does not depend on pivots.
        null = identity(z) - range_projector(of, options.backend)
        return [(z - null @ z @ null).to(inputs[0].dtype)]


class _Solve(Operator):
    """dW = solve(R, dB - dR W)."""

    def signature(self, given: Sequence[Spec], wide: torch.dtype, options: Options) -> Signature:
        b = leading(given[2])._replace(dtype=wide)
        d = b.shape[-2]
        return [b.each(d, d), b.each(d, dtype=torch.int32), b], [b]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [backend.solve(Factor(*inputs[:2]), inputs[2])]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Options) -> Derivatives:
        (r, pivots, b), (w,) = inputs, outputs
        return [
            solve(Factor(r, pivots), or_zero(tangents[2], b) - or_zero(tangents[0], r) @ w, options.backend)
        ]

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: Options,
    ) -> Derivatives:
        (w,) = outputs
        for_b = _inverse(Factor(*inputs[:2]), options.backend).mT @ or_zero(cotangents[0], w)
        return [-for_b @ w.mT, None, for_b]


class _Polar(Operator):
    """With M = P H and Pi = P^T P: dH = sylvester(H, M^T dM + dM^T M) on the range, and

        dP = (dM Pi - P dH) H^+ + P H^+ P^T dM (I - Pi).

    P is the gradient of the nuclear norm, so this map is a Hessian, and its own adjoint.
    """

    def signature(self, given: Sequence[Spec], wide: torch.dtype, options: PolarOptions) -> Signature:
        m = leading(given[0])._replace(dtype=wide)
        return [m], [m]

    def kernel(self, backend: Backend, inputs: Tensors, options: PolarOptions) -> Tensors:
        (m,) = inputs
        if not 0 < options.floor < 0.5:
            raise ValueError(f"floor must be above 0 and below 0.5, got {options.floor}")
        p = resolved_polar(backend, m, m.any(-1).sum(-1).minimum(m.any(-2).sum(-1)), options.floor)
        # P P^T P is P, less what the iteration made of rounding in the null space.
        if p.shape[-2] < p.shape[-1]:
            return [backend.matmul(backend.matmul(p, p.mT, p.dtype), p, p.dtype)]
        return [backend.matmul(p, backend.matmul(p.mT, p, p.dtype), p.dtype)]

    def jvp(
        self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: PolarOptions
    ) -> Derivatives:
        m, p, dm = inputs[0], outputs[0], or_zero(tangents[0], inputs[0])
        if m.shape[-2] < m.shape[-1]:
            return [self._slope(m.mT, p.mT, dm.mT, options.backend).mT]
        return [self._slope(m, p, dm, options.backend)]

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: PolarOptions,
    ) -> Derivatives:
        return self.jvp(inputs, outputs, cotangents, options)

    def _slope(self, m: Tensor, p: Tensor, dm: Tensor, backend: str) -> Tensor:
        h, projector, turned = symmetric_part(p.mT @ m), p.mT @ p, p.mT @ dm
        null = identity(h) - projector
        filled = h + h.detach().abs().amax((-2, -1), keepdim=True) * (null @ null)
        dh = sylvester(filled, 2 * h @ turned @ projector, backend)
        inverse = sylvester(filled, 2 * projector, backend)
        return (dm @ projector - p @ dh) @ inverse + p @ inverse @ turned @ null


class _Sylvester(Operator):
    """dZ = sylvester(S, dG - dS Z - Z dS), and the map from G to Z is its own adjoint."""

    def signature(self, given: Sequence[Spec], wide: torch.dtype, options: Options) -> Signature:
        s = leading(given[0])
        s = s.each(s.shape[-1], s.shape[-1], dtype=wide)
        return [s, s], [s]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [symmetric_part(backend.sylvester(inputs[0], inputs[1], deepest_sylvester_schedule()))]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Options) -> Derivatives:
        s, (z,) = inputs[0], outputs
        return [sylvester(s, or_zero(tangents[1], z) - 2 * or_zero(tangents[0], z) @ z, options.backend)]

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: Options,
    ) -> Derivatives:
        s, (z,) = inputs[0], outputs
        for_g = sylvester(s, or_zero(cotangents[0], z), options.backend)
        return [-2 * symmetric_part(for_g @ z), for_g]


class _Overlap(Operator):
    """<P, M> for the polar factor P of M. P maximises it, so only M's own change counts."""

    keeps_results = False

    def signature(self, given: Sequence[Spec], wide: torch.dtype, options: Options) -> Signature:
        m = leading(given[0])
        return [m, m], [m.each()]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [(inputs[0] * inputs[1]).sum((-2, -1))]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Options) -> Derivatives:
        return [(inputs[1] * or_zero(tangents[0], inputs[0])).sum((-2, -1))]

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: Options,
    ) -> Derivatives:
        return [None if g is None else g[..., None, None] * inputs[1] for g in cotangents]


_FACTOR = _Factor("factor", ["a"], ["r", "pivots"], [], Options)
_SOLVE = _Solve("solve", ["r", "pivots", "b"], ["w"], [], Options)
_POLAR = _Polar("polar", ["m"], ["p"], [], PolarOptions)
_SYLVESTER = _Sylvester("sylvester", ["s", "g"], ["z"], [], Options)
_OVERLAP = _Overlap("overlap", ["m", "p"], ["value"], [], Options)
