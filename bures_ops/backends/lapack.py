"""torch's own float64 products, Cholesky and eigensolver: LAPACK's on a CPU and cuSOLVER's on a card.

A symmetric argument is read in its upper triangle only. An argument that is `Either` may be an array,
which NumPy's LAPACK takes. Its calls are shorter and start no threads, which is all that counts when tiny.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .interruptible import LONG_WORK, interruptible
from .rotations import rotated
from .subsets import FEW_ENTRIES, Either, Seen, hosted, only_where, seen

# cuSOLVER refuses stacks of about twice as many. As many tiny matrices fit a CPU's cache.
MOST_DECOMPOSED = 16384
# On a CPU, stacks of this many matrices of at most this size take rotations.
ROTATED_FROM, LARGEST_ROTATED = 2048, 3
# On a CPU, from this many rows on, a symmetric product or one with a triangle is cut into so many panels,
# and a large one into up to twice as many.
PANELS_FROM, PANELS = 256, 4


def times(a: Either, b: Either) -> Either:
    work = a.numel() * b.shape[-1] // 8 if isinstance(a, Tensor) else 0
    return a @ b if work <= LONG_WORK else interruptible(torch.matmul, work, a, b)


def less_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total` - A B. It may overwrite `total`."""
    if total.dim() > 2:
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


def triangles_times(ra: Either, rb: Either) -> Either:
    """Ra Rb^T for upper triangular factors."""
    if not _takes_panels(ra, rb):
        return times(ra, rb.swapaxes(-2, -1))
    out = ra.new_empty(ra.shape)
    for top, end in _panels(ra.shape[-2]):
        _times_into(out[..., top:end, :end], ra[..., top:end, top:], rb[..., :end, top:].mT)
        _times_into(out[..., :top, top:end], ra[..., :top, top:], rb[..., top:end, top:].mT)
    return out


def times_triangle(a: Tensor, r: Tensor) -> Tensor:
    """A R for an upper triangular R."""
    if not _takes_panels(r, a):
        return times(a, r)
    out = a.new_empty(a.shape)
    for top, end in _panels(r.shape[-2]):
        _times_into(out[..., top:end], a[..., :end], r[..., :end, top:end])
    return out


def _takes_panels(r: Either, other: Either) -> bool:
    return bool(r.shape[-2] >= PANELS_FROM and r.is_cpu and r.shape == other.shape)


def _panels(rows: int) -> list[tuple[int, int]]:
    count = min(max(rows // PANELS_FROM, PANELS), 2 * PANELS)
    return [(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def _times_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    if out.dim() == 2:
        interruptible(lambda a, b: torch.mm(a, b, out=out), a.numel() * b.shape[-1] // 8, a, b)
    else:
        out.copy_(times(a, b))


def cholesky(a: Either) -> tuple[Either, Seen]:
    """The upper triangular R with R^T R = A, and whether there is one. It waits for a GPU."""
    if not isinstance(a, Tensor):  # one matrix
        try:
            return (r := np.linalg.cholesky(a.T).T), r[-1, -1] > 0  # it lets a NaN through
        except np.linalg.LinAlgError:
            return a, np.False_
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


def svd(m: Either, with_vectors: bool) -> tuple[Seen, Tensor]:
    """Rising singular values of a finite M that is not tall, and U^T if it is wanted."""
    if not isinstance(m := hosted(m, FEW_ENTRIES), Tensor):
        if not with_vectors:
            return np.linalg.svd(m, compute_uv=False)[..., ::-1], m
        columns, found, _ = np.linalg.svd(m, full_matrices=False)
        return found[..., ::-1], torch.from_numpy(columns[..., ::-1].swapaxes(-2, -1).copy())
    work, left = 2 * m.numel() * m.shape[-2], m
    if with_vectors:
        _, values, left = interruptible(lambda m: torch.linalg.svd(m, full_matrices=False), work, m.mT)
    else:
        values = interruptible(torch.linalg.svdvals, work, m.mT)
    return seen(values)[..., ::-1], left.flip(-2) if with_vectors else m


def eigenpairs(a: Either, with_vectors: bool = True, may_rotate: bool = True) -> Sequence[Either]:
    """Rising eigenvalues of a finite A, and the eigenvectors as rows, which are empty if not wanted."""

    def directly(a: Tensor) -> Sequence[Tensor]:
        if not with_vectors:
            return interruptible(torch.linalg.eigvalsh, a.numel() * d // 4, a.mT), a[..., :0]
        values, columns = interruptible(torch.linalg.eigh, a.numel() * d, a.mT)
        return values, columns.mT

    def by_rotations(a: Tensor) -> Sequence[Tensor]:
        *found, is_left = rotated(a, with_vectors)
        return only_where(is_left, found, directly, a)

    if not isinstance(a, Tensor):
        values, columns = np.linalg.eigh(a, "U")
        return values, columns.swapaxes(-2, -1)
    d = a.shape[-1]
    rotates = may_rotate and a.is_cpu and 1 < d <= LARGEST_ROTATED and a.numel() >= ROTATED_FROM * d * d
    if not rotates and (a.is_cpu or a.numel() <= MOST_DECOMPOSED * d * d):
        return directly(a)
    parts = map(by_rotations if rotates else directly, a.flatten(0, -3).split(MOST_DECOMPOSED))
    return [torch.cat(each).unflatten(0, a.shape[:-2]) for each in zip(*parts, strict=True)]
