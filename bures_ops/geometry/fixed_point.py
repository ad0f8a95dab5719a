"""Fixed points of a step that descends a cost, by Anderson's acceleration (Walker and Ni, 2011).

The next point is the mixture of the latest steps' ends whose residuals cancel best. A mixture that raises
the cost is dropped for the plain step, which never does. Each problem of a stack stops on its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# step(x, *context) -> the next x, how much that changes what is wanted of x, and the cost of x
Step = Callable[..., tuple[Tensor, Tensor, Tensor]]

HISTORY = 8
MOST_STEPS = 3000
# After this many steps that do not lessen the change, it may be rounding.
PATIENCE = 5


class Goal(NamedTuple):
    change: float
    stalled: float  # what is good enough where rounding allows no better
    hopeless: int = MOST_STEPS  # steps that do not lessen the change, after which it gives up


def settle(
    step: Step, x: Tensor, scales: Tensor, context: Sequence[Tensor], goal: Goal
) -> tuple[Tensor, Tensor]:
    """The fixed points of a stack (n, rows, d), and the last change of each. A NaN ends its problem at once.

    Residuals are compared after multiplying their columns by `scales`, of shape (n, 1, d).
    """
    n, shape, rounding = len(x), x.shape[1:], 64 * torch.finfo(x.dtype).eps
    found, changes = torch.empty_like(x), np.empty(n)
    # The bookkeeping is on the host, where it costs least, and a GPU is waited for once a step.
    places, least, waited, ceiling = np.arange(n), np.full(n, np.inf), np.zeros(n), np.full(n, np.inf)
    # A residual and an end side by side: the latest, and the differences between successive ones.
    last, history = x.new_zeros(n, 2, shape.numel()), x.new_zeros(n, 2, HISTORY, shape.numel())
    for count in range(MOST_STEPS):
        end, *measures = step(x, *context)
        change, cost = torch.stack(measures).numpy(force=True)
        latest = torch.stack([(end - x).mul_(scales), end], 1).flatten(2)
        if count:
            torch.sub(latest, last, out=history[:, :, count % HISTORY])
        is_worse, ceiling = cost > ceiling, cost + rounding * abs(cost)
        if is_worse.any():
            back = torch.from_numpy(is_worse)
            latest[back], history[back] = last[back], 0
            change[is_worse] = ceiling[is_worse] = np.inf  # the plain step is taken whatever it costs
        waited, least = np.where(change < least, 0, waited + 1), np.minimum(least, change)
        goes_on = change > np.where(waited < PATIENCE, goal.change, goal.stalled)
        goes_on &= waited < (goal.hopeless if count + 1 < MOST_STEPS else 0)
        if not goes_on.all():
            found[torch.from_numpy(places)], changes[places] = latest[:, 1].view(-1, *shape), change
            if not goes_on.any():
                break
            places, least, waited, ceiling = (t[goes_on] for t in (places, least, waited, ceiling))
            kept = torch.from_numpy(goes_on.nonzero()[0]).to(x.device)
            latest, history, scales, *context = (
                t.index_select(0, kept) for t in (latest, history, scales, *context)
            )
        last, x = latest, latest[:, 1:]
        if count:
            residuals, ends = history.unbind(1)
            x = torch.baddbmm(x, _mixture(residuals, latest[:, :1]), ends, alpha=-1)
        x = x.reshape(-1, *shape).contiguous()
    return found, torch.from_numpy(changes).to(found)


def _mixture(differences: Tensor, residual: Tensor) -> Tensor:
    """The row of weights with which `differences` come nearest to the residual. Empty ones get none."""
    gram = differences.bmm(differences.mT)
    info = torch.finfo(gram.dtype)
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + info.eps**0.6).add_(info.tiny**0.5)
    return torch.linalg.solve_ex(gram, differences.bmm(residual.mT))[0].mT
