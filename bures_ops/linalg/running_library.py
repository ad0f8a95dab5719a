"""`running.root_trace`'s solver by an eigendecomposition of G. It waits for a GPU."""

import torch
from torch import Tensor

from ..backends.lapack import eigenpairs, times
from ..tolerances import EIGENVECTOR_MISFIT
from .route import Task
from .symmetric import diagonal

# So many of the faintest eigenvectors are checked.
FAINT = 8


def by_eigenvectors(task: Task, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """G is graded, so its least eigenvalues often keep digits. It hands on unless they whiten G."""
    if not task.backend.can_look(g):
        return None
    values, vectors = eigenpairs(g.nan_to_num(0, 0, 0))
    roots = values.sqrt_()
    faint = vectors[..., :FAINT, :] / roots[..., :FAINT, None]
    misfit = times(times(faint, g), vectors.mT).div_(roots[..., None, :])
    diagonal(misfit).sub_(1)
    if not float(torch.linalg.vector_norm(misfit, dim=-1).max()) <= EIGENVECTOR_MISFIT[dtype]:
        return None
    return roots.sum(-1), times(times(w, vectors.mT).div_(roots[..., None, :]), vectors)
