"""The square root and the pseudo-inverse root by Newton-Schulz, and their gradients.

With A = R^T R and P the polar factor of R, the root is S = P^T R and Pi = P^T P projects on its range.
Differentiating S S = A gives S dS + dS S = dA, an equation that is its own adjoint. In an eigenbasis, with
s the eigenvalues of S, the gradient is G[i, j] times

                   range-range                range-null    null-null
    root           1 / (si + sj)              1 / si        0
    inverse root   -1 / (si sj (si + sj))     1 / si^3      0
"""

import math

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..backends.reference import Backend
from ..backends.scaling import frobenius, reciprocal_or_zero
from . import spectral
from .factor import factor_matrix, noise_level, symmetric_part, takes_spectral_route
from .schedule import polar_schedule, sylvester_schedule

# The smallest cut-off whose square root the float64 schedule can still tell from zero.
SMALLEST_RTOL = 1e-18


def forward(backend: Backend, a: Tensor, inverse: bool, rtol: float | None) -> list[Tensor]:
    """The root, then a (d, d) and a (d,) tensor for `backward`: Pi and its diagonal, or the eigenpairs."""
    level = noise_level(a.dtype, a.shape[-1])
    rtol = level if rtol is None else max(rtol, SMALLEST_RTOL)
    if _is_spectral(backend, a, inverse):
        return spectral.root(backend, a, inverse, rtol)
    if inverse:
        root, projector = _inverse_root(backend, a, rtol, level)
    else:
        root, p = _root(backend, factor_matrix(backend, a).r.to(a.dtype))
        projector = backend.matmul(p.mT, p, a.dtype)
    diagonal = projector.diagonal(dim1=-2, dim2=-1).clone(memory_format=torch.contiguous_format)
    return [t.to(a.dtype) for t in (root, projector, diagonal)]


def backward(backend: Backend, upstream: Tensor, saved: list[Tensor], inverse: bool) -> Tensor:
    root, projector, diagonal = saved
    if _is_spectral(backend, root, inverse):
        return spectral.root_gradient(backend, upstream, saved[1], saved[2], inverse)
    g, dtype = symmetric_part(upstream), root.dtype
    if inverse:
        # -1 / (si sj (si + sj)) = -(yi yj)^2 / (yi + yj) with y = 1 / s. Unit norm keeps y^4 in range.
        size = frobenius(root)
        root = root * reciprocal_or_zero(size)
        square = symmetric_part(backend.matmul(root, root, dtype))
        inside = -_sandwich(backend, square, g)
    else:
        inside = g
    # Only a CPU can look at the rank for free.
    if root.is_cpu and bool((diagonal.sum(-1) > root.shape[-1] - 0.5).all()):
        z = backend.sylvester(root, inside, sylvester_schedule(dtype))
    else:
        slope = backend.matmul(square, root, dtype) if inverse else _pseudo_inverse(backend, root, projector)
        across = backend.matmul(slope, g - backend.matmul(g, projector, dtype), dtype)
        z = _solve_on_range(backend, root, inside, projector) + across + across.mT
    return (z * size * size * size if inverse else z).contiguous()


def _is_spectral(backend: Backend, a: Tensor, inverse: bool) -> bool:
    return takes_spectral_route(backend, a, a.dtype, later=0.1 if inverse else 1)


def _root(backend: Backend, r: Tensor) -> tuple[Tensor, Tensor]:
    p = _polar(backend, r)
    return symmetric_part(backend.matmul(p.mT, r, r.dtype)), p


def _inverse_root(backend: Backend, a: Tensor, rtol: float, level: float) -> tuple[Tensor, Tensor]:
    wide = a.to(wide_dtype(a.device))
    if a.dtype != wide.dtype and rtol >= level:
        # A truncated factor would move the input's rounding into the small eigenvalues, so A is cut first.
        nan_if_indefinite = 0 * factor_matrix(backend, a).r[..., :1, :1]
        projector = _projector_above(backend, symmetric_part(wide), rtol)
        r = factor_matrix(backend, _sandwich(backend, projector, wide)).r + nan_if_indefinite
        root, projector = _root(backend, r.to(a.dtype))[0], projector.to(a.dtype)
    else:  # so small a cut-off shows only after the root has halved its exponent
        root = _root(backend, factor_matrix(backend, wide, min(level, rtol)).r)[0]
        projector = _projector_above(backend, root, math.sqrt(rtol))
        root = _sandwich(backend, projector, root)
    return _pseudo_inverse(backend, root, projector), projector


def _polar(backend: Backend, m: Tensor) -> Tensor:
    return backend.polar(m, polar_schedule(m.dtype, m.shape[-1]))


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _sandwich(backend: Backend, outer: Tensor, inner: Tensor) -> Tensor:
    return symmetric_part(backend.matmul(outer, backend.matmul(inner, outer, outer.dtype), outer.dtype))


def _solve_on_range(backend: Backend, s: Tensor, g: Tensor, projector: Tensor) -> Tensor:
    """Z = Pi Z Pi with S Z + Z S = Pi G Pi. Filling the null space of S makes the equation regular."""
    filled = s + frobenius(s) / s.shape[-1] * (_identity(s) - symmetric_part(projector))
    return _sandwich(backend, projector, backend.sylvester(filled, g, sylvester_schedule(s.dtype)))


def _pseudo_inverse(backend: Backend, s: Tensor, projector: Tensor) -> Tensor:
    return _solve_on_range(backend, s, 2 * symmetric_part(projector), projector)


def _projector_above(backend: Backend, s: Tensor, share: float) -> Tensor:
    """The projector on the eigenvalues of S above `share` of the largest: (I + sign(S - t I)) / 2."""
    power = s = s * reciprocal_or_zero(frobenius(s))
    for _ in range(8):  # S^512 weights the mean below so that it is within 1% of the largest eigenvalue
        power = backend.matmul(power, power, s.dtype)
        power = power * reciprocal_or_zero(frobenius(power))
    largest = (backend.matmul(s, power, s.dtype) * power).sum((-2, -1), keepdim=True)
    threshold = torch.where(largest == 0, 1, share * largest)
    return symmetric_part(_polar(backend, s - threshold * _identity(s)) + _identity(s)) / 2
