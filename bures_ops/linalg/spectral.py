"""The CPU's route for large matrix inputs: a float64 eigendecomposition in place of the iteration."""

import numpy as np
import torch
from torch import Tensor

from ..backends.reference import Backend
from .factor import INDEFINITE, noise_level, symmetric_part

# What the eigensolver itself may add to an eigenvalue, relative to the largest.
SOLVER_NOISE = 8 * torch.finfo(torch.float64).eps


def root(backend: Backend, a: Tensor, inverse: bool, rtol: float) -> list[Tensor]:
    """The root of A, its eigenvectors as rows, and the root's eigenvalues, which are zero past the rank."""
    # The bookkeeping is in NumPy: at d = 64, torch's cost per call would add a third to the solver's.
    with np.errstate(all="ignore"):
        matrix = a.numpy(force=True)
        flat = matrix.reshape(*matrix.shape[:-2], -1)
        peak = np.maximum(flat.max(-1, keepdims=True), -flat.min(-1, keepdims=True), dtype=np.float64)
        unit = matrix / peak[..., None]
        if not (solvable := (peak > 0) & (peak < np.inf)).all():
            unit[~solvable[..., 0]] = 0  # the solver would raise on NaN
        asymmetry = np.zeros_like(peak)
        if not np.array_equal(matrix, matrix.swapaxes(-2, -1)):
            skew = (unit - unit.swapaxes(-2, -1)) / 2
            unit, asymmetry = unit - skew, np.square(skew).sum((-2, -1))[..., None]
        eigenvalues, columns = torch.linalg.eigh(torch.from_numpy(unit).mT)
        values = eigenvalues.numpy()
        misfit = np.square(np.minimum(values, 0)).sum(-1, keepdims=True) + asymmetry
        fits = (misfit <= INDEFINITE**2 * np.square(values).sum(-1, keepdims=True)) & (peak < np.inf)
        cut = rtol * values[..., -1:] if inverse else _noise_floor(values, noise_level(a.dtype, a.shape[-1]))
        roots = np.sqrt(values) * np.sqrt(peak)
        roots = np.where(fits, np.where(values > cut, 1 / roots if inverse else roots, 0), np.nan)
        spectrum = torch.from_numpy(roots.astype(matrix.dtype, order="C"))
    vectors = columns.mT.to(a.dtype).contiguous()
    result = backend.matmul(vectors.mT, vectors * spectrum.unsqueeze(-1), a.dtype)
    return [symmetric_part(result), vectors, spectrum]


def root_gradient(backend: Backend, g: Tensor, vectors: Tensor, spectrum: Tensor, inverse: bool) -> Tensor:
    """The table in `roots`, applied in the eigenbasis."""
    si, sj = spectrum.unsqueeze(-1), spectrum.unsqueeze(-2)
    slope = (si + sj).reciprocal_().nan_to_num_(nan=torch.nan, posinf=0)
    if inverse:
        slope = torch.where((si == 0) | (sj == 0), (si + sj) ** 3, -(si * sj) * slope * (si * sj))
    dtype, columns = g.dtype, vectors.mT
    rotated = backend.matmul(vectors, backend.matmul(g, columns, dtype), dtype).mul_(slope)
    return symmetric_part(backend.matmul(columns, backend.matmul(rotated, vectors, dtype), dtype))


def nuclear_norm(backend: Backend, m: Tensor, allowed_error: float) -> Tensor:
    """|M|_* of one float64 matrix.

    The eigenvalues of M M^T are the quick way, but their roots magnify rounding near zero. Where that
    could exceed `allowed_error`, the singular values are computed as such.
    """
    peak = torch.maximum(m.amax(), -m.amin())
    if not 0 < peak < torch.inf:
        return peak
    rows, columns = (int(m.any(dim).nonzero()[-1]) + 1 for dim in (1, 0))  # the factors' ranks
    m = m[:rows, :columns] / peak
    short = m if m.shape[0] <= m.shape[1] else m.mT
    squares = torch.linalg.eigvalsh(backend.matmul(short, short.mT, m.dtype))
    # Noise takes either sign, so the lowest eigenvalue shows its size. Pivoted factors grade M, which
    # usually keeps it far below the solver's worst case.
    noise = torch.minimum(2 * squares[0].abs(), SOLVER_NOISE * squares[-1])
    squares = squares.clamp_min(0)
    total = squares.sqrt().sum()
    doubt = (squares + noise).sqrt().sum() - total
    return peak * (total if peak * doubt <= allowed_error else torch.linalg.svdvals(m).sum())


def _noise_floor(values: np.ndarray, level: float) -> np.ndarray:
    """Rounding noise reaches about as far above zero as the lowest eigenvalue does below it."""
    largest = values[..., -1:]
    from_rounding = level / 4 * np.sqrt(np.square(values).sum(-1, keepdims=True) / values.shape[-1])
    seen = np.minimum(-2 * values[..., :1], from_rounding)
    typical = level / values.shape[-1] * values.sum(-1, keepdims=True)
    floor: np.ndarray = np.maximum(np.maximum(seen, typical), SOLVER_NOISE * largest)
    return floor
