"""Pairs of matrices whose leading dimensions broadcast, indexed in place.

A gradient's worker takes one matrix and a share of its partners, so the pairs need no memory and no atomics.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Neighbouring leading dimensions that broadcast alike count as one.
MOST_DIMENSIONS = 4


class Pairing(NamedTuple):
    """The leading dimensions of both sides and of the pairs, last first, merged and padded with ones."""

    own: Any
    other: Any
    pairs: Any


class Side(NamedTuple):
    """What the workers for one output share. `out` has `count` entries for each share, laid out as `box`."""

    own: Any
    other: Any
    out: Any
    pairing: Pairing
    box: Any
    count: Any
    partners: Any  # of each entry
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


def each_pair(a: Tensor, b: Tensor, out: Tensor, pairing: Pairing) -> Side:
    return Side(a, b, out, pairing, pairing.pairs, math.prod(pairing.pairs), 1, 1)


@contextlib.contextmanager
def summed_sides(
    a: Tensor, b: Tensor, outs: Sequence[Tensor | None], pairing: Pairing, workers: int
) -> Iterator[list[Side]]:
    """A side for each of `outs` that is not None, split for about so many workers. Then sums the shares."""
    sides, sums = [], []
    swapped = Pairing(pairing.other, pairing.own, pairing.pairs)
    for own, other, out, sizes in zip((a, b), (b, a), outs, (pairing, swapped), strict=True):
        if out is not None:
            count = math.prod(sizes.own)
            partners = math.prod(sizes.pairs) // count
            shares = min(partners, max(workers // count, 1))
            parts = out if shares == 1 else out.new_empty((shares, *out.shape))
            sides.append(Side(own, other, parts, sizes, sizes.own, count, partners, shares))
            sums += [(parts, out)] * (shares > 1)
    yield sides
    for parts, out in sums:
        torch.sum(parts, 0, out=out)


@triton.jit
def own_entry(side: Side, entry: tl.tensor) -> tl.tensor:
    return entry_at(entry, side.box, side.pairing.own)


@triton.jit
def entries_of(side: Side, entry: tl.tensor, partner: tl.tensor) -> tl.tuple:
    """Where a partner lies in the other stack, and where the pair lies."""
    sizes, spread = side.pairing, []  # the dimensions along which the output is summed
    for k in tl.static_range(len(side.box)):
        spread += [sizes.pairs[k] // side.box[k]]
    place = entry_at(entry, side.box, sizes.other) + entry_at(partner, spread, sizes.other)
    return place, entry_at(entry, side.box, sizes.pairs) + entry_at(partner, spread, sizes.pairs)


@triton.jit
def entry_at(index: tl.tensor, box: tl.tuple, stack: tl.tuple) -> tl.tensor:
    """Which entry of a stack lies at this cell of a box. Either may have ones where the other does not."""
    entry, stride = index * 0, 1
    for k in tl.static_range(len(box)):
        entry += index % box[k] * tl.where(stack[k] == 1, 0, stride)
        index, stride = index // box[k], stride * stack[k]
    return entry
