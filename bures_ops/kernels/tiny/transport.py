"""The transport map and the geodesic, and their gradients, as in `geometry/transport.py`.

Tiling: a thread takes one pair. Backward keeps only the ridges, and decomposes the pair again.
Cost: 1 launch each way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import wide
from .algebra import (
    added,
    chosen,
    columns_scaled,
    cross,
    diagonal,
    dot,
    in_any_thread,
    largest,
    lengths,
    load,
    product,
    reciprocals,
    rows_scaled,
    scaled,
    squared_norm,
    store,
    symmetric_part,
    transposed,
)
from .rank import Rule, cholesky, factored, is_singular, lifted, null_projector
from .turns import Noise, leftover, measured, through_leftover, through_polar


class Ridges(NamedTuple):
    """Numbers of `bures_ops/tolerances.py`: when a map is tried again with ridges, and when that is taken."""

    like: Any
    eps: Any
    misfit: Any
    share: Any
    bound: Any


class Job(NamedTuple):
    is_map: Any
    weights: Any  # of A, of B, and of the map or the cross term
    only_definite: Any
    noise: Noise
    ridges: Ridges


def transport(a: Tensor, b: Tensor, state: Tensor, out: Tensor, job: Job, rule: Rule) -> None:
    """It writes any ridges into a `state` of zeros."""
    _launch(_tiny_transport, a, b, state, out, job, rule)


def gradients(
    a: Tensor, b: Tensor, state: Tensor, upstream: Tensor, outs: Sequence[Tensor | None], job: Job, rule: Rule
) -> None:
    """Fills those of `outs` that are not None."""
    needs, written = tuple(int(t is not None) for t in outs), (a if t is None else t for t in outs)
    _launch(_tiny_transport_gradient, a, b, state, *written, upstream, needs, job, rule)


def _launch(kernel: Any, a: Tensor, *operands: Any) -> None:
    config, count = tuning.THREAD_EACH, a.shape[:-2].numel()
    launch(kernel, config, config.count("BLOCK", count), count, a, *operands, D=a.shape[-1])


@triton.jit
def _tiny_transport(
    count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    job: Job,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_open, missed = pair < count, tl.full((BLOCK,), 0, tl.float64)
    for attempt in range(2):
        if in_any_thread(is_open):
            a, b = load(first, pair, is_open, D), load(second, pair, is_open, D)
            ridges = [[0.0 * missed] * D] * 2
            if attempt == 1:
                ridges = [_dependent(a, job, rule), _dependent(b, job, rule)]
                is_open &= dot(ridges[0], ridges[0]) <= dot(ridges[1], ridges[1])  # no map raises the rank
            x, y = factored(_raised(a, ridges[0]), rule), factored(_raised(b, ridges[1]), rule)
            is_refused = (job.only_definite != 0) & (is_singular(x[1]) | is_singular(y[1]))
            found = scaled(_unweighted(x, y, a, b, job, rule), tl.where(is_refused, float("nan"), 1.0))
            found = added(scaled(found, wide(job.weights[2])), a, wide(job.weights[0]))
            found = symmetric_part(added(found, b, wide(job.weights[1])))
            rounded = [[entry.to(out.dtype.element_ty).to(tl.float64) for entry in row] for row in found]
            misfit = _misfit(rounded, a, b, job)
            if attempt == 1:
                is_open &= misfit < tl.minimum(missed, wide(job.ridges.bound))
                for k in tl.static_range(2 * D):
                    tl.store(state + pair * (1 + 2 * D) + 1 + k, ridges[k // D][k % D], is_open)
            store(out, pair, is_open, found)
            tl.debug_barrier()
            level = largest(diagonal(a)) / wide(job.ridges.like)
            is_mixed = largest([tl.where(v > 0, level - v, 0.0) for v in diagonal(a)]) > 0
            is_open &= (job.is_map != 0) & is_singular(x[1]) & is_mixed & (misfit > wide(job.ridges.misfit))
            missed = misfit


@triton.jit
def _unweighted(x: tl.tuple, y: tl.tuple, a: tl.tuple, b: tl.tuple, job: Job, rule: Rule) -> tl.tuple:
    """Its symmetric part is the map or the cross term."""
    ra, rb = rows_scaled(x[2], x[1]), rows_scaled(y[2], y[1])
    u, s, v = measured(x, y, job.noise)
    q = leftover(x, y, a, b, (u, s, v), job.is_map != 0, job.noise)[0]
    aligned = product(added(product(transposed(u), v), q, 1), rb)
    t = scaled(lifted(x[1], x[2], aligned, lengths(transposed(rb)), rule), y[0] / x[0])
    return chosen(job.is_map != 0, t, scaled(product(transposed(ra), aligned), 2 * x[0] * y[0]))


@triton.jit
def _misfit(t: tl.tuple, a: tl.tuple, b: tl.tuple, job: Job) -> tl.tensor:
    shrink = reciprocals([tl.sqrt(tl.abs(variance)) for variance in diagonal(b)])
    gaps = columns_scaled(rows_scaled(added(product(product(t, a), t), b, -1), shrink), shrink)
    terms = [dot([entry * entry for entry in row], diagonal(a)) for row in rows_scaled(t, shrink)]
    widest = largest([largest([tl.abs(gap) for gap in row]) for row in gaps])
    return widest + wide(job.ridges.eps) * largest(terms)


@triton.jit
def _dependent(a: tl.tuple, job: Job, rule: Rule) -> tl.tuple:
    """A ridge for each variable that is no pivot."""
    pivots, shares = cholesky(symmetric_part(a), wide(rule.level), rule)[3], []
    for j in tl.static_range(len(a)):
        shares += [((pivots & (1 << j)) == 0).to(tl.float64) * wide(job.ridges.share)]
    return shares


@triton.jit
def _raised(a: tl.tuple, shares: tl.tuple) -> tl.tuple:
    out = []
    for i in tl.static_range(len(a)):
        out += [a[i][:i] + [a[i][i] * (1 + shares[i])] + a[i][i + 1 :]]  # noqa: RUF005
    return out


@triton.jit
def _tiny_transport_gradient(
    count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    state: tl.tensor,
    for_a: tl.tensor,
    for_b: tl.tensor,
    upstream: tl.tensor,
    needs: tl.tuple,
    job: Job,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, is_map, ridges = pair < count, job.is_map != 0, []
    for k in tl.static_range(2 * D):
        ridges += [tl.load(state + pair * (1 + 2 * D) + 1 + k, inside, 0.0).to(tl.float64)]
    a, b = (
        _raised(load(first, pair, inside, D), ridges[:D]),
        _raised(load(second, pair, inside, D), ridges[D:]),
    )
    x, y = factored(a, rule), factored(b, rule)
    ra, rb = rows_scaled(x[2], x[1]), rows_scaled(y[2], y[1])
    u, s, v = measured(x, y, job.noise)
    pairing = leftover(x, y, a, b, (u, s, v), is_map, job.noise)
    whole = added(product(transposed(u), v), pairing[0], 1)
    g, aligned = symmetric_part(load(upstream, pair, inside, D)), product(whole, rb)

    for_x, for_aligned = _unlift(x, aligned, g)
    for_x, for_aligned = (
        chosen(is_map, for_x, product(aligned, g)),
        chosen(is_map, for_aligned, product(ra, g)),
    )
    for_p, for_y = cross(for_aligned, rb), product(transposed(whole), for_aligned)
    if in_any_thread(squared_norm(pairing[0]) > 0):
        more = through_leftover(pairing, ra, rb, (u, s, v), for_p)
        for_x, for_y, for_p = added(for_x, more[0], 1), added(for_y, more[1], 1), added(for_p, more[2], 1)
    for_m = through_polar((u, s, v), for_p)

    gain, shrink = wide(job.weights[2]) * y[0] / x[0], 1.0 / x[0]
    if needs[0] != 0:
        z = lifted(x[1], x[2], added(for_x, product(for_m, rb), 1), lengths(transposed(rb)), rule)
        z = scaled(z, gain)
        z = chosen(is_map, scaled(scaled(z, 0.5 * shrink), shrink), z)
        store(for_a, pair, inside, added(_raised(z, ridges[:D]), g, wide(job.weights[0])))
    if needs[1] != 0:
        z = lifted(y[1], y[2], added(for_y, product(transposed(for_m), ra), 1), lengths(transposed(ra)), rule)
        z = scaled(z, wide(job.weights[2]) * tl.where(is_map, 0.5 * shrink, x[0]) / y[0])
        store(for_b, pair, inside, added(_raised(z, ridges[D:]), g, wide(job.weights[1])))


@triton.jit
def _unlift(x: tl.tuple, aligned: tl.tuple, g: tl.tuple) -> tl.tuple:
    null, inverse = null_projector(x[1], x[2]), rows_scaled(x[2], reciprocals(x[1]))
    inside = product(transposed(inverse), aligned)
    across, outside = product(inside, null), product(g, null)
    for_aligned = product(inverse, added(g, outside, 1))
    turning = scaled(product(product(inverse, across), outside), 2.0)
    return added(turning, product(for_aligned, added(inside, transposed(across), 1)), -1), for_aligned
