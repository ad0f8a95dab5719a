"""`factor`, `solve`, `polar` and `sylvester`, with derivative rules written in each other.

Whatever is composed of these and plain torch has derivatives of every order and both modes, wherever its
ranks are locally constant. They compute and return float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.formulas import inner
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..backends.schedule import deepest_sylvester_schedule
from ..geometry.turns import measured
from ..linalg.covariance import Factored
from ..linalg.factor import factor_matrix
from ..linalg.route import Spec
from ..linalg.symmetric import identity, product, symmetric_part
from ..tolerances import F32, F64, FAINTEST
from .checks import leading
from .registration import Derivatives, Operator, Saved, Signature, Tensors, or_zero


class Options(NamedTuple):
    backend: str


class PolarOptions(NamedTuple):
    backend: str
    floor: float


class Rounding(NamedTuple):
    backend: str
    is_double: bool  # whether the caller's input was

    @property
    def dtype(self) -> torch.dtype:
        return F64 if self.is_double else F32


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
    return overlap(_stacked(m)[0], polar(m, backend, floor), backend)


def measured_polar(x: Factor, y: Factor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor]:
    """M = X Y^T, and its polar factor at the rank that it has for input of `dtype`."""
    m = x.r @ y.r.mT
    fields = [t.detach().expand(m.shape[: t.dim()]) for t in (*x, *y)]
    return m, _MEASURED([m, *fields], Rounding(backend, dtype == F64))[0]


def overlap(m: Tensor, p: Tensor, backend: str) -> Tensor:
    """<P, M> for the polar factor P of M."""
    return _OVERLAP([m, p], Options(backend))[0]


def range_projector(of: Factor, backend: str = "auto") -> Tensor:
    p = polar(of.r, backend)
    return p.mT @ p


def _stacked(*matrices: Tensor) -> list[Tensor]:
    shape = torch.broadcast_shapes(*(t.shape[:-2] for t in matrices))
    return [t.double().expand(*shape, -1, -1) for t in matrices]


def _inverse(of: Factor, backend: str) -> Tensor:
    return solve(of, identity(of.r), backend)


def _upper(x: Tensor) -> Tensor:
    """The upper triangular U with U + U^T = X, for a symmetric X."""
    return x.triu() - x * identity(x) / 2


class _Factor(Operator):
    """With J = solve(R, I), R is J^T A. So dR = J^T dA - U^T R, where U + U^T = J^T dA J."""

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        a = leading(given[0])
        d = a.shape[-1]
        return [a.each(d, d)], [a.each(d, d, dtype=F64), a.each(d, dtype=torch.int32)]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [t.contiguous() for t in factor_matrix(backend, inputs[0])[0]]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        r, j = saved.outputs[0], _inverse(Factor(*saved.outputs), saved.options.backend)
        moved = j.mT @ symmetric_part(or_zero(tangents[0], r)).to(r.dtype)
        return [moved - _upper(moved @ j).mT @ r]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        of, g = Factor(*saved.outputs), or_zero(cotangents[0], saved.outputs[0])
        j = _inverse(of, saved.options.backend)
        z = symmetric_part(j @ (g - _upper(of.r @ g.mT) @ j.mT))
        # No matrix of the same rank lies along the null-null block, and zero there does not depend on pivots.
        null = identity(z) - range_projector(of, saved.options.backend)
        return [(z - null @ z @ null).to(saved.inputs[0].dtype)]


class _Solve(Operator):
    """dW = solve(R, dB - dR W)."""

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        b = leading(given[2])._replace(dtype=F64)
        d = b.shape[-2]
        return [b.each(d, d), b.each(d, dtype=torch.int32), b], [b]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [backend.solve(Factor(*inputs[:2]), inputs[2])]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        (r, pivots, b), (w,) = saved.inputs, saved.outputs
        return [
            solve(
                Factor(r, pivots),
                or_zero(tangents[2], b) - or_zero(tangents[0], r) @ w,
                saved.options.backend,
            )
        ]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        (w,) = saved.outputs
        for_b = _inverse(Factor(*saved.inputs[:2]), saved.options.backend).mT @ or_zero(cotangents[0], w)
        return [-for_b @ w.mT, None, for_b]


class _Polar(Operator):
    """With M = P H and Pi = P^T P: dH = sylvester(H, M^T dM + dM^T M) on the range, and

        dP = (dM Pi - P dH) H^+ + P H^+ P^T dM (I - Pi).

    P is the gradient of the nuclear norm, so this map is a Hessian, and its own adjoint.
    """

    def signature(self, given: Sequence[Spec], options: PolarOptions) -> Signature:
        m = leading(given[0])._replace(dtype=F64)
        return [m], [m]

    def kernel(self, backend: Backend, inputs: Tensors, options: PolarOptions) -> Tensors:
        (m,) = inputs
        if not 0 < options.floor < 0.5:
            raise ValueError(f"floor must be above 0 and below 0.5, got {options.floor}")
        p = backend.resolved_polar(m, m.any(-1).sum(-1).minimum(m.any(-2).sum(-1)), options.floor)
        # P P^T P is P, less what the iteration made of rounding in the null space.
        is_wide = p.shape[-2] < p.shape[-1]
        return [product(backend, p, p.mT, p) if is_wide else product(backend, p, product(backend, p.mT, p))]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        m, p, dm = saved.inputs[0], saved.outputs[0], or_zero(tangents[0], saved.inputs[0])
        if m.shape[-2] < m.shape[-1]:
            return [self._slope(m.mT, p.mT, dm.mT, saved.options.backend).mT]
        return [self._slope(m, p, dm, saved.options.backend)]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        return self.jvp(saved, cotangents)

    def _slope(self, m: Tensor, p: Tensor, dm: Tensor, backend: str) -> Tensor:
        h, projector, turned = symmetric_part(p.mT @ m), p.mT @ p, p.mT @ dm
        null = identity(h) - projector
        filled = h + h.detach().abs().amax((-2, -1), keepdim=True) * (null @ null)
        dh = sylvester(filled, 2 * h @ turned @ projector, backend)
        inverse = sylvester(filled, 2 * projector, backend)
        return (dm @ projector - p @ dh) @ inverse + p @ inverse @ turned @ null


class _Measured(_Polar):
    """The factors only tell M's zeros from its rounding."""

    waits = True

    def signature(self, given: Sequence[Spec], options: Any) -> Signature:
        d = leading(given[0]).shape[-1]
        m, pivots = given[0].wide(d, d), given[0].each(d, dtype=torch.int32)
        return [m, m, pivots, m, pivots], [m]

    def kernel(self, backend: Backend, inputs: Tensors, options: Any) -> Tensors:
        x, y = (Factored.of(r, Factor(r, pivots)).factor for r, pivots in (inputs[1:3], inputs[3:]))
        return measured(backend, x, y, options.dtype)[:1]


