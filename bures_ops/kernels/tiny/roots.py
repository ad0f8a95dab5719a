"""`sqrtm` and `inv_sqrtm`, and their gradients by the table in `linalg/roots.py`.

Tiling: a thread takes one matrix. Backward keeps nothing and decomposes it again. Cost: 1 launch each way.
"""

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
    identity,
    in_any_thread,
    largest,
    load,
    mirrored,
    product,
    reciprocals,
    rows_scaled,
    scaled,
    store,
    symmetric_part,
    transposed,
    weighed,
)
from .jacobi import eigenvalues, singular_values
from .rank import Rule, cholesky, factored, nan_if_negative, null_projector, screened


class Cuts(NamedTuple):
    """The shares of the largest eigenvalue up to which the inverse root drops them."""

    definite: Any
    singular: Any
    like: Any  # the ratio of variances up to which a singular matrix is cut as it is


def root(a: Tensor, upstream: Tensor | None, out: Tensor, rule: Rule, cuts: Cuts | None) -> None:
    """Fills `out` with the root, or its gradient for an `upstream`. With `cuts` it is the inverse root."""
    d, config = a.shape[-1], tuning.THREAD_EACH
    count = a.numel() // (d * d)
    kernel, numbers = (_tiny_root, [rule]) if cuts is None else (_tiny_inverse_root, [rule, cuts])
    operands = a, a if upstream is None else upstream, out, count, *numbers
    launch(kernel, config, config.count("BLOCK", count), *operands, D=d, BACKWARD=upstream is not None)


@triton.jit
def _tiny_root(
    stack: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = entry < count
    size, s, v = factored(load(stack, entry, inside, D), rule)
    if BACKWARD:
        g = symmetric_part(load(upstream, entry, inside, D))
        store(out, entry, inside, scaled(_root_slope(s, v, g), 1.0 / size))
    else:
        store(out, entry, inside, scaled(weighed(v, s), size))


@triton.jit
def _tiny_inverse_root(
    stack: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rule: Rule,
    cuts: Cuts,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = entry < count
    a, size, is_definite = screened(load(stack, entry, inside, D), rule)
    # A truncated factor would move the input's rounding into the small eigenvalues, so A itself is cut.
    values, v = eigenvalues(a)
    shrink = 1.0 / nan_if_negative(size, values, rule)
    share = tl.where(is_definite, wide(cuts.definite), wide(cuts.singular))
    units = _units(a, values, ~is_definite & (cuts.definite == 0), rule, cuts)
    is_scaled = largest([tl.abs(unit - 1.0) for unit in units]) > 0
    per_unit = [1.0 / unit for unit in units]
    if in_any_thread(is_scaled):
        a = _both_ways(a, per_unit)
        values, v = eigenvalues(a)
    threshold = tl.maximum(largest(values) * share, 0.0)
    inverses = [_inverse_root(x, threshold) for x in values]
    if BACKWARD:
        g, for_logarithms = symmetric_part(load(upstream, entry, inside, D)), [0.0 * x for x in values]
        if in_any_thread(is_scaled):
            _, s, axes = singular_values(columns_scaled(rows_scaled(v, inverses), per_unit))
            half = product(weighed(v, inverses), _both_ways(_root_slope(s, axes, g), per_unit))
            g = chosen(is_scaled, added(half, transposed(half), 1), g)
            for_logarithms = diagonal(product(weighed(v, inverses), half))
        z = _in_the_basis(v, [[_inverse_slope(x, y, threshold) for y in values] for x in values], g)
        along = rows_scaled(added(product(a, z), rows_scaled(identity(a), for_logarithms), 1), diagonal(a))
        z = chosen(
            is_scaled, _both_ways(added(z, rows_scaled(identity(a), diagonal(along)), -1), per_unit), z
        )
        store(out, entry, inside, scaled(scaled(scaled(z, shrink), shrink), shrink))
    else:
        w = weighed(v, inverses)
        if in_any_thread(is_scaled):
            _, s, axes = singular_values(columns_scaled(rows_scaled(v, inverses), per_unit))
            w = chosen(is_scaled, weighed(axes, s), w)
        store(out, entry, inside, scaled(w, shrink))


@triton.jit
def _units(a: tl.tuple, values: tl.tuple, is_singular: tl.tensor, rule: Rule, cuts: Cuts) -> tl.tuple:
    """As in `linalg/roots.py`: A's deviations if cutting A itself would lose rank, and otherwise ones."""
    peak, threshold = largest(diagonal(a)), largest(values) * wide(cuts.singular)
    variances = [tl.where(x > peak * wide(rule.faintest), x, peak) for x in diagonal(a)]
    is_mixed = largest([peak - x * wide(cuts.like) for x in variances]) > 0
    kept = [(x > threshold).to(tl.float64) for x in values]
    loses = is_singular & is_mixed & (dot(kept, kept) < cholesky(a, wide(rule.level), rule)[2])
    return [tl.where(loses, tl.sqrt(x), 1.0) for x in variances]


@triton.jit
def _both_ways(a: tl.tuple, weights: tl.tuple) -> tl.tuple:
    return mirrored(columns_scaled(rows_scaled(a, weights), weights))


@triton.jit
def _root_slope(s: tl.tuple, v: tl.tuple, g: tl.tuple) -> tl.tuple:
    slopes = [[tl.where(si + sj > 0, 1.0 / (si + sj), 0.0) for sj in s] for si in s]
    inverse = weighed(v, reciprocals(s))
    across = symmetric_part(product(inverse, product(g, null_projector(s, v))))
    return added(_in_the_basis(v, slopes, g), across, 2)


@triton.jit
def _inverse_root(value: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(value > threshold, 1.0 / tl.sqrt(value), 0.0)


@triton.jit
def _inverse_slope(x: tl.tensor, y: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The divided difference of `_inverse_root`, in a form that does not cancel."""
    fx, fy = _inverse_root(x, threshold), _inverse_root(y, threshold)
    are_kept = (fx > 0) & (fy > 0)
    slope = tl.where(are_kept, -(fx * fy) * (fx * fy), fx - fy) / tl.where(are_kept, fx + fy, x - y)
    return tl.where(fx + fy > 0, slope, 0.0)


@triton.jit
def _in_the_basis(v: tl.tuple, slopes: tl.tuple, g: tl.tuple) -> tl.tuple:
    """G with each of its entries in the basis of V's rows multiplied by a slope."""
    turned, weighted = mirrored(cross(product(v, g), v)), []
    for i in tl.static_range(len(v)):
        row = []
        for j in tl.static_range(len(v)):
            row += [turned[i][j] * slopes[i][j]]
        weighted += [row]
    return mirrored(product(transposed(v), product(mirrored(weighted), v)))
