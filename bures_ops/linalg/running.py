"""Tr G^(1/2) and W G^(-1/2), for the G of the Fréchet loss and some rows W in its range."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .. import tolerances
from ..backends.formulas import inner, reciprocal_or_zero
from ..backends.operands import Factor
from ..tolerances import F64, FAINTEST, Cutoff, measuring
from .route import Task
from .symmetric import diagonal, product

PROBES = 8
# With fewer rows than this short of G's size, the whole root is the quicker way to them.
ROWS_SHORT_BY = 96


def by_inverse_root(task: Task, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """From F = G^(-1/2) for G with its diagonal raised, unless a few probes find fault with that.

    A few rows meet F in the reduced basis, and F itself is formed only if the value needs it.
    """
    backend: Any = task.backend
    variances, lift = diagonal(g).clone(), tolerances.RUNNING_LIFT[dtype]
    diagonal(g).mul_(1 + lift)
    reduced, lifted_trace = backend.reduce(g, tolerances.RUNNING_LEAST)
    diagonal(g).copy_(variances)
    if math.isnan(lifted_trace):
        return None
    noise, times_f = _noise(len(g)), functools.partial(backend.inverse_root, reduced, dtype)
    if on_rows := len(w) <= len(g) - ROWS_SHORT_BY:
        # Tr G F is the lifted trace less lift Tr diag(G) F, which is small enough to sample for a sound G.
        sampled = noise * variances.sqrt()
        rows = times_f(torch.cat([w, sampled, noise]))
        turned, sample, thin = rows.split([len(w), PROBES, PROBES])
        surplus = lift * inner(sample, sampled) / PROBES
        on_rows = surplus <= tolerances.VALUE_ERROR[dtype] * lifted_trace / 2
    if on_rows:
        value = lifted_trace - surplus
    else:
        f = backend.inverse_root(reduced, dtype)
        times_f = functools.partial(backend.matmul, b=f, dtype=F64)
        value, turned, thin = torch.dot(g.flatten(), f.flatten()), times_f(w), times_f(noise)
    # F G F - I is symmetric, so its rows for the noise also show what it does to the batch's.
    misfit = times_f(product(backend, thin, g).addcmul_(thin, variances, value=lift)).sub_(noise)
    on_batch = product(backend, turned, misfit.mT).norm() / turned.norm().clamp_min(FAINTEST)
    along, anywhere = (limit * PROBES**0.5 for limit in tolerances.RUNNING_MISFIT[dtype])
    return (value, turned) if on_batch <= along and misfit.norm() <= anywhere else None


@functools.lru_cache(maxsize=8)
def _noise(size: int) -> Tensor:
    return torch.randn(PROBES, size, dtype=F64, device="cpu", generator=torch.Generator().manual_seed(0))


def by_polar_factor(task: Task, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With G = L^T L, W = Q L and P the polar factor of L, they are <P, L> and Q P."""
    backend, size = task.backend, diagonal(g).sum(-1).sqrt()
    factor = backend.cholesky(g, Cutoff(tolerances.cuts(F64, g.shape[-1], None)[1], FAINTEST**2))
    unit = factor.r * reciprocal_or_zero(size)[..., None, None]
    polar = backend.turn(unit, factor.rank, measuring(dtype), True)
    return size * polar.overlap, product(backend, _coordinates(w, factor), polar.p)


def _coordinates(rows: Tensor, factor: Factor) -> Tensor:
    """The Q with Q R = rows, for rows in the range of R. It is zero past the rank."""
    live, order = factor.pivots >= 0, factor.pivots.clamp_min(0).long()[..., None, :]
    triangle, picked = (t.gather(-1, order.expand_as(t)).mul_(live[..., None, :]) for t in (factor.r, rows))
    diagonal(triangle).add_(~live)
    solved: Tensor = torch.linalg.solve_triangular(triangle, picked, upper=True, left=False)
    return solved.contiguous()
