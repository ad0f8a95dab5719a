"""Pivoted Cholesky and its solve in plain torch."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..tolerances import PIVOT_SLACK, UNPIVOTED, Cutoff
from . import lapack
from .interruptible import interruptible
from .operands import Factor
from .subsets import only_where, seen, sent, some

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

    def pivoted(a: Tensor) -> Factor:
        return _pivoted_in_few_calls(a, cutoff)

    if a.dim() == 2:  # one matrix seldom comes here unless the library has refused it
        return pivoted(a)
    lowered = a.clone()
    lowered.diagonal(0, -2, -1).sub_(a.diagonal(0, -2, -1).amax(-1, keepdim=True), alpha=UNPIVOTED)
    if not some(is_plain := lapack.cholesky(lowered)[1]):
        return pivoted(a)
    order = torch.arange(a.shape[-1], dtype=torch.int32, device=a.device).repeat(*a.shape[:-2], 1)
    return Factor(*only_where(sent(~is_plain, a), [lapack.cholesky(a)[0].contiguous(), order], pivoted, a))


def _pivoted_in_few_calls(a: Tensor, cutoff: Cutoff) -> Factor:
    d = a.shape[-1]
    if STEPS_PER_PANELS * a.shape[:-2].numel() > d:
        return pivoted_cholesky(a, cutoff, may_stop=True)
    found = Factor(a.new_zeros(a.shape), a.new_full(a.shape[:-1], -1, dtype=torch.int32))
    for matrix, r, pivots in zip(
        a.reshape(-1, d, d), found.r.view(-1, d, d), found.pivots.view(-1, d), strict=True
    ):
        _by_panels(matrix, _floor(matrix, cutoff), r, pivots)
    return found


@np.errstate(all="ignore")
@torch.inference_mode()
def _by_panels(a: Tensor, floor: Tensor, r: Tensor, pivots: Tensor) -> None:
    """The library factors the columns with the largest remainders. Its rows count until one is too short."""
    d, done, width = len(a), 0, WIDEST_PANEL // 8
    remaining, limit = seen(a.diagonal()), seen(floor).copy()  # a column that is used gets an infinite one
    while done < d:
        # The last pivot is taken to show the least eigenvalue, so towards the end each is the best.
        width = max(min(width, WIDEST_PANEL, (d - done) // 3), 1)
        squares = np.where(remaining > limit, remaining, 0)
        chosen = np.argsort(-squares, kind="stable")[:width]
        if not (width := int((squares[chosen] > squares[chosen[0]] / PIVOT_SLACK**2).sum())):
            return
        index, above = sent(chosen := chosen[:width], a), r[:done]
        rows = lapack.less_product(a.index_select(0, index), above.index_select(1, index).mT, above)
        corner = rows.index_select(1, index)
        corner.diagonal().copy_(sent(squares[chosen], a))
        lower, failure = torch.linalg.cholesky_ex(corner)
        while failed_at := int(failure):
            width = max(failed_at - 1, 1)
            lower, failure = torch.linalg.cholesky_ex(corner[:width, :width])
        found = seen(torch.linalg.solve_triangular(lower.mT, rows[:width].mT, upper=True, left=False)).T
        chosen, sizes = chosen[:width], (triangle := seen(lower).T).diagonal()
        longest = PIVOT_SLACK * sizes[:, None]
        found = np.maximum(np.minimum(found, longest), -longest) * (limit < np.inf)
        found[:, chosen] = triangle
        left = remaining - np.add.accumulate(found * found)
        best = (left * (left > limit)).max(-1)
        is_long = sizes[1:] ** 2 > np.maximum(limit[chosen[1:]], best[:-1] / PIVOT_SLACK**2)
        count = 1 + int(np.logical_and.accumulate(is_long).sum())
        remaining, limit[chosen[:count]] = left[count - 1], np.inf
        r[done : done + count] = sent(found[:count], a)
        pivots[done : done + count] = index[:count]
        done, width = done + count, 2 * count + 4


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
