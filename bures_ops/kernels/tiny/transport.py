"""The transport map and the geodesic's cross term between definite matrices. Any other pair is refused.

With Ra Rb^T = U^T S V, the rows J = U Ra and N = U Ra^-T give T = N^T S N and A T = J^T S N. For an upstream
G of T, let Y be N G N^T with each entry divided by si + sj. The gradients are -N^T S Y S N and J^T Y J.

Tiling: a thread takes one pair. Backward keeps nothing and decomposes it again. Cost: 1 launch each way.
"""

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
    chosen,
    cross,
    in_any_thread,
    largest,
    load,
    mirrored,
    over_sums,
    product,
    rows_scaled,
    scaled,
    store,
    symmetric_part,
    transposed,
    weighed,
)
from .jacobi import singular_values
from .rank import Rule, cholesky, screened


class Job(NamedTuple):
    count: Any
    is_map: Any
    needs_a: Any
    needs_b: Any
    span: Any  # the least ratio of singular values, in either factor and in their product


def transport(
    is_map: bool,
    inputs: Sequence[Tensor],
    upstream: Tensor | None,
    outs: Sequence[Tensor | None],
    rule: Rule,
    span: float,
) -> Tensor:
    """Fills the first of `outs` with the result, or those not None with the gradients for `upstream`.

    Gives, by program, whether it refused a pair.
    """
    (a, b), config, d = inputs, tuning.THREAD_EACH, inputs[0].shape[-1]
    needs_a, needs_b = (int(upstream is not None and t is not None) for t in outs)
    job = Job(a.numel() // (d * d), int(is_map), needs_a, needs_b, span)
    refusals = a.new_empty(config.count("BLOCK", job.count), dtype=torch.int32)
    tensors = (a if t is None else t for t in (upstream, *outs))
    launch(_tiny_transport, config, len(refusals), a, b, *tensors, refusals, job, rule, D=d)
    return refusals


@triton.jit
def _tiny_transport(
    first: tl.tensor,
    second: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    for_b: tl.tensor,
    refusals: tl.tensor,
    job: Job,
    rule: Rule,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, is_map = pair < job.count, job.is_map != 0
    size_a, sa, va = _definite(load(first, pair, inside, D), job, rule)
    size_b, sb, vb = _definite(load(second, pair, inside, D), job, rule)
    u, s, _ = singular_values(cross(rows_scaled(va, sa), rows_scaled(vb, sb)))
    is_done = (size_a > 0) & (size_b > 0) & _is_narrow(s, job)
    tl.store(refusals + tl.program_id(0), in_any_thread(inside & ~is_done).to(tl.int32))
    gain = tl.where(is_done, size_b / size_a, float("nan"))
    j, n = product(u, rows_scaled(va, sa)), product(u, rows_scaled(va, [1.0 / x for x in sa]))
    sn = rows_scaled(n, s)
    if job.needs_a + job.needs_b == 0:
        crossed = scaled(symmetric_part(product(transposed(j), sn)), 2 * size_a * size_a)
        store(out, pair, inside, scaled(chosen(is_map, weighed(n, s), crossed), gain))
    else:
        g = symmetric_part(load(upstream, pair, inside, D))
        # The cross term hands T the upstream A G + G A, and N A is J.
        y = over_sums(symmetric_part(cross(product(chosen(is_map, n, scaled(j, 2.0)), g), n)), s)
        shrink = tl.where(is_map, 1.0 / size_a, 1.0)
        if job.needs_b != 0:
            z = mirrored(product(transposed(j), product(y, j)))
            store(for_b, pair, inside, scaled(scaled(z, shrink / gain), shrink))
        if job.needs_a != 0:
            direct = scaled(product(n, g), tl.where(is_map, 0.0, 2.0))
            z = symmetric_part(product(transposed(sn), added(direct, product(y, sn), -1)))
            store(out, pair, inside, scaled(scaled(z, shrink * gain), shrink))


@triton.jit
def _definite(given: tl.tuple, job: Job, rule: Rule) -> tl.tuple:
    """As `factored`, but `size` is NaN unless the matrix is definite and narrow."""
    a, size, is_definite = screened(given, rule)
    _, s, v = singular_values(cholesky(a, wide(0.0), rule)[0])
    return tl.where(is_definite & _is_narrow(s, job), size, float("nan")), s, v


@triton.jit
def _is_narrow(s: tl.tuple, job: Job) -> tl.tensor:
    return -largest([-x for x in s]) > largest(s) * wide(job.span)
