"""Pivoted Cholesky and its solve in plain torch."""

import functools

import torch
from torch import Tensor

from ..tolerances import PIVOT_SLACK, Cutoff
from . import lapack
from .interruptible import interruptible
from .operands import Factor

# One matrix's panels cost about as much as this many steps on a whole stack.
STEPS_PER_PANELS = 48
WIDEST_PANEL = 128


def _floor(a: Tensor, cutoff: Cutoff) -> Tensor:
    variances = a.diagonal(dim1=-2, dim2=-1)
    return cutoff.own * variances.abs() + cutoff.largest * variances.amax(-1, keepdim=True).abs()


def pivoted_cholesky(a: Tensor, cutoff: Cutoff, may_stop: bool = False) -> Factor:
    """Each pivot is the largest remaining diagonal entry among the columns above the cut-off.

    A semi-definite matrix has no entry of R above its row's pivot, save in columns that are cut off.
    Clamping to that keeps rounding noise and indefinite input from growing. Unless it `may_stop` at the
    rank, it has no branch on the data.
    """
    d = a.shape[-1]
    remaining, floor = a.diagonal(dim1=-2, dim2=-1), _floor(a, cutoff)
    unused = torch.ones_like(remaining, dtype=torch.bool)
    columns = torch.arange(d, device=a.device)
    r = a.new_zeros(a.shape)
    pivots = []
    for i in range(d):
        square, j = torch.where(unused & (remaining > floor), remaining, 0).max(-1, keepdim=True)
        live, pivot = square > 0, square.sqrt()
        above = r[..., :i, :]
        weights = above.take_along_dim(j[..., None], -1)
        known = (weights.mT @ above)[..., 0, :]
        row = ((a.take_along_dim(j[..., None], -2)[..., 0, :] - known) / pivot).clamp(-pivot, pivot)
        is_pivot = columns == j
        row = torch.where(live & unused, torch.where(is_pivot, pivot, row), 0)
        r[..., i, :] = row
        remaining, unused = remaining - row * row, unused & ~is_pivot
        pivots.append(torch.where(live, j, -1))
        if may_stop and not live.any():
            break
    return Factor(r, torch.cat(pivots + pivots[-1:] * (d - len(pivots)), -1).int())


def panel_cholesky(a: Tensor, cutoff: Cutoff) -> Factor:
    """`pivoted_cholesky` in few torch calls. It reads values, and a pivot may fall short of the best."""
    d = a.shape[-1]
    if STEPS_PER_PANELS * a.shape[:-2].numel() > d:
        return pivoted_cholesky(a, cutoff, may_stop=True)
    found = Factor(a.new_zeros(a.shape), a.new_full(a.shape[:-1], -1, dtype=torch.int32))
    for matrix, r, pivots in zip(
        a.reshape(-1, d, d), found.r.view(-1, d, d), found.pivots.view(-1, d), strict=True
    ):
        _by_panels(matrix, _floor(matrix, cutoff), r, pivots)
    return found


def _by_panels(a: Tensor, floor: Tensor, r: Tensor, pivots: Tensor) -> None:
    """The library factors the columns with the largest remainders. Its rows count until one is too short."""
    d, done, width = len(a), 0, WIDEST_PANEL // 8
    remaining, unused = a.diagonal(), torch.ones_like(floor, dtype=torch.bool)
    while done < d:
        # The last pivot is taken to show the least eigenvalue, so towards the end each is the best.
        width = max(min(width, WIDEST_PANEL, (d - done) // 3), 1)
        squares, chosen = remaining.where(unused & (remaining > floor), 0).topk(width)
        if not (width := int((squares * PIVOT_SLACK**2 > squares[0]).sum())):
            return
        chosen, above = chosen[:width], r[:done]
        rows = lapack.less_product(a[chosen], above[:, chosen].mT, above).mul_(unused)
        corner = rows[:, chosen]
        corner.diagonal().copy_(squares[:width])
        lower, failure = torch.linalg.cholesky_ex(corner)
        while failed_at := int(failure):
            width = max(failed_at - 1, 1)
            lower, failure = torch.linalg.cholesky_ex(corner[:width, :width])
        chosen, sizes = chosen[:width], lower.diagonal()[:, None]
        rows = torch.linalg.solve_triangular(lower, rows[:width], upper=False)
        rows = rows.clamp_(-PIVOT_SLACK * sizes, PIVOT_SLACK * sizes).index_copy_(1, chosen, lower.mT)
        left = remaining - rows.square().cumsum(0)
        best = left[:-1].where(unused & (left[:-1] > floor), 0).amax(-1)
        is_long = sizes[1:, 0].square() > floor[chosen[1:]].maximum(best / PIVOT_SLACK**2)
        count = 1 + int(is_long.cumprod(0).sum())
        r[done : done + count], pivots[done : done + count] = rows[:count], chosen[:count]
        remaining, done, width = left[count - 1], done + count, 2 * count + 4
        unused.index_fill_(0, chosen[:count], False)


def pivoted_solve(factor: Factor, b: Tensor) -> Tensor:
    r, pivots = factor
    d = r.shape[-1]
    live = ((pivots >= 0) & (pivots < d))[..., None]
    order = pivots.clamp(0, d - 1).long()
    identity = torch.eye(d, dtype=r.dtype, device=r.device)
    triangle = torch.where(live & live.mT, r.take_along_dim(order[..., None, :], -1), identity)
    back_substitute = functools.partial(torch.linalg.solve_triangular, upper=True)
    w = interruptible(back_substitute, d * b.numel() // 8, triangle, b.to(r.dtype) * live)
    # Rows past the rank go to a spare row, which is dropped.
    targets = torch.where(live, order[..., None], d).expand_as(w)
    spread = w.new_zeros(*w.shape[:-2], d + 1, w.shape[-1]).scatter(-2, targets, w)
    return spread[..., :d, :].contiguous()
