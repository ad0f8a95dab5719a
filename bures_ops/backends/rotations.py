"""Jacobi's rotations for a long stack of tiny matrices, on one tensor for each entry.

On a CPU, torch calls LAPACK once for each matrix, which takes several times as long.
"""

from itertools import combinations

import torch
from torch import Tensor

from ..tolerances import REDUCTION_NOISE

SWEEPS = 4


def rotated(a: Tensor, with_vectors: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`lapack.eigenpairs` of a flat stack, and which matrices need more sweeps."""
    count, d, _ = a.shape
    planes, pairs = (
        a.permute(1, 2, 0).clone(memory_format=torch.contiguous_format),
        [*combinations(range(d), 2)],
    )
    values, off = [planes[i, i] for i in range(d)], {frozenset(pair): planes[pair] for pair in pairs}
    rows = [*torch.eye(d, d * with_vectors, dtype=a.dtype, device=a.device)[..., None].repeat(1, 1, count)]
    for p, q in pairs * SWEEPS:
        entry, half = off[frozenset((p, q))], (values[q] - values[p]).mul_(0.5)
        tangent = (
            entry / (half * half).addcmul_(entry, entry).sqrt_().copysign_(half).add_(half)
        ).nan_to_num_(0, 0, 0)
        cosine = (tangent * tangent).add_(1).rsqrt_()
        values[p].addcmul_(tangent, entry, value=-1), values[q].addcmul_(tangent, entry), entry.zero_()
        others = [(off[frozenset((p, k))], off[frozenset((q, k))]) for k in range(d) if k not in (p, q)]
        for first, second in others + [(rows[p], rows[q])] * with_vectors:
            moved = first * tangent
            first.addcmul_(second, tangent, value=-1).mul_(cosine), second.add_(moved).mul_(cosine)
    for p, q in pairs:
        is_falling = values[p] > values[q]
        values[p], values[q] = values[p].minimum(values[q]), values[p].maximum(values[q])
        rows[p], rows[q] = rows[q].where(is_falling, rows[p]), rows[p].where(is_falling, rows[q])
    is_left = torch.stack([*off.values()]).abs_().amax(0) > REDUCTION_NOISE * values[-1]
    return torch.stack(values, -1), torch.stack(rows).permute(2, 0, 1).contiguous(), is_left