class _Sylvester(Operator):
    """dZ = sylvester(S, dG - dS Z - Z dS), and the map from G to Z is its own adjoint."""

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        s = leading(given[0])
        s = s.each(s.shape[-1], s.shape[-1], dtype=F64)
        return [s, s], [s]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [symmetric_part(backend.sylvester(inputs[0], inputs[1], deepest_sylvester_schedule()))]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        s, (z,) = saved.inputs[0], saved.outputs
        return [
            sylvester(s, or_zero(tangents[1], z) - 2 * or_zero(tangents[0], z) @ z, saved.options.backend)
        ]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        s, (z,) = saved.inputs[0], saved.outputs
        for_g = sylvester(s, or_zero(cotangents[0], z), saved.options.backend)
        return [-2 * symmetric_part(for_g @ z), for_g]


class _Overlap(Operator):
    """<P, M> for the polar factor P of M. P maximises it, so only M's own change counts."""

    keeps_results = False

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        m = leading(given[0])
        return [m, m], [m.each()]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [inner(*inputs)]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        return [inner(saved.inputs[1], or_zero(tangents[0], saved.inputs[0]))]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        return [None if g is None else g[..., None, None] * saved.inputs[1] for g in cotangents]


_FACTOR = _Factor("factor", ["a"], ["r", "pivots"], [], Options)
_SOLVE = _Solve("solve", ["r", "pivots", "b"], ["w"], [], Options)
_POLAR = _Polar("polar", ["m"], ["p"], [], PolarOptions)
_MEASURED = _Measured("measured", ["m", "x", "x_pivots", "y", "y_pivots"], ["p"], [], Rounding)
_SYLVESTER = _Sylvester("sylvester", ["s", "g"], ["z"], [], Options)
_OVERLAP = _Overlap("overlap", ["m", "p"], ["value"], [], Options)
