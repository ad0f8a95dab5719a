"""The root of the Fréchet loss's G by an eigendecomposition. It waits for a GPU."""

import torch
from torch import Tensor

from ..backends.lapack import eigenpairs, times
from ..tolerances import EIGENVECTOR_MISFIT
from .route import Task

# So many of the faintest eigenvectors are checked.
FAINT = 8


def by_eigenvectors(task: Task, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """G is graded, so its least eigenvalues often keep digits. It hands on unless they whiten G."""
    if not task.backend.can_look(g):
        return None
    values, vectors = eigenpairs(g.nan_to_num(0, 0, 0))
    roots = values.sqrt_()
    whitening = vectors / roots[:, None]
    misfit = times(times(whitening[:FAINT], g), whitening.mT)
    misfit.diagonal().sub_(1)
    if not float(torch.linalg.vector_norm(misfit)) <= EIGENVECTOR_MISFIT[dtype]:
        return None
    return roots.sum(), times(times(w, whitening.mT), vectors)
