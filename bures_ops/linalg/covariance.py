"""The squared Bures distance between covariance matrices, and its gradient.

With A = Ra^T Ra, B = Rb^T Rb and P the polar factor of M = Ra Rb^T, the distance is
|Ra|^2 + |Rb|^2 - 2 <P, M>, and its gradient for Ra is 2 (Ra - P Rb). A symmetric gradient Z for A must
give the same through 2 Ra Z, which fixes W = Pi Z = Ra^+ (Ra - P Rb), where Pi projects on the range of A.
With the null-null block zero, Z = W + W^T - W Pi.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.reference import Backend
from . import spectral
from .factor import factor_matrix, symmetric_part, takes_spectral_route
from .schedule import polar_schedule

# The distance needs one iteration where a root and its gradient need two, the second a long one.
SPECTRAL_LATER = 8


def forward(backend: Backend, a: Tensor, b: Tensor) -> list[Tensor]:
    """The distance, then both factors and `from_factors`' second result. Leading dimensions broadcast."""
    factor_a, factor_b = factor_matrix(backend, a), factor_matrix(backend, b)
    value, core = from_factors(backend, factor_a.r, factor_b.r, a.dtype)
    return [value, *factor_a, *factor_b, core]


def from_factors(backend: Backend, ra: Tensor, rb: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The distance and P. The spectral route needs no P for the value, and returns M in its place."""
    traces = ra.square().sum((-2, -1)) + rb.square().sum((-2, -1))
    if takes_spectral_route(backend, ra, dtype, SPECTRAL_LATER):
        m = _broadcast_matmul(backend, ra, rb, ra.dtype, transpose=True)
        share = 2e-8 if dtype == torch.float64 else 1e-6
        pairs = zip(m.reshape(-1, *m.shape[-2:]), traces.flatten().tolist(), strict=True)
        nuclear = torch.stack([spectral.nuclear_norm(backend, one, share * trace) for one, trace in pairs])
        nuclear, core = nuclear.view(traces.shape), m.to(dtype)
    else:
        m = _broadcast_matmul(backend, ra.to(dtype), rb.to(dtype), dtype, transpose=True)
        core = backend.polar(m, polar_schedule(dtype, m.shape[-1]))
        nuclear = (core * m).sum((-2, -1), dtype=traces.dtype)
    return (traces - 2 * nuclear).clamp_min(0).to(dtype), core


def backward(
    backend: Backend, upstream: Tensor, saved: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor]:
    ra, pivots_a, rb, pivots_b, p = saved
    if takes_spectral_route(backend, ra, p.dtype, SPECTRAL_LATER):
        p = backend.polar(p, polar_schedule(p.dtype, p.shape[-1]))
    sides = ((Factor(ra, pivots_a), rb, p), (Factor(rb, pivots_b), ra, p.mT))
    return [_gradient(backend, upstream, *side) for side, needed in zip(sides, needs, strict=True) if needed]


def _gradient(backend: Backend, upstream: Tensor, own: Factor, other_r: Tensor, p: Tensor) -> Tensor:
    dtype, wide = p.dtype, own.r.dtype
    aligned = _broadcast_matmul(backend, p, other_r.to(dtype), dtype, transpose=False)
    # Summing over the pairs first leaves one solve per matrix.
    residual = (upstream[..., None, None] * (own.r - aligned)).sum_to_size(own.r.shape)
    w = backend.solve(own, residual.contiguous())
    if not (w.is_cpu and bool((own.pivots >= 0).all())):  # only a CPU can look at the rank for free
        basis = backend.polar(own.r, polar_schedule(wide, w.shape[-1]))
        projector = backend.matmul(basis.mT, basis, wide)
        w = backend.matmul(projector, w, wide)
        w = 2 * w - backend.matmul(w, projector, wide)
    return symmetric_part(w).to(dtype)


def _broadcast_matmul(backend: Backend, a: Tensor, b: Tensor, dtype: torch.dtype, transpose: bool) -> Tensor:
    a, b = (t.contiguous() for t in torch.broadcast_tensors(a, b))
    return backend.matmul(a, b.mT if transpose else b, dtype)
