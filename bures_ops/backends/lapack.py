"""torch's own float64 products, Cholesky and eigensolver, which are LAPACK's on a CPU and cuSOLVER's on a card.

A symmetric argument is read in its upper triangle only.
"""

import torch
from torch import Tensor

from .interruptible import interruptible

# cuSOLVER refuses stacks of about twice as many.
MOST_DECOMPOSED = 16384
# From this many rows on, a product that is symmetric or has a triangular factor is cut into so many panels.
PANELS_FROM, PANELS = 256, 4


def times(a: Tensor, b: Tensor) -> Tensor:
    return interruptible(torch.matmul, a.numel() * b.shape[-1] // 8, a, b)


def less_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total` - A B. It may overwrite `total`."""
    if total.dim() > 2 or total.is_inference():
        return total.sub_(times(a, b))
    return interruptible(lambda a, b: total.addmm_(a, b, alpha=-1), a.numel() * b.shape[-1] // 8, a, b)


def upper_gram(m: Tensor) -> Tensor:
    """M M^T, of which only the upper triangle is sure to be there."""
    k = m.shape[-2]
    if k < PANELS_FROM:
        return times(m, m.mT)
    g = m.new_zeros(*m.shape[:-1], k)
    for top, end in _panels(k):
        _times_into(g[..., top:end, top:], m[..., top:end, :], m[..., top:, :].mT)
    return g


def triangle_times(r: Tensor, b: Tensor) -> Tensor:
    """R B for an upper triangular R."""
    if r.shape[-2] < PANELS_FROM:
        return times(r, b)
    out = b.new_empty(b.shape)
    for top, end in _panels(r.shape[-2]):
        _times_into(out[..., top:end, :], r[..., top:end, top:], b[..., top:, :])
    return out


def _panels(rows: int) -> list[tuple[int, int]]:
    return [(rows * i // PANELS, rows * (i + 1) // PANELS) for i in range(PANELS)]


def _times_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    if out.dim() == 2 and not out.is_inference():  # the thread of a long call is outside inference mode
        interruptible(lambda a, b: torch.mm(a, b, out=out), a.numel() * b.shape[-1] // 8, a, b)
    else:
        out.copy_(times(a, b))


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The upper triangular R with R^T R = A, and whether there is one."""
    lower, failure = interruptible(torch.linalg.cholesky_ex, a.numel() * a.shape[-1] // 8, a.mT)
    return lower.mT, failure == 0


def stays_definite(a: Tensor, margin: float | Tensor) -> Tensor:
    """Whether A is definite when its variances are lowered by a share."""
    lowered = a.clone()
    lowered.diagonal(dim1=-2, dim2=-1).mul_(1 - margin)
    return cholesky(lowered)[1]


def back_substituted(r: Tensor, b: Tensor) -> Tensor:
    """R^-1 B for an upper triangular R."""

    def solve(r: Tensor, b: Tensor) -> Tensor:
        found: Tensor = torch.linalg.solve_triangular(r, b, upper=True)
        return found

    return interruptible(solve, r.shape[-1] * b.numel() // 8, r, b)


def eigenpairs(a: Tensor, with_vectors: bool = True) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues of a finite A, and the eigenvectors as rows, which are empty if not wanted."""
    d = a.shape[-1]
    if not a.is_cpu and a.numel() > MOST_DECOMPOSED * d * d:
        parts = [eigenpairs(part, with_vectors) for part in a.flatten(0, -3).split(MOST_DECOMPOSED)]
        values, vectors = (torch.cat(each).unflatten(0, a.shape[:-2]) for each in zip(*parts, strict=True))
        return values, vectors
    if not with_vectors:
        return interruptible(torch.linalg.eigvalsh, a.numel() * d, a.mT), a[..., :0]
    values, columns = interruptible(torch.linalg.eigh, a.numel() * d, a.mT)
    return values, columns.mT
