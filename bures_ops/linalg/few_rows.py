"""The squared Fréchet distance from a few rows Y to a fixed, wide R^T R. It reads values, so it is for a CPU.

The two long products are M = R Y^T and the gradient's P^T R, for M's polar factor P. With its columns in its
pivots' order R is triangular, so it is kept as panels of rows without their leading zeros, which nearly
halves both.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backends.formulas import centred
from ..backends.operands import Factor
from ..backends.reference import Backend
from ..tolerances import F64, KERNEL_FLOOR, measuring
from .alignment import Terms
from .route import Tensors


def triangle_of(factor: Factor) -> list[Tensor]:
    """The order of the columns, the norm of R, and rank x d numbers that begin with R's unit panels."""
    rank, d = int(factor.rank), len(factor.r)
    places = torch.full_like(factor.pivots, d)
    places[factor.pivots[:rank]] = torch.arange(rank, dtype=places.dtype)
    order, size = places.argsort(stable=True), torch.linalg.matrix_norm(factor.r, keepdim=True)
    triangle = factor.r[: max(rank, 1)].index_select(1, order) / size
    packed = torch.zeros_like(triangle)
    for panel in _panels(packed):
        top = d - panel.shape[1]
        panel.copy_(triangle[top : top + len(panel), top:])
    return [order, size, packed]


def _panels(packed: Tensor) -> Iterator[Tensor]:
    (rank, d), start = packed.shape, 0
    for top in range(0, rank, height := max(d // 8, 128)):
        rows = min(height, rank - top)
        yield packed.view(-1)[start : (start := start + rows * (d - top))].view(rows, -1)


def by_triangle(backend: Backend, batch: Tensor, mean: Tensor, triangle: Tensors, keeps: bool) -> Tensors:
    """The distance, and if `keeps` its gradient. It is NaN if it is so small that it needs its residual.

    The fixed mean is the sum of two rows.
    """
    (order, a, packed), (m, d), dtype = triangle, batch.shape, batch.dtype
    rows, offset = centred(batch.mT.contiguous().index_select(0, order).mT)
    columns, shift = rows.mT.contiguous(), (batch[0] - mean[0] - mean[1])[order] + offset
    norm, panels = torch.linalg.vector_norm(columns), list(_panels(packed))
    cross = torch.cat([backend.matmul(panel, columns[d - panel.shape[1] :], F64) for panel in panels])
    rank, aim = torch.tensor(min(m - 1, len(cross))), measuring(dtype, KERNEL_FLOOR)
    polar = backend.turn(cross.div_(norm), rank, aim, keeps)
    terms = Terms(a[0, 0], norm / (m - 1) ** 0.5, polar.overlap, shift.square().sum())
    value = (terms.short_form + terms.shift).masked_fill_(terms.is_near(dtype, d), torch.nan).to(dtype)
    if not keeps:
        return value, batch.new_empty(0, 0)
    slope, gain = columns.mul_(2 / (m - 1)).to(dtype), 2 * float(a) / (m - 1) ** 0.5
    for panel, turn in zip(panels, polar.p.split([len(panel) for panel in panels]), strict=True):
        slope[d - panel.shape[1] :].sub_(backend.matmul(panel.mT, turn, dtype), alpha=gain)
    slope += ((2 / m) * shift).to(dtype)[:, None] - slope.mean(1, keepdim=True)
    return value, slope.index_select(0, order.argsort()).mT.contiguous()
