"""Pivoted Cholesky by panels, for the Triton and the CUDA panel kernel alike.

Within a panel, a row of R is the pivot's row of A less the panel's earlier rows. Between panels, one float64
product takes the finished panel out of A, so the d^3 work of a large matrix spreads over the whole card.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import tuning


class Pivoted(NamedTuple):
    r: Any  # (..., d, d), float64
    pivots: Any  # (..., d), int32


class Panel(NamedTuple):
    """Rows `start` to `stop` of every factor. Matrices from number `entries` on belong to `second`."""

    a: Any
    state: Any  # per matrix: the remaining diagonal, -inf once a column is used; then each column's cut-off
    first: Pivoted
    second: Pivoted
    entries: Any
    d: Any
    start: Any
    stop: Any
    own: Any
    largest: Any


def factor_by_panels(
    run: Callable[[int, Panel], None], a: Tensor, own: float, largest: float, expendable: bool
) -> list[Pivoted]:
    """The factors of a[0] and, if there is one, a[1]. `run(matrices, panel)` launches the panel kernel."""
    shape, d = a.shape[1:], a.shape[-1]
    sides = [Pivoted(a.new_empty(shape), a.new_empty(shape[:-1], dtype=torch.int32)) for _ in range(len(a))]
    matrices = a.numel() // (d * d)
    state = a.new_empty((matrices, 2, d))
    rows = d if d <= tuning.ONE_PANEL else tuning.PANEL_ROWS
    if rows < d and not expendable:
        a = a.clone()
    for start in range(0, d, rows):
        stop = min(start + rows, d)
        run(matrices, Panel(a, state, sides[0], sides[-1], matrices // len(a), d, start, stop, own, largest))
        for index, side in enumerate(sides if stop < d else ()):
            done = side.r.view(-1, d, d)[:, start:stop]
            a[index].view(-1, d, d).baddbmm_(done.mT, done, alpha=-1)
    return sides
