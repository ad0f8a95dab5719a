"""Five operators and their gradients, all from the X with X A X = B.

                    A   B   result                  gradient, with Z as in `equation`
    root            I   a   X                       Z
    inverse root    a   I   X                       -X Z X
    map             a   b   X                       -X Z X and Z
    cross term      a   b   A X + X A               G X + X G - X Z X and Z, where Z is that for A G + G A
    distance        a   b   Tr (A + B - 2 A X)      I - X, and likewise with the sides swapped

A geodesic adds multiples of A and B to the cross term. Which operator is asked for is an argument, so one
build serves them all. Backward keeps nothing, and solves again.

Tiling: a program takes one problem after another, so the room grows with the card and not with the stack.
Cost: 1 launch each way, and a sum where a broadcast side has several shares.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.pairing import Side, entries_of, own_entry
from ..common.tiles import load_tile, reciprocal_or_zero, store_tile, wide
from .equation import Limits, admit, refine, start, turn_to_adjoint
from .room import (
    NARROW_SLOTS,
    PRODUCT,
    TARGET,
    UPSTREAM,
    WIDE_SLOTS,
    A,
    X,
    Z,
    get,
    identity,
    put,
    symmetric_part,
    take,
    wide_cross,
)

KINDS = ("sqrtm", "inv_sqrtm", "transport_map", "cross_term", "covariance_distance")
ROOT, INVERSE_ROOT, MAP, CROSS_TERM, DISTANCE = map(tl.constexpr, range(len(KINDS)))


class Job(NamedTuple):
    kind: Any
    d: Any
    tasks: Any
    is_table: Any
    # Which gradients are wanted. A side of a distance is always its A, and marks may take the place of B's:
    # for each side and pair, NaN if it was refused and is left out of the sum, and otherwise 0.
    needs_a: Any
    needs_b: Any
    weights: Any  # of A, of B, and of the result


def run(
    kind: str,
    sides: Sequence[Side],
    limits: Limits,
    weights: tuple[float, ...],
    is_table: bool,
    upstream: Tensor | None = None,
    gradients: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """Fills each side's `out`, and the gradient for B. Gives, by program, whether it refused a problem."""
    a, out = sides[0].own, sides[0].out
    tasks, d = sum(side.count * side.shares for side in sides), a.shape[-1]
    config = tuning.program_each(d)
    programs, area = min(tasks, tuning.resident_programs(d, a.device)), config.tiles["SIZE"] ** 2
    narrow = a.new_empty(programs * NARROW_SLOTS.value * area, dtype=torch.float32)
    wider = a.new_empty(programs * WIDE_SLOTS.value * area, dtype=torch.float64)
    refusals = a.new_empty(programs, dtype=torch.int32)
    needs_a, needs_b = (int(t is not None) for t in gradients)
    job = Job(KINDS.index(kind), d, tasks, int(is_table), needs_a, needs_b, weights)
    upstream, for_b = (out if t is None else t for t in (upstream, gradients[1]))
    operands = sides[0], sides[-1], upstream, for_b, narrow, wider, refusals, job, limits
    launch(_stack_operators, config, programs, *operands)
    return refusals


