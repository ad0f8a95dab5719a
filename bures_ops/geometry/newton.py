"""Newton's method for a barycentre whose members are large in different variables.

If no member is large in both of two variables, their covariance in S hardly changes the cost, and the plain
step hardly moves it. The cost is convex in S = R^T (I + 2 E) R. With R Ri^T = U diag(s) V^T, its curvature is

    E -> the sum of wi U ((U^T E U) * 2 sa sb / (sa + sb)) U^T,

in which nothing cancels. That map is solved as a dense matrix, which takes d^4 numbers.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends.formulas import reciprocal_or_zero
from ..linalg.blocks import blockwise
from ..linalg.route import Tensors
from ..linalg.symmetric import diagonal, eigenpairs, graded_symmetric_part, identity, outer, outer_sum
from ..tolerances import NEWTON_GOAL, NEWTON_RIDGE, NEWTON_STRIDE, STIFF
from .turns import Slope

LARGEST = 64


def is_needed(parts: Tensor) -> Tensor:
    """Whether two variables owe their size to different members, given each member's part of each."""
    parts = parts * reciprocal_or_zero(torch.linalg.vector_norm(parts, dim=-2, keepdim=True))
    are_apart = (parts.mT @ parts < STIFF) & outer(parts.any(-2))
    return are_apart.any((-2, -1)) & (parts.shape[-1] <= LARGEST)


def step_for(force: Tensor, x: Tensor, shares: Tensor, slope: Slope) -> Tensor:
    """The symmetric E for which u = E X solves u = force + J u, up to a rotation."""

    def solve(source: Tensor, shares: Tensor, left: Tensor, s: Tensor) -> Tensors:
        weights = 2 * outer(s) * reciprocal_or_zero(outer_sum(s)) * shares[..., None, None]
        (n, k), table = shares.shape, source.new_zeros(len(source), d * d, d * d)
        for member in range(k):
            pairs = outer(left[:, member]).flatten(-2)
            table.baddbmm_(pairs.mT, weights[:, member] @ pairs)
        # The unknowns are the entries on and above the diagonal.
        table, (i, j), (p, q) = table.view(n, d, d, d, d), upper[:, :, None], upper[:, None]
        matrix = table[:, i, p, j, q].add_(table[:, i, q, j, p])
        diagonal(matrix).mul_(1 + NEWTON_RIDGE).masked_fill_(diagonal(matrix) == 0, 1)
        factor, half = torch.linalg.cholesky_ex(matrix).L, torch.zeros_like(source)
        half[:, upper[0], upper[1]] = torch.cholesky_solve(source[:, upper[0], upper[1], None], factor)[
            ..., 0
        ]
        return [half + half.mT]

    d = x.shape[-1]
    upper = torch.triu_indices(d, d, device=x.device)
    source = graded_symmetric_part(force @ x.mT, torch.linalg.vector_norm(x, dim=-1))
    return blockwise(solve, x.shape[:1], d**4, (source, shares, slope.left, slope.values))[0]


def pull_back(e: Tensor, x: Tensor, left: Tensor, right: Tensor, s: Tensor) -> Tensors:
    """The gradients for a member's factor and for its share. E can be huge, so nothing may cancel."""
    turned, y = left @ e, left @ x
    core = turned @ left.mT
    shares = s[..., :, None] * reciprocal_or_zero(outer_sum(s))
    outside = (turned @ x - core @ y) * ((s > 0).sum(-1) < x.shape[-1])[..., None, None]
    return 2 * right.mT @ ((core * shares) @ y + outside), (diagonal(core) * s).sum(-1)


def minimised(linearise: Callable[[Tensor], tuple[Tensor, Slope]], x: Tensor, shares: Tensor) -> Tensors:
    """R, and a change of 0 where it was found. `linearise` gives G(R) and the slopes."""
    before, is_done = x.new_full(x.shape[:1], torch.inf), x[:, 0, 0].isnan()
    for _ in range(NEWTON_GOAL.hopeless):
        end, slope = linearise(x)
        e = 2 * step_for(end - x, x, shares, slope).nan_to_num(0, 0, 0)
        length = eigenpairs(e)[0].abs().amax(-1)
        stride = (NEWTON_STRIDE / length).clamp_max(1) * ~is_done
        # A triangular factor keeps the rows of R graded.
        x = torch.linalg.cholesky_ex(identity(e) + stride[:, None, None] * e).L.mT @ x
        is_done |= (length < NEWTON_GOAL.change) | ((length < NEWTON_GOAL.stalled) & (length > before / 2))
        if is_done.all():
            break
        before = length
    return x, torch.zeros_like(before).masked_fill_(~is_done, torch.inf)
