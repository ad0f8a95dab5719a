"""The CPU's route for large matrix inputs: a float64 eigendecomposition in place of the iteration."""

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from .factor import INDEFINITE, noise_level, symmetric_part

# What the eigensolver itself may add to an eigenvalue, relative to the largest.
SOLVER_NOISE = 8 * torch.finfo(torch.float64).eps


def root(backend: Backend, a: Tensor, inverse: bool, rtol: float) -> list[Tensor]:
    """The root of A, its eigenvectors, and the eigenvalues of the root, which are zero past the rank."""
    peak = a.abs().amax((-2, -1), keepdim=True).double()
    # The solver raises on NaN. Such an entry is solved as zero, and its `peak` turns the result to NaN.
    unit = (a * reciprocal_or_zero(peak)).nan_to_num_(0, 0, 0)
    symmetric = symmetric_part(unit)
    values, vectors = torch.linalg.eigh(symmetric)
    misfit = values.clamp_max(0).square().sum(-1) + torch.linalg.matrix_norm(unit - symmetric).square()
    fits = (misfit <= INDEFINITE**2 * values.square().sum(-1))[..., None] & peak[..., 0].isfinite()
    cut = rtol * values[..., -1:] if inverse else _noise_floor(values, noise_level(a.dtype, a.shape[-1]))
    roots = values.sqrt() * peak[..., 0].sqrt()
    spectrum = torch.where(values > cut, roots.reciprocal() if inverse else roots, 0)
    spectrum, vectors = torch.where(fits, spectrum, torch.nan).to(a.dtype), vectors.to(a.dtype).contiguous()
    result = backend.matmul(vectors * spectrum[..., None, :], vectors.mT, a.dtype)
    return [symmetric_part(result), vectors, spectrum]


def root_gradient(backend: Backend, g: Tensor, vectors: Tensor, spectrum: Tensor, inverse: bool) -> Tensor:
    """The table in `roots`, applied in the eigenbasis."""
    si, sj = spectrum[..., :, None], spectrum[..., None, :]
    slope = reciprocal_or_zero(si + sj)
    if inverse:
        slope = torch.where((si == 0) | (sj == 0), (si + sj) ** 3, -(si * sj) * slope * (si * sj))
    rotated = backend.matmul(vectors.mT, backend.matmul(g, vectors, g.dtype), g.dtype)
    return symmetric_part(
        backend.matmul(vectors, backend.matmul(rotated * slope, vectors.mT, g.dtype), g.dtype)
    )


def nuclear_norm(backend: Backend, m: Tensor, allowed_error: float) -> Tensor:
    """|M|_* of one float64 matrix.

    The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero. Where that
    could exceed `allowed_error`, the singular values are computed as such.
    """
    peak = m.abs().amax()
    if not 0 < peak < torch.inf:
        return peak
    nonzero = m != 0
    m = m[nonzero.any(1)][:, nonzero.any(0)] / peak
    short = m if m.shape[0] <= m.shape[1] else m.mT
    squares = torch.linalg.eigvalsh(backend.matmul(short, short.mT, m.dtype)).clamp_min(0)
    total = squares.sqrt().sum()
    doubt = (squares + SOLVER_NOISE / 4 * squares[-1]).sqrt().sum() - total
    return peak * (total if peak * doubt <= allowed_error else torch.linalg.svdvals(m).sum())


def _noise_floor(values: Tensor, level: float) -> Tensor:
    """Noise reaches about as far above zero as the lowest eigenvalue does below it."""
    largest = values[..., -1:]
    seen = torch.minimum(-2 * values[..., :1], level * largest)
    return torch.maximum(torch.maximum(seen, level * values.mean(-1, keepdim=True)), SOLVER_NOISE * largest)
