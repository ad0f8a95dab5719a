"""The distances among one stack of covariances. Each matrix is factored once, and each pair meets once."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..backends.reference import Backend
from ..linalg import covariance
from ..linalg.covariance import CovarianceRoute, Factored, Options, factored
from ..linalg.route import Route, Spec
from .definite import DISTANCE
from .stacks import per_block

# Tiny matrices meet in strips of rows, which overlap the diagonal. A strip's call is worth this many pairs.
PAIRS_PER_CALL = 2000


class Table(Route):
    """From (..., p, d, d) to (..., p, p). Nothing is kept, so backward meets the pairs again."""

    inputs, state, needs_result = ("a",), (), False
    strips: Sequence[tuple[slice, Route]] = ()

    def __init__(self, pairs: CovarianceRoute) -> None:
        self.pairs, self.name = pairs, f"{pairs.name}_table"

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        if len(inputs[0].shape) < 3:
            raise ValueError(f"a table needs a stack of matrices, got shape {tuple(inputs[0].shape)}")
        return super().fitting(inputs, wide)

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        ((shape, dtype),) = inputs
        return [Spec((*shape[:-2], shape[-3]), dtype)]

    def planned(self, backend: Backend, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> Route:
        (((*leading, p, d, _), dtype),), options = inputs, options._replace(keeps=False)

        def sides(rows: int, columns: int) -> list[Spec]:
            return [Spec((*leading, *both, d, d), dtype) for both in ((rows, 1), (1, columns))]

        if DISTANCE.plan(backend, sides(2, 2), wide, options) is None:
            return self
        stacks, route = math.prod(leading), copy.copy(self)
        height = max(min(math.isqrt(2 * PAIRS_PER_CALL // stacks), per_block(stacks * p)), 1)
        route.strips = [
            (
                slice(top, top + height),
                DISTANCE.planned(backend, sides(min(height, p - top), p - top), wide, options),
            )
            for top in range(0, p - 1, height)
        ]
        return route

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        (a,), options = inputs, options._replace(keeps=False)
        table = a.new_zeros((*a.shape[:-2], a.shape[-3]))
        if self.strips:
            for rows, shortcut in self.strips:
                sides = _sides(a, rows)
                strip = shortcut.forward(backend, sides, options)[0].triu_(1)
                table[..., rows, rows.start :] = strip
                table[..., rows.start :, rows] += strip.mT
            return [table]
        cells, p = table.view(-1, a.shape[-3]), a.shape[-3]
        for i, j, x, y in _pairs(factored(backend, a.flatten(0, -3)), p):
            cells[i, j % p] = cells[j, i % p] = self.pairs.meet(backend, x, y, options)[0]
        return [table]

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        (a,), both, options = inputs, (True, True), options._replace(keeps=False)
        if self.strips:
            total = torch.zeros_like(a)
            for rows, shortcut in self.strips:
                sides = _sides(a, rows)
                strip = upstream[..., rows, rows.start :] + upstream[..., rows.start :, rows].mT
                given = strip.triu_(1).contiguous(), sides, [a.new_empty(0, dtype=wide_dtype(a.device))]
                for_rows, for_columns = shortcut.backward(backend, *given, both, options)
                total[..., rows, :, :] += for_rows.squeeze(-3)
                total[..., rows.start :, :, :] += for_columns.squeeze(-4)
            return [total]
        p, d, options = a.shape[-3], a.shape[-1], options._replace(keeps=True)
        stack, cells = factored(backend, a.flatten(0, -3)), upstream.view(-1, p)
        total = stack.r.new_zeros(len(cells), d + 1, d)
        for i, j, x, y in _pairs(stack, p):
            meeting = self.pairs.meet(backend, x, y, options)[1] if self.pairs.Meeting._fields else ()
            weights = cells[i, j % p] + cells[j, i % p]
            for_x, for_y = self.pairs.slopes(backend, weights, x, y, meeting, both, options)
            total.index_put_((i,), for_x, accumulate=True).index_put_((j,), for_y, accumulate=True)
        return [self.pairs.gradients(backend, stack, stack, [total], (True, False))[0].view_as(a)]


def _sides(a: Tensor, rows: slice) -> list[Tensor]:
    """The matrices of some rows, beside all those from the first of them on."""
    return [a[..., rows, None, :, :].contiguous(), a[..., None, rows.start :, :, :].contiguous()]


def _pairs(sides: Factored, p: int) -> Iterator[tuple[Tensor, Tensor, Factored, Factored]]:
    """Blocks of the pairs within each run of p matrices: both indices, then both sides.

    With the run in a ring, each matrix meets those up to half way round, so the pairs need no list.
    """
    each, most = p * (p - 1) // 2, per_block(sides.r[0].numel())
    count = len(sides.r) // p * each
    for start in range(0, count, most):
        numbers = torch.arange(start, min(start + most, count), device=sides.r.device)
        run, within = numbers // each * p, numbers % each
        i, j = run + within % p, run + (within % p + within // p + 1) % p
        x, y = (Factored(*(t.index_select(0, index) for t in sides)) for index in (i, j))
        yield i, j, x, y


TABLES = {route: Table(route) for route in (covariance.ITERATED, covariance.SPECTRAL)}
