"""How a matrix input is factored: where its rank ends, and when it is not semi-definite at all."""

import torch
from torch import Tensor

from ..backends.operands import DIAGONAL_LIFT, Cutoff, Factor
from ..backends.reference import Backend
from ..backends.scaling import frobenius

# A matrix this far, relative to its norm, from symmetric positive semi-definite gives NaN.
INDEFINITE = 1e-4


def noise_level(dtype: torch.dtype, d: int) -> float:
    """Pivots below this share of their diagonal entry are the input's own rounding."""
    return 4e-6 if dtype == torch.float32 else max(d, 48) * 2e-16


def factor_matrix(backend: Backend, a: Tensor, level: float | None = None) -> Factor:
    """A = R^T R up to the detected rank; R is NaN where A is not symmetric positive semi-definite."""
    own = noise_level(a.dtype, a.shape[-1]) if level is None else level
    # Pivots below this would give singular values of R that the polar schedule does not reach.
    largest = 1e-12 if a.dtype == torch.float32 else 1e-20
    cutoff = Cutoff(own, largest / DIAGONAL_LIFT)
    factor = backend.checked_cholesky(a, cutoff, INDEFINITE)
    # Cholesky can magnify a slightly negative eigenvalue d times. A CPU can afford a second opinion.
    if a.is_cpu and backend.spectral_from is not None and (refused := factor.r[..., 0, 0].isnan()).any():
        second = backend.checked_cholesky(_nearest_semidefinite(a[refused].double()), cutoff, INDEFINITE)
        factor.r[refused], factor.pivots[refused] = second
    return factor


def _nearest_semidefinite(a: Tensor) -> Tensor:
    """NaN where that is not near."""
    values, vectors = torch.linalg.eigh(symmetric_part(a.nan_to_num(0, 0, 0)))
    nearest = vectors * values.clamp_min(0)[..., None, :] @ vectors.mT
    return torch.where(frobenius(a - nearest) <= INDEFINITE * frobenius(a), nearest, torch.nan).contiguous()


def takes_spectral_route(backend: Backend, a: Tensor, dtype: torch.dtype, later: float = 1) -> bool:
    """Eigensolvers wait for a GPU and are slow on it, but win on a CPU at large sizes.

    `later` scales the size at which they do, relative to a float32 `sqrtm`. The float64 iteration has more
    steps at half the rate, so it loses sooner.
    """
    if not a.is_cpu or backend.spectral_from is None:
        return False
    return a.shape[-1] >= backend.spectral_from * later * (0.4 if dtype == torch.float64 else 1)


def symmetric_part(a: Tensor) -> Tensor:
    return torch.add(a, a.mT, out=a.new_empty(a.shape)).mul_(0.5)
