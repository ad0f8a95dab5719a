"""`covariance_distance` and its gradient, as in `linalg/covariance.py` and `linalg/alignment.py`.

Tiling: forward gives a thread one pair. Backward gives it one matrix and a share of its partners, so
broadcast pairs need no memory and no atomics. Cost: 1 launch each way, and a sum where shares are several.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.tiles import wide
from .algebra import (
    added,
    cross,
    diagonal,
    load,
    product,
    rows_scaled,
    scaled,
    squared_norm,
    store,
    symmetric_part,
    transposed,
)
from .jacobi import singular_values
from .rank import Rule, factored, null_projector

# Neighbouring leading dimensions that broadcast alike count as one.
MOST_DIMENSIONS = 4


class Pairing(NamedTuple):
    """The leading dimensions of both sides and of the pairs, last first, merged and padded with ones."""

    own: Any
    other: Any
    pairs: Any


class Side(NamedTuple):
    """What one gradient's threads work on. `out` has a copy of `own` for each share."""

    own: Any
    other: Any
    out: Any
    pairing: Pairing
    count: Any
    partners: Any  # of each matrix
    shares: Any


def pairing_of(own: Sequence[int], other: Sequence[int]) -> Pairing | None:
    """None if the kernels cannot index these leading dimensions."""
    sizes = [both for both in zip(own[::-1], other[::-1], strict=True) if both != (1, 1)]
    runs = itertools.groupby(sizes, lambda both: (both[0] == 1, both[1] == 1))
    merged = [tuple(map(math.prod, zip(*run, strict=True))) for _, run in runs]
    if len(merged) > MOST_DIMENSIONS or math.prod(map(max, merged)) >= 2**30:
        return None
    merged += [(1, 1)] * (MOST_DIMENSIONS - len(merged))
    first, second = zip(*merged, strict=True)
    return Pairing(first, second, tuple(map(max, merged)))


def distance(a: Tensor, b: Tensor, out: Tensor, pairing: Pairing, rule: Rule) -> None:
    config, count = tuning.THREAD_EACH, out.numel()
    launch(
        _tiny_distance, config, config.count("BLOCK", count), a, b, out, pairing, count, rule, D=a.shape[-1]
    )


def gradients(
    a: Tensor, b: Tensor, upstream: Tensor, outs: Sequence[Tensor | None], pairing: Pairing, rule: Rule
) -> None:
    """Fills those of `outs` that are not None."""
    config, sides, sums = tuning.THREAD_EACH, [], []
    swapped = Pairing(pairing.other, pairing.own, pairing.pairs)
    for own, other, out, sizes in zip((a, b), (b, a), outs, (pairing, swapped), strict=True):
        if out is not None:
            count = math.prod(sizes.own)
            partners = upstream.numel() // count
            shares = min(partners, max(tuning.BUSY_THREADS // count, 1))
            parts = out if shares == 1 else out.new_empty((shares, *out.shape))
            sides.append(Side(own, other, parts, sizes, count, partners, shares))
            sums += [(parts, out)] * (shares > 1)
    programs = [config.count("BLOCK", side.count * side.shares) for side in sides]
    operands = sides[0], sides[-1], programs[0], upstream, rule
    launch(_tiny_distance_gradient, config, sum(programs), *operands, D=a.shape[-1])
    for parts, out in sums:
        torch.sum(parts, 0, out=out)


@triton.jit
def _tiny_distance(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    pairing: Pairing,
    count: tl.tensor,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < count
    a = load(first, _entry(pair, pairing.pairs, pairing.own), inside, D)
    b = load(second, _entry(pair, pairing.pairs, pairing.other), inside, D)
    are_equal = squared_norm([[(x != 0).to(tl.float64) for x in row] for row in added(a, b, -1)]) == 0
    size_a, sa, va = factored(a, rule)
    size_b, sb, vb = factored(b, rule)
    ra, rb = rows_scaled(va, sa), rows_scaled(vb, sb)
    p = _polar(cross(ra, rb))
    turned = product(p, rb)
    dropped = added(rb, product(transposed(p), turned), -1)
    value = squared_norm(added(scaled(ra, size_a), turned, -size_b)) + squared_norm(scaled(dropped, size_b))
    tl.store(out + pair, tl.where(are_equal, size_a * 0.0, value), inside)


@triton.jit
def _tiny_distance_gradient(
    side: Side,
    second: Side,
    programs: tl.tensor,
    upstream: tl.tensor,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program >= programs:
        side, program = second, program - programs
    thread = program * BLOCK + tl.arange(0, BLOCK)
    share, entry, sizes = thread // side.count, thread % side.count, side.pairing
    inside = share < side.shares
    size, s, v = factored(load(side.own, entry, inside, D), rule)
    r = rows_scaled(v, s)
    spread = []  # the dimensions along which this side is broadcast
    for k in tl.static_range(len(sizes.own)):
        spread += [sizes.pairs[k] // sizes.own[k]]

    # As in `Covariances.slopes`: Ra - P Rb, and the size of the terms in each of its columns.
    slope = scaled(r, 0.0)
    terms = slope
    for start in range(0, side.partners, side.shares):
        partner = start + share
        meets = inside & (partner < side.partners)
        place = _entry(entry, sizes.own, sizes.other) + _entry(partner, spread, sizes.other)
        pair = _entry(entry, sizes.own, sizes.pairs) + _entry(partner, spread, sizes.pairs)
        weight = tl.load(upstream + pair, meets, 0.0).to(tl.float64)
        size_b, sb, vb = factored(load(side.other, place, meets, D), rule)
        rb = rows_scaled(vb, sb)
        turned = product(_polar(cross(r, rb)), rb)
        slope = added(slope, added(scaled(r, size), turned, -size_b), weight)
        terms = added(terms, added(scaled(_lengths(r), size), _lengths(rb), size_b), tl.abs(weight))

    w = product(transposed(rows_scaled(v, [tl.where(si > 0, 1.0 / si, 0.0) for si in s])), slope)
    across = product(w, null_projector(s, v))
    inner = _graded_symmetric_part(added(w, across, -1), diagonal(rows_scaled(terms, _lengths(r)[0])), rule)
    store(side.out, thread, inside, scaled(added(inner, symmetric_part(across), 2), 1.0 / size))


@triton.jit
def _entry(index: tl.tensor, box: tl.tuple, stack: tl.tuple) -> tl.tensor:
    """Which entry of a stack lies at this cell of a box. Either may have ones where the other does not."""
    entry, stride = tl.zeros_like(index), 1
    for k in tl.static_range(len(box)):
        entry += index % box[k] * tl.where(stack[k] == 1, 0, stride)
        index, stride = index // box[k], stride * stack[k]
    return entry


@triton.jit
def _polar(m: tl.tuple) -> tl.tuple:
    u, _, v = singular_values(m)
    return product(transposed(u), v)


@triton.jit
def _lengths(r: tl.tuple) -> tl.tuple:
    """Those of the columns, in every row."""
    lengths = [tl.sqrt(squared_norm([column])) for column in transposed(r)]
    return [lengths for _ in r]


@triton.jit
def _graded_symmetric_part(z: tl.tuple, sizes: tl.tuple, rule: Rule) -> tl.tuple:
    """As in `linalg/symmetric.py`."""
    better = []
    for i in tl.static_range(len(z)):
        row = []
        for j in tl.static_range(len(z)):
            row += [tl.where(sizes[j] > wide(rule.grade) * sizes[i], z[j][i], z[i][j])]
        better += [row]
    return symmetric_part(better)
