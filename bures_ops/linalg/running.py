"""Tr G^(1/2) for G = past + W^T W and W = Z R^T, and its gradient W G^(-1/2) R for the new rows Z.

For a covariance C and a fixed R^T R, that trace of G = R C R^T is their Bures distance's cross term. Held in
this basis, a moving average takes a batch as a low-rank update, and only the root costs d^3 operations.
"""

import functools

import torch
from torch import Tensor

from ..backends.operands import Cutoff, Factor
from ..backends.plans import Problem, RootTerms
from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from . import gap
from .aims import measuring
from .factor import FAINTEST, noise_level, rank_rule
from .polar import resolved_polar
from .symmetric import diagonal

F32, F64 = torch.float32, torch.float64
# By the features' dtype: the share by which G's diagonal is raised, so that G is definite at any rank,
LIFT = {F32: 1e-12, F64: 2e-14}
# and how far F G F may be from I for an inverse root F: along the rows of W F, and in the Frobenius norm. The
# second is mostly rounding in G's null space, which costs the gradient only float64's last digits.
MISFIT = {F32: (1e-3, 0.5), F64: (1e-4, 5e-4)}
# A pivoted R grades G, whose small eigenvalues then usually keep digits. They are sought down to 4^-50.
DEEPEST, PROBES = 50, 8


def root_trace(
    backend: Backend, rows: Tensor, past: Tensor, r: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The trace, its gradient and G. All are wide, and as accurate as features of `dtype` need."""
    wide = rows.dtype
    w = backend.matmul(rows, r.mT, wide)
    g = backend.matmul(w.mT, w, wide).add_(past)
    found = _by_inverse_root(backend, g, w, dtype) if backend.is_rational and g.dim() == 2 else None
    value, turned = found or _by_factor(backend, g, w, dtype)
    return value, backend.matmul(turned, r, wide), g


def _by_inverse_root(
    backend: Backend, g: Tensor, w: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """Tr G^(1/2) and W G^(-1/2) from the backend's shortcut, taken beyond its own limits and then checked."""
    rule, terms = rank_rule(F64, len(g))._replace(margin=0), RootTerms(True, 0, 1, 0, DEEPEST)
    plan = backend.plan(Problem("roots", (tuple(g.shape),), F64, rule, root=terms))
    if plan is None:
        return None
    variances, f = diagonal(g).clone(), torch.empty_like(g)
    diagonal(g).mul_(1 + LIFT[dtype])
    is_refused = plan.forward([g], f, g.new_empty(0))
    diagonal(g).copy_(variances)
    if is_refused:
        return None
    turned = backend.matmul(w, f, F64)
    used = backend.matmul(_noise(len(w)), turned, F64)
    probes = torch.cat([used, _noise(len(g))])
    thin = backend.matmul(probes, f, F64)
    spread = backend.matmul(thin, g, F64).addcmul_(thin, variances, value=LIFT[dtype])
    on_used, on_any = (backend.matmul(spread, f, F64) - probes).view(2, -1).norm(dim=1).tolist()
    if not (on_used <= MISFIT[dtype][0] * used.norm() and on_any <= MISFIT[dtype][1] * PROBES**0.5):
        return None
    return torch.dot(g.flatten(), f.flatten()), turned


@functools.lru_cache(maxsize=8)
def _noise(size: int) -> Tensor:
    return torch.randn(PROBES, size, dtype=F64, device="cpu", generator=torch.Generator().manual_seed(0))


def _by_factor(backend: Backend, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With G = L^T L, W = Q L and P the polar factor of L, they are <P, L> and Q P."""
    wide = g.dtype
    factor = backend.cholesky(g, Cutoff(max(noise_level(wide, g.shape[-1]), 1e-13), FAINTEST**2))
    size = diagonal(g).sum(-1).sqrt()
    unit = factor.r * reciprocal_or_zero(size)[..., None, None]
    if backend.is_rational:
        p, overlap = backend.turn(unit, int(factor.rank.max()), measuring(dtype, FAINTEST), True)
    else:
        overlap = gap.overlap(p := resolved_polar(backend, unit, factor.rank, FAINTEST), unit)
    return size * overlap, backend.matmul(_coordinates(w, factor), p, wide)


def _coordinates(rows: Tensor, factor: Factor) -> Tensor:
    """The Q with Q R = rows, for rows in the range of R. It is zero past the rank."""
    live, order = factor.pivots >= 0, factor.pivots.clamp_min(0).long()[..., None, :]
    triangle, picked = (t.gather(-1, order.expand_as(t)).mul_(live[..., None, :]) for t in (factor.r, rows))
    diagonal(triangle).add_(~live)
    solved: Tensor = torch.linalg.solve_triangular(triangle, picked, upper=True, left=False)
    return solved.contiguous()