@triton.jit
def _stack_operators(
    first: Side,
    second: Side,
    upstream: tl.tensor,
    for_b: tl.tensor,
    narrow: tl.tensor,
    wider: tl.tensor,
    refusals: tl.tensor,
    job: Job,
    limits: Limits,
    SIZE: tl.constexpr,
) -> None:
    program, i, d = tl.program_id(0), tl.arange(0, SIZE), job.d
    narrow += program * (NARROW_SLOTS * SIZE * SIZE)
    wider += program * (WIDE_SLOTS * SIZE * SIZE)
    rooms, area = (narrow, wider, i), (d * d).to(tl.int64)
    is_summed = (job.kind == DISTANCE) & (job.needs_a != 0)
    are_done = program >= 0
    # Whatever the compiler hoisted out of such long loops would be spilled.
    for number in tl.range(program, job.tasks, tl.num_programs(0), disable_licm=True):
        side, task, marks = first, number + 0 * program, for_b
        if task >= first.count * first.shares:
            side, task, marks = (
                second,
                task - first.count * first.shares,
                for_b + first.count * first.partners,
            )
        entry = task % side.count
        own = own_entry(side, entry)
        if is_summed:
            put(wider, Z, i, tl.full((SIZE, SIZE), 0, tl.float64))
        for partner in tl.range(task // side.count, side.partners, side.shares, disable_licm=True):
            place, pair = entries_of(side, entry, partner)
            weight = tl.load(upstream + pair, is_summed, 1.0).to(tl.float64)
            if (job.is_table == 0) | (own < place):
                outs = side.out + task * tl.where(job.kind == DISTANCE, 1, area), for_b + task * area
                a, b = side.own + own * area, side.other + place * area
                is_done = _solve(a, b, upstream + pair * area, weight, outs, job, rooms, limits)
                tl.store(marks + pair, tl.where(is_done, 0.0, float("nan")), is_summed & (job.needs_b != 0))
                are_done &= is_done
        if is_summed:
            store_tile(side.out + task * area, i, i, d, d, get(wider, Z, i))
    tl.store(refusals + program, 1 - are_done.to(tl.int32))


@triton.jit
def _solve(
    a: tl.tensor,
    b: tl.tensor,
    upstream: tl.tensor,
    weight: tl.tensor,
    outs: tl.tuple,
    job: Job,
    rooms: tl.tuple,
    limits: Limits,
) -> tl.tensor:
    """One pair. If it cannot vouch for the results, they are NaN and it gives false."""
    _, wider, i = rooms
    d, is_distance, is_backward = job.d, job.kind == DISTANCE, job.needs_a + job.needs_b > 0
    size_a, size_b = wide(1.0), wide(1.0)
    for side in tl.range(2, disable_licm=True):
        is_given = job.kind != tl.where(side == 0, ROOT, INVERSE_ROOT)
        size_a, size_b = size_b, admit(tl.where(side == 0, a, b), is_given, d, side, rooms, limits)
    is_done, traces = (size_a > 0) & (size_b > 0), wide(0.0)
    are_equal = is_done & is_distance
    if are_equal:
        are_equal = tl.max((load_tile(a, i, i, d, d) != load_tile(b, i, i, d, d)).to(tl.int32)) == 0
        variances = tl.load(a + i * (d + 1), i < d, 0.0).to(tl.float64)
        traces = tl.sum(variances + tl.load(b + i * (d + 1), i < d, 0.0).to(tl.float64))
    spectrum = start(is_done & ~are_equal, is_distance, rooms, limits)

    distance, peak = traces, wide(1.0)
    for turn in tl.range(tl.where(is_backward & ~is_distance, 2, 1), disable_licm=True):
        if is_done:
            if turn == 1:
                peak = tl.max(tl.abs(load_tile(upstream, i, i, d, d))).to(tl.float64)
                take(wider, UPSTREAM, i, upstream, d, reciprocal_or_zero(peak))
                if job.kind == CROSS_TERM:
                    put(wider, TARGET, i, 2 * symmetric_part(wide_cross(wider, A, UPSTREAM, i, d)))
                else:
                    put(wider, TARGET, i, get(wider, UPSTREAM, i))
                turn_to_adjoint(rooms)
            weights, is_adjoint = (traces, size_a * size_b), is_done & (turn == 1)
            needs_product = (job.kind == CROSS_TERM) | (is_backward & ~is_distance)
            is_done, distance = refine(
                is_adjoint, job.kind != ROOT, needs_product, weights, spectrum, d, rooms, limits
            )
    if is_distance:
        is_done = are_equal | (is_done & (distance >= traces * wide(limits.near)))

    gain = tl.where(is_done, size_b / size_a, float("nan"))
    if is_distance:
        if not is_backward:
            tl.store(outs[0], tl.where(are_equal, 0.0, tl.where(is_done, distance, float("nan"))))
        elif ~are_equal & (is_done | (job.needs_b == 0)):
            slope = identity(i, d).to(tl.float64) - gain * get(wider, X, i)
            put(wider, Z, i, get(wider, Z, i) + weight * slope)
    elif is_backward:
        scale = wide(job.weights[2]) / tl.where(job.kind == CROSS_TERM, 1.0, size_a * size_a)
        _store_gradients(outs, peak * scale, gain, peak, job, rooms)
    else:
        is_crossed = job.kind == CROSS_TERM
        gain *= tl.where(is_crossed, 2 * wide(job.weights[2]) * size_a * size_a, 1.0)
        found = get(wider, tl.where(is_crossed, PRODUCT, X), i) * gain
        if is_crossed:  # from the inputs themselves, so that a geodesic's ends are exact
            found += load_tile(a, i, i, d, d).to(tl.float64) * wide(job.weights[0])
            found += load_tile(b, i, i, d, d).to(tl.float64) * wide(job.weights[1])
        store_tile(outs[0], i, i, d, d, symmetric_part(found))
    return is_done


@triton.jit
def _store_gradients(
    outs: tl.tuple, weight: tl.tensor, gain: tl.tensor, peak: tl.tensor, job: Job, rooms: tl.tuple
) -> None:
    _, wider, i = rooms
    if job.needs_b != 0:
        direct = get(wider, UPSTREAM, i) * (peak * wide(job.weights[1]))
        store_tile(outs[1], i, i, job.d, job.d, get(wider, Z, i) * (weight / gain) + direct)
    if job.needs_a != 0:
        inner = -wide_cross(wider, X, Z, i, job.d)
        if job.kind == CROSS_TERM:
            inner += 2 * get(wider, UPSTREAM, i)
        put(wider, PRODUCT, i, inner)
        found = symmetric_part(wide_cross(wider, PRODUCT, X, i, job.d))
        direct = get(wider, UPSTREAM, i) * (peak * wide(job.weights[0]))
        store_tile(outs[0], i, i, job.d, job.d, found * (weight * gain) + direct)
