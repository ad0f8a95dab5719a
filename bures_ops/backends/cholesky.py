"""Pivoted Cholesky and its solve in plain torch, with fixed shapes and no branch on the data."""

import functools

import torch
from torch import Tensor

from ..tolerances import Cutoff
from .interruptible import interruptible
from .operands import Factor


def pivoted_cholesky(a: Tensor, cutoff: Cutoff) -> Factor:
    """Each pivot is the largest remaining diagonal entry among the columns above the cut-off.

    A semi-definite matrix has no entry of R above its row's pivot, save in columns that are cut off.
    Clamping to that keeps rounding noise and indefinite input from growing.
    """
    d = a.shape[-1]
    remaining = a.diagonal(dim1=-2, dim2=-1)
    floor = cutoff.own * remaining.abs() + cutoff.largest * remaining.amax(-1, keepdim=True).abs()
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
    return Factor(r, torch.cat(pivots, -1).int())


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
