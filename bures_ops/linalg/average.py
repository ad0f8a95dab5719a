"""One step of the Fréchet loss: its value, its gradient, and the moving average that it leaves.

For a covariance C and a fixed R^T R, Tr G^(1/2) of G = R C R^T is their Bures distance's cross term. Held in
this basis, a moving average takes new rows Z as the low-rank update W^T W with W = Z R^T, and only the root
costs d^3 operations. Its gradient for Z is W G^(-1/2) R.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.formulas import squared_distance
from ..tolerances import F32, F64, LEAST_VARIANCE, SCATTER_LIFT
from .drift import Change, Drift
from .numbers import Number, add_, functions_for, read, written
from .route import Task, Tensors
from .symmetric import diagonal, product

# After a stale average, batches count alone for this many steps, or the next would go stale as quickly.
# Batches of fewer than 2 d rows shrink a generator meanwhile, so their pause is shorter in proportion.
PAUSE = 100
# Under steps so large that the generator jitters, single batches do best, and each new average costs a swing.
# So that pause is long. It takes an average of a few steps to tell.
HOLD, LEAST_STEPS = 2000, 10
# Without jitter, single batches take as much variance off a generator as their distance. Once they have taken
# SHRUNK of that, or COLLAPSED of the target's, an average is worth having, and HOLD passes as fast as PAUSE.
SHRUNK, COLLAPSED = 0.9, 0.6
# That is judged over about 50 steps, and a start that is far too wide must not outlast them.
SMOOTHING, MOST_DOUBT = 0.02, 0.25
# A batch that strays this many times further, squared, than both the average and the target is a mishap.
# Its gradient would throw the generator off, and then stall Adam for thousands of steps.
WILD = 16
# A float32 batch of this many entries, and rows per feature, is taken in parts to save memory.
LARGE, TALL, PARTS = 2**22, 4, 8
# From this many features on, float32 products pay for their casts.
NARROW_FROM = 128


class Options(NamedTuple):
    backend: str
    decay: float
    training: bool


class _Earlier(NamedTuple):
    target_trace: Number
    weight: Number
    trace: Number
    doubt: Number


class _Batch(NamedTuple):
    """What a step has found."""

    n: int
    pause: float
    share: Number
    own_trace: Number
    trace: Number  # of the new average, as are the next two
    spread: Number
    value: Number
    moved: Number  # the squared distance from the batch's mean to the earlier average's
    missed: Number  # and from that to the target's


@np.errstate(all="ignore")
def step(task: Task, features: Tensor, r: Tensor, target_mean: Tensor, *state: Tensor) -> Tensors:
    """The value, its gradient, the new mean and G, and one tensor of the new weight, trace and doubt.

    That ends with the batch's share, 1 if it steers and else 0, and the value. The `state` is the earlier
    mean and G, and the fields of `_Earlier`. The solvers take G, W and the features' dtype, and give
    Tr G^(1/2) and W G^(-1/2).
    """
    backend, (n, d), (_, decay, training) = task.backend, features.shape, task.options
    earlier_mean, earlier_gram, old = *state[:2], _Earlier(*read(backend, *state[2:]))
    weight = decay * training * old.weight.clip(min=0) + (n - 1)
    share = (n - 1) / weight
    lag, (own_mean, parts) = 1 - share, _centred(features, weight**-0.5)
    rows, order = (parts[0], None) if len(parts) == 1 else _stand_in(task, parts)
    w = product(backend, rows, r.mT)
    gram = add_(product(backend, w.mT, w), earlier_gram, lag)
    cross, turned = task.solve(gram, w, features.dtype)
    growth, mean = torch.dot(rows.view(-1), rows.view(-1)), earlier_mean.lerp(own_mean, share)

    # Past the root nothing magnifies rounding, so the features' own digits are enough.
    dtype = features.dtype if backend.gains_by_float32 and d >= NARROW_FROM else F64
    change, fourths = Change(r, earlier_gram, gram, n, share, dtype) if training else None, []
    if order is not None:
        for_rows = torch.linalg.solve_triangular(rows[:, order], turned, upper=True)[order.argsort()]
    # By chance alone a batch's mean adds its trace / n, which would reward a smaller variance. The average's
    # mean adds only `share` of that, so the rest is taken off.
    kept = 1 - lag / n
    for part in parts:
        if order is not None:
            turned = product(backend, part, for_rows)
        if change is not None:
            fourths.append(
                change.steer(backend, w if order is None else product(backend, part, r.mT), turned)
            )
        add_(part, backend.matmul(turned, r, dtype), -1 / kept)

    gaps = torch.pdist(torch.stack([earlier_mean, target_mean, own_mean, mean]))
    sums = [] if change is None else [*change.sums, _total(fourths)]
    growth, short, missed, moved, _, _, left, _, *sums = read(
        backend, growth, squared_distance(growth, cross), *gaps, *sums
    )
    spread = (old.target_trace + lag * old.trace + short).clip(min=0)
    value, pause = left**2 + spread, PAUSE * min(1, n / (2 * d))
    numbers = [weight, old.trace, old.doubt, share, share**0]
    if training:
        trace = lag * old.trace + growth
        found = _Batch(n, pause, share, growth / share, trace, spread, value, moved**2, missed**2)
        weight_left, doubt, is_tame = _judged(old, found, Drift(sums, n, len(r), share), decay, weight)
        numbers = [weight_left, trace, doubt, share, is_tame * share**0]

    gain = 2 * kept / (share * weight**0.5)
    centre = add_(_total(part.sum(0) for part in parts), own_mean - target_mean, -2 / gain)
    slope = torch.empty_like(features)
    for place, part in zip(slope.chunk(len(parts)), parts, strict=True):
        place.copy_(part.sub_(centre, alpha=1 / n).mul_(gain * numbers[-1]))

    new = [mean, gram, written([*numbers, value], gram)]
    is_finite = value <= torch.finfo(features.dtype).max
    if training and (isinstance(is_finite, Tensor) or not is_finite):
        stays = earlier_mean, earlier_gram, torch.cat([torch.stack(state[3:]), new[2][3:]])
        keeps_new = torch.as_tensor(is_finite, device=gram.device)
        new = [t.where(keeps_new, before) for t, before in zip(new, stays, strict=True)]
    return [new[2][-1].to(features.dtype, copy=True), slope, *new]


def _judged(old: _Earlier, new: _Batch, drift: Drift, decay: float, weight: Number) -> Sequence[Number]:
    """The weight and the doubt that the step leaves, and whether its batch is tame."""
    where, target, lag = functions_for(weight).where, old.target_trace, 1 - new.share
    usual = old.trace.clip(min=target) + new.missed
    is_tame = (new.own_trace + new.moved <= WILD * usual) | (decay * old.trace == 0)
    is_stale = drift.is_stale(lag**2 * new.moved, new.own_trace / new.n) | ~is_tame
    jitter, is_restless = drift.jitter(old.doubt, new.own_trace, old.trace, target)
    # An average that is further from the target than that is lagging behind progress. Jitter is measured
    # along the target's axes, so variance outside them does not count.
    is_held = is_restless & (jitter > new.value - (new.trace - drift.inside))
    is_held = is_held & is_tame & (new.share < 1 / LEAST_STEPS)
    # A generator this wide needs no average, whose gentler gradient leaves Adam bolder later.
    weight = where(new.own_trace > WILD * target, 0, weight)
    weight = where(is_held, -HOLD, where(is_stale, -new.pause, weight))

    # In a pause the trace and the spread are the batch's own.
    due = (SHRUNK * new.spread).clip(max=COLLAPSED * target) - (target - new.trace)
    unshrunk = (old.doubt + SMOOTHING * (due - old.doubt)).clip(max=MOST_DOUBT * target)
    left = where(unshrunk < 0, old.weight + HOLD / new.pause, old.weight + 1).clip(max=0)
    return where(old.weight < 0, left, weight), where(old.weight < 0, unshrunk, jitter), is_tame


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _centred(features: Tensor, scale: Number) -> tuple[Tensor, list[Tensor]]:
    """In float64: the mean, and the centred and scaled rows in parts."""
    n, d = features.shape
    is_split = features.dtype == F32 and n >= TALL * d and n * d >= LARGE
    parts = [part.to(F64, copy=True) for part in features.chunk(PARTS if is_split else 1)]
    mean = _total(part.sum(0) for part in parts).div_(n)
    return mean, [part.sub_(mean).mul_(scale) for part in parts]


def _stand_in(task: Task, parts: Tensors) -> tuple[Tensor, Tensor]:
    """d rows with the scatter of the parts, and the order of columns in which they are a triangle."""
    scatter = _total(product(task.backend, part.mT, part) for part in parts)
    diagonal(scatter).mul_(1 + SCATTER_LIFT).add_(LEAST_VARIANCE)
    order = diagonal(scatter).argsort(descending=True)  # or small units lose their gradients to rounding
    factor = torch.linalg.cholesky_ex(scatter[order][:, order], upper=True).L
    return factor[:, order.argsort()].contiguous(), order
