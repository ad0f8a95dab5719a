"""The root of the Fréchet loss's G by an eigendecomposition. It waits for a GPU."""

import torch
from torch import Tensor

from ..backends.lapack import cholesky, eigenpairs, less_product, times
from ..tolerances import EIGENVECTOR_MISFIT, FAINT_EIGENVALUE
from .route import Task

# So many of the faintest eigenvectors are checked.
PROBES = 8


def by_eigenvectors(task: Task, g: Tensor, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """It hands on unless the eigenvectors whiten G."""

    def if_whitened() -> tuple[Tensor, Tensor] | None:
        roots = values.sqrt()
        whitening = vectors / roots[:, None]
        misfit = times(times(whitening[:PROBES], g), whitening.mT)
        misfit.diagonal().sub_(1)
        if not float(torch.linalg.vector_norm(misfit)) <= EIGENVECTOR_MISFIT[dtype]:
            return None
        return roots.sum(), times(times(w, whitening.mT), vectors)

    if not task.backend.can_look(g):
        return None
    values, vectors = eigenpairs(g.nan_to_num(0, 0, 0))
    if (found := if_whitened()) is not None or not cholesky(g)[1]:
        return found
    # G is graded, so its part in the faint directions has digits that the eigensolver lost beside the others.
    count = int((values < FAINT_EIGENVALUE * values[-1]).sum())
    faint, strong = vectors[:count], vectors[count:]
    faint = less_product(faint.clone(), times(times(faint, g), strong.mT).div_(values[count:]), strong)
    values[:count], turn = eigenpairs(times(times(faint, g), faint.mT).nan_to_num_(0, 0, 0))
    vectors[:count] = times(turn, faint)
    return if_whitened()
