"""Fixed points of a step that descends a cost, by Anderson's acceleration (Walker and Ni, 2011).

The next point is the mixture of the latest steps' ends whose residuals cancel best. A mixture that raises
the cost is dropped for the plain step, which never does. Each problem of a stack stops on its own.
The residual must be a negative multiple of the cost's gradient. A cost of 0 turns these safeguards off.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.formulas import reciprocal_or_zero
from ..tolerances import COST_NOISE, HISTORY_RIDGE, Goal

# step(x, *context) -> the next x, how much that changes what is wanted of x, and the cost of x
Step = Callable[..., tuple[Tensor, Tensor, Tensor]]

HISTORY = 8
MOST_STEPS = 3000
# After this many steps that do not lessen the change, it may be rounding.
PATIENCE = 5
# A mixture that fails after this many steps marks a hard problem.
LONG = 20


def settle(
    step: Step, x: Tensor, scales: Tensor, context: Sequence[Tensor], goal: Goal
) -> tuple[Tensor, Tensor]:
    """The fixed points of a stack (n, rows, d), and the last change of each. A NaN ends its problem at once.

    Residuals are compared after multiplying their columns by `scales`, of shape (n, 1, d).
    """
    n, shape = len(x), x.shape[1:]
    found, changes = torch.empty_like(x), np.empty(n)
    # The bookkeeping is on the host, where it costs least.
    places, waited = np.arange(n), np.zeros(n)
    least, ceiling, reach, length = np.full((4, n), np.inf)
    # A residual and an end side by side: the latest, and the differences between successive ones.
    last, history = x.new_zeros(n, 2, shape.numel()), x.new_zeros(n, 2, HISTORY, shape.numel())
    is_wary = False
    for count in range(MOST_STEPS):
        end, *measures = step(x, *context)
        change, cost = torch.stack(measures).numpy(force=True)
        latest = torch.stack([(end - x).mul_(scales), end], 1).flatten(2)
        if count:
            torch.sub(latest, last, out=history[:, :, count % HISTORY])
        doubt = COST_NOISE * abs(cost)
        is_worse = cost > ceiling
        if count >= LONG:
            is_worse |= (cost > ceiling - 2 * doubt) & _climbs(last, latest, scales)
        ceiling = cost + doubt
        if is_worse.any():
            back, is_wary = torch.from_numpy(is_worse), count >= LONG
            latest[back], history[back] = last[back], 0
            change[is_worse] = ceiling[is_worse] = np.inf  # the plain step is taken whatever it costs
            reach = np.where(is_worse & (length > 0), length / 4, reach)
        waited, least = np.where(change < least, 0, waited + 1), np.minimum(least, change)
        goes_on = change > np.where(waited < PATIENCE, goal.change, goal.stalled)
        goes_on &= waited < (goal.hopeless if count + 1 < MOST_STEPS else 0)
        if not goes_on.all():
            found[torch.from_numpy(places)], changes[places] = latest[:, 1].view(-1, *shape), change
            if not goes_on.any():
                break
            places, least, waited, ceiling, reach, length = (
                t[goes_on] for t in (places, least, waited, ceiling, reach, length)
            )
            kept = torch.from_numpy(goes_on.nonzero()[0]).to(x.device)
            latest, history, scales, *context = (
                t.index_select(0, kept) for t in (latest, history, scales, *context)
            )
        last, (residual, end) = latest, latest.view(-1, 2, *shape).unbind(1)
        if not count:
            x = end.contiguous()
            continue
        residuals, ends = history.unbind(1)
        leap = _mixture(residuals, latest[:, :1]).bmm(ends).view_as(end)
        if is_wary:
            gains, length = _restraint(leap * scales, residual, reach)
            leap, reach = leap * gains, np.where(length > 0, np.maximum(reach, 2 * length), reach)
        x = end - leap
    return found, torch.from_numpy(changes).to(found)


def _climbs(last: Tensor, latest: Tensor, scales: Tensor) -> np.ndarray:
    """Whether the cost rose, by its slopes at both points. The cost itself rounds small variables away."""
    units = reciprocal_or_zero(scales).repeat(1, 1, last.shape[-1] // scales.shape[-1])[:, 0]
    before, after = last[:, 0] * units, latest[:, 0] * units
    move = (latest[:, 1] - last[:, 1]) - (after - before)
    return ((before + after) * move).sum(1).numpy(force=True) < 0


def _restraint(leap: Tensor, residual: Tensor, reach: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """What to multiply a leap by, and its length after that.

    Near a saddle the mixture leads back to it, and on flat ground far past the goal. So a leap that undoes
    the plain step is reversed, and none is longer than the reach, which grows while leaps succeed.
    """
    sums = torch.stack([leap * leap, (leap - residual) * residual]).sum((2, 3))
    square, backward = sums.numpy(force=True)
    length = np.minimum(np.sqrt(square), reach)
    gains = np.where(backward > 0, -length, length) / np.sqrt(np.where(square > 0, square, 1))
    return torch.from_numpy(gains).to(leap)[:, None, None], length


def _mixture(differences: Tensor, residual: Tensor) -> Tensor:
    """The row of weights with which `differences` come nearest to the residual. Empty ones get none."""
    gram = differences.bmm(differences.mT)
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + HISTORY_RIDGE).add_(torch.finfo(gram.dtype).tiny ** 0.5)
    return torch.linalg.solve_ex(gram, differences.bmm(residual.mT))[0].mT
