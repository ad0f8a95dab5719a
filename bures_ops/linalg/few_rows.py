"""The squared Fréchet distance from a few rows Y to a fixed, wide R^T R, for a rational backend.

The two long products are M = R Y^T and the gradient's P^T R, for M's polar factor P. With its columns in its
pivots' order R is triangular, so it is kept as panels of rows without their leading zeros, which nearly
halves both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.reference import Backend
from .aims import measuring
from .gap import trust_of
from .rows import KERNEL_FLOOR

PANELS = 8


def kept_of(mean: Tensor, factor: Factor) -> list[Tensor]:
    """The mean, the order of the columns and its inverse, the norm of R, and the panels of R / that norm."""
    rank, d = int(factor.rank), len(mean)
    places = torch.full((d,), d, device=mean.device)
    places[factor.pivots[:rank].long()] = torch.arange(rank, device=mean.device)
    order, size = places.argsort(stable=True), torch.linalg.matrix_norm(factor.r)
    triangle, height = factor.r[: max(rank, 1)].index_select(1, order) / size, max(d // PANELS, 128)
    panels = [triangle[top : top + height, top:].contiguous() for top in range(0, len(triangle), height)]
    return [mean, order, order.argsort(), size, *panels]


def distance_and_slope(
    backend: Backend, kept: Sequence[Tensor], batch: Tensor, wants_slope: bool
) -> tuple[Tensor, Tensor | None] | None:
    """None if the distance is so small that it needs its residual, or is not finite."""
    (fixed_mean, order, inverse, size, *panels), (m, d), dtype = kept, batch.shape, batch.dtype
    columns = batch.mT.contiguous().index_select(0, order).to(size.dtype)
    mean = columns.mean(1)
    columns -= mean[:, None]
    norm = float(torch.linalg.vector_norm(columns))
    a, b = float(size), norm / (m - 1) ** 0.5
    if not (1e-100 < a < 1e100 and 1e-100 < b < 1e100):
        return None
    cross = torch.cat([backend.matmul(panel, columns[d - panel.shape[1] :], size.dtype) for panel in panels])
    aim = measuring(dtype, KERNEL_FLOOR)
    p, overlap = backend.turn(cross.div_(norm), min(m - 1, len(cross)), aim, wants_slope)
    spread, shift = a * a + b * b - 2 * a * b * float(overlap), mean - fixed_mean[order]
    if not spread >= trust_of(dtype, size.dtype, is_iterated=False, longest_sum=d).near * (a * a + b * b):
        return None
    value = (shift.square().sum() + spread).to(dtype)
    if not wants_slope:
        return value, None
    slope = columns.mul_(2 / (m - 1)).to(dtype)
    for panel, turn in zip(panels, p.split([len(panel) for panel in panels]), strict=True):
        slope[d - panel.shape[1] :].sub_(backend.matmul(panel.mT, turn, dtype), alpha=2 * a / (m - 1) ** 0.5)
    slope += ((2 / m) * shift).to(dtype)[:, None] - slope.mean(1, keepdim=True)
    return value, slope.index_select(0, inverse).mT.contiguous()
