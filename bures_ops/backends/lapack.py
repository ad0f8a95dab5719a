"""torch's own float64 products, Cholesky and eigensolver: LAPACK's on a CPU and cuSOLVER's on a card.

A symmetric argument is read in its upper triangle only.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .interruptible import interruptible
from .rotations import rotated
from .subsets import Seen, only_where, seen

# cuSOLVER refuses stacks of about twice as many. As many tiny matrices fit a CPU's cache.
MOST_DECOMPOSED = 16384
# On a CPU, stacks of this many matrices of at most this size take rotations.
ROTATED_FROM, LARGEST_ROTATED = 2048, 3
# On a CPU, from this many rows on, a symmetric product or one with a triangle is cut into so many panels.
PANELS_FROM, PANELS = 256, 4


def times(a: Tensor, b: Tensor) -> Tensor:
    return interruptible(torch.matmul, a.numel() * b.shape[-1] // 8, a, b)


def less_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total` - A B. It may overwrite `total`."""
    if total.dim() > 2 or total.is_inference():
        return total.sub_(times(a, b))
    return interruptible(lambda a, b: total.addmm_(a, b, alpha=-1), a.numel() * b.shape[-1] // 8, a, b)


def half_gram(m: Tensor, doubled: bool = False) -> Tensor:
    """M M^T, but only its upper triangle is sure to be there. If `doubled`, only its symmetric part is."""
    k = m.shape[-2]
    if k < PANELS_FROM or not m.is_cpu:
        return times(m, m.mT)
    g = m.new_zeros(*m.shape[:-1], k)
    for top, end in _panels(k):
        _times_into(g[..., top:end, top:], m[..., top:end, :], m[..., top:, :].mT)
        if doubled:
            g[..., top:end, end:] *= 2
    return g


def triangle_times(r: Tensor, b: Tensor) -> Tensor:
    """R B for an upper triangular R."""
    if r.shape[-2] < PANELS_FROM or not r.is_cpu or r.shape != b.shape:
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


def cholesky(a: Tensor) -> tuple[Tensor, Seen]:
    """The upper triangular R with R^T R = A, and whether there is one. It waits for a GPU."""
    lower, failure = interruptible(torch.linalg.cholesky_ex, a.numel() * a.shape[-1] // 8, a.mT)
    return lower.mT, seen(failure) == 0


def stays_definite(a: Tensor, margin: float) -> Seen:
    """Whether A is definite when its variances are lowered by a share."""
    lowered = a.clone()
    lowered.diagonal(0, -2, -1).mul_(1 - margin)
    return cholesky(lowered)[1]


def back_substituted(r: Tensor, b: Tensor) -> Tensor:
    """R^-1 B for an upper triangular R."""
    solve = functools.partial(torch.linalg.solve_triangular, upper=True)
    found: Tensor = interruptible(solve, r.shape[-1] * b.numel() // 8, r, b)
    return found


def eigenpairs(a: Tensor, with_vectors: bool = True, may_rotate: bool = True) -> Sequence[Tensor]:
    """Rising eigenvalues of a finite A, and the eigenvectors as rows, which are empty if not wanted."""

    def directly(a: Tensor) -> Sequence[Tensor]:
        if not with_vectors:
            return interruptible(torch.linalg.eigvalsh, a.numel() * d, a.mT), a[..., :0]
        values, columns = interruptible(torch.linalg.eigh, a.numel() * d, a.mT)
        return values, columns.mT

    def by_rotations(a: Tensor) -> Sequence[Tensor]:
        *found, is_left = rotated(a, with_vectors)
        return only_where(is_left, found, directly, a)

    d = a.shape[-1]
    rotates = may_rotate and a.is_cpu and 1 < d <= LARGEST_ROTATED and a.numel() >= ROTATED_FROM * d * d
    if not rotates and (a.is_cpu or a.numel() <= MOST_DECOMPOSED * d * d):
        return directly(a)
    parts = map(by_rotations if rotates else directly, a.flatten(0, -3).split(MOST_DECOMPOSED))
    return [torch.cat(each).unflatten(0, a.shape[:-2]) for each in zip(*parts, strict=True)]
