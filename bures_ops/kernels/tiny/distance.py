"""`covariance_distance` and its gradient, as in `linalg/covariance.py` and `linalg/alignment.py`.

Tiling: forward gives a thread one pair. Backward gives it one matrix and a share of its partners.
Cost: 1 launch each way, and a sum where shares are several.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..common import tuning
from ..common.launch import launch
from ..common.pairing import Pairing, Side, entries_of, entry_at, summed_sides
from .algebra import (
    added,
    cross,
    in_any_thread,
    lengths,
    load,
    product,
    rows_scaled,
    scaled,
    squared_norm,
    store,
    transposed,
)
from .jacobi import singular_values
from .rank import Rule, factored, lifted


def distance(a: Tensor, b: Tensor, out: Tensor, pairing: Pairing, is_table: bool, rule: Rule) -> None:
    config, count = tuning.THREAD_EACH, out.numel()
    operands = a, b, out, pairing, count, int(is_table), rule
    launch(_tiny_distance, config, config.count("BLOCK", count), *operands, D=a.shape[-1])


def gradients(
    a: Tensor, b: Tensor, upstream: Tensor, outs: Sequence[Tensor | None], pairing: Pairing, rule: Rule
) -> None:
    """Fills those of `outs` that are not None."""
    config = tuning.THREAD_EACH
    with summed_sides(a, b, outs, pairing, tuning.BUSY_THREADS) as sides:
        programs = [config.count("BLOCK", side.count * side.shares) for side in sides]
        operands = sides[0], sides[-1], programs[0], upstream, rule
        launch(_tiny_distance_gradient, config, sum(programs), *operands, D=a.shape[-1])


@triton.jit
def _tiny_distance(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    pairing: Pairing,
    count: tl.tensor,
    is_table: tl.tensor,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < count
    row, column = entry_at(pair, pairing.pairs, pairing.own), entry_at(pair, pairing.pairs, pairing.other)
    value = tl.full((BLOCK,), 0, tl.float64)
    if in_any_thread(inside & ((row < column) | (is_table == 0))):
        value = _distance(load(first, row, inside, D), load(second, column, inside, D), rule)
    tl.store(out + pair, value, inside)


@triton.jit
def _distance(a: tl.tuple, b: tl.tuple, rule: Rule) -> tl.tensor:
    are_equal = squared_norm([[(x != 0).to(tl.float64) for x in row] for row in added(a, b, -1)]) == 0
    size_a, sa, va = factored(a, rule)
    size_b, sb, vb = factored(b, rule)
    ra, rb = rows_scaled(va, sa), rows_scaled(vb, sb)
    p = _polar(cross(ra, rb))
    turned = product(p, rb)
    dropped = added(rb, product(transposed(p), turned), -1)
    value = squared_norm(added(scaled(ra, size_a), turned, -size_b)) + squared_norm(scaled(dropped, size_b))
    return tl.where(are_equal, size_a * 0.0, value)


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
    share, entry = thread // side.count, thread % side.count
    inside = share < side.shares
    size, s, v = factored(load(side.own, entry, inside, D), rule)
    r = rows_scaled(v, s)

    # As in `Covariances.slopes`: Ra - P Rb, and the size of the terms in each of its columns.
    slope = scaled(r, 0.0)
    terms = slope[:1]
    for start in range(0, side.partners, side.shares):
        partner = start + share
        meets = inside & (partner < side.partners)
        place, pair = entries_of(side, entry, partner)
        weight = tl.load(upstream + pair, meets, 0.0).to(tl.float64)
        size_b, sb, vb = factored(load(side.other, place, meets, D), rule)
        rb = rows_scaled(vb, sb)
        turned = product(_polar(cross(r, rb)), rb)
        slope = added(slope, added(scaled(r, size), turned, -size_b), weight)
        sizes = added(scaled([lengths(transposed(r))], size), [lengths(transposed(rb))], size_b)
        terms = added(terms, sizes, tl.abs(weight))
    store(side.out, thread, inside, scaled(lifted(s, v, slope, terms[0], rule), 1.0 / size))


@triton.jit
def _polar(m: tl.tuple) -> tl.tuple:
    u, _, v = singular_values(m)
    return product(transposed(u), v)
