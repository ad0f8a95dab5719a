"""The barycentre S = R^T R of covariances Ri^T Ri, and its gradient.

R is the fixed point of G(R) = sum of wi Pi Ri, where Pi is the polar factor of R Ri^T: each factor is turned
to face R, and they are averaged. For S this is the iteration of Alvarez-Esteban et al. (2016), but on
factors it inverts nothing and squares no condition number.

The derivative J of G is its own adjoint. So a gradient g for R is the gradient u = g + J u for G, which is
another fixed point, and no step of the first iteration is stored.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from ..linalg.covariance import Options, factored
from ..linalg.factor import factor_matrix
from ..linalg.route import Route, Spec
from ..linalg.symmetric import symmetric_part
from . import definite
from .fixed_point import Goal, settle
from .stacks import joint, product, spread, summed
from .turns import Slope, deviations, graded_turns, lifted, linearised, rational_turns

F32, F64 = torch.float32, torch.float64
# By the input's dtype and the wide one: the change in an entry of S, as a share of its two deviations.
GOALS = {(F32, F64): Goal(3e-9, 3e-9), (F64, F64): Goal(1e-14, 1e-12), (F32, F32): Goal(1e-6, 1e-5)}
# On so few elements a quick step costs less than its bookkeeping, so several count as one.
CHEAP_ELEMENTS, CHEAP_STEPS = 1000, 3
# When the quick steps hand over to the careful ones.
QUICK = Goal(0, 1e-6, 30)
# The change in a column of u, as a share of its length.
GRADIENT_GOALS = {F32: Goal(1e-6, 1e-4, 100), F64: Goal(1e-11, 1e-6, 100)}
# A u that is this many times g has only met the rounding of a singular I - J.
MOST_GROWTH = 1e7

Advance = Callable[..., Sequence[Tensor]]


class Members(NamedTuple):
    """A flat stack of n problems, each scaled so that its weighted factors' norms add up to 1."""

    r: Tensor  # (n, k, the highest rank, d), each of unit norm
    ranks: Tensor  # (n, k)
    shares: Tensor  # (n, k)
    total: Tensor  # (n, 1, 1): what the problem was divided by

    @classmethod
    def of(cls, r: Tensor, sizes: Tensor, weights: Tensor) -> "Members":
        r, shares = r.reshape(-1, *r.shape[-3:]), (sizes * weights).reshape(-1, sizes.shape[-1])
        ranks, total = r.any(-1).sum(-1), shares.sum(-1, keepdim=True)
        rows = r[..., : max(int(ranks.max()), 1), :].contiguous()
        return cls(rows, ranks, shares * reciprocal_or_zero(total), total[..., None])


class Barycenter(Route):
    """Its inputs have shapes (..., k, d, d) and (..., k, 1, 1). The weights are wide, and add up to 1."""

    name, inputs, state, needs_result = "barycenter", ("covariances", "weights"), ("r",), False

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        covariances, weights = inputs
        if len(covariances.shape) < 3:
            raise ValueError(f"a barycentre needs a stack of matrices, got shape {tuple(covariances.shape)}")
        k, _, d = covariances.shape[-3:]
        return [covariances.each(d, d), Spec((*weights.shape[:-3], k, 1, 1), wide)]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        (covariances, dtype), (weights, _) = inputs
        shape = (*joint(covariances[:-3], weights[:-3]), *covariances[-2:])
        return [Spec(shape, dtype), Spec(shape, wide)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        covariances, weights = inputs[0], inputs[1][..., 0, 0]
        if (weights < 0).any() or not weights.any(-1).all():
            raise ValueError("weights must not be negative, nor all zero")

        def solve(r: Tensor, sizes: Tensor, weights: Tensor) -> list[Tensor]:
            members = Members.of(r, sizes, weights)
            centre = _centre(backend, members, covariances.dtype).mul_(members.total)
            centre = centre.reshape(*r.shape[:-3], *r.shape[-2:]).clone()
            return [symmetric_part(product(backend, centre.mT, centre)).to(covariances.dtype), centre]

        sides, problems = factored(backend, covariances), joint(covariances.shape[:-3], weights.shape[:-1])
        given = sides.r, sides.size, weights
        return list(summed(solve, problems, _elements(covariances), given, [problems] * 2))

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        covariances, weights = inputs[0], inputs[1][..., 0, 0]

        def slopes(g: Tensor, centre: Tensor, r: Tensor, sizes: Tensor, weights: Tensor) -> list[Tensor]:
            members = Members.of(r, sizes, weights)
            for_centre = 2 * product(backend, centre, symmetric_part(g.to(r.dtype)))
            u, each, p, slope = response(backend, members, centre, for_centre, g.dtype)
            u = spread(u[:, None], members.shares.shape)
            direct = product(backend, p.mT, u)
            for_m = slope.at(backend, product(backend, u, members.r.mT))
            rows = torch.zeros_like(r)
            rows[..., : members.r.shape[-2], :] = (direct + product(backend, for_m.mT, each)).view(
                *sizes.shape, *members.r.shape[-2:]
            )
            for_weights = (direct * members.r).sum((-2, -1)).view_as(sizes) * sizes
            lengths = torch.linalg.vector_norm(centre, dim=-2)[..., None, :].expand(r.shape[:-1])
            return [rows.mul_(weights[..., None, None] / 2), lengths, for_weights]

        sides = factored(backend, covariances)
        given = upstream, *state, sides.r, sides.size, weights
        leading = [covariances.shape[:-3]] * 2 + [weights.shape[:-1]]
        rows, lengths, for_weights = summed(
            slopes, upstream.shape[:-2], _elements(covariances), given, leading
        )
        for_covariances = [lifted(backend, sides, rows, lengths)] if needs[0] else []
        return for_covariances + [for_weights[..., None, None]] * needs[1]


def _elements(covariances: Tensor) -> int:
    k, _, d = covariances.shape[-3:]
    return (k + 2) * d * d  # the iteration's history is about that of two more members


def _centre(backend: Backend, members: Members, dtype: torch.dtype) -> Tensor:
    """R, from the factor of a plain mean, whose range and grading it keeps.

    A backend's quick steps have more rounding. Where that stalls them, the careful ones finish.
    """

    def by_turns(turns: Advance, x: Tensor, r: Tensor, ranks: Tensor, shares: Tensor) -> list[Tensor]:
        m = product(backend, spread(x[:, None], shares.shape), r.mT)
        (p,) = turns(m, ranks)
        return [_mixed(shares, product(backend, p, r))]

    def by_maps(x: Tensor, large: Tensor, slopes: Tensor, *context: Tensor) -> Sequence[Tensor]:
        square = product(backend, x.mT, x)[:, None]
        planned = definite.plan_for(backend, definite.DISTANCE, F64, square.shape, large.shape)
        assert planned is not None
        maps, any_refused = definite.weighted_maps(*planned, square, large, slopes)
        end = product(backend, x, maps[:, 0])
        return backend.amend(end[:, 0, 0].isnan(), [end], carefully, x, *context) if any_refused else [end]

    def settled(
        advance: Advance, goal: Goal, x: Tensor, scales: Tensor, *context: Tensor
    ) -> Sequence[Tensor]:
        def step(x: Tensor, scales: Tensor, *context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            (end,) = advance(x, *context)
            cost = torch.add(x, end, alpha=-2).mul_(x).sum((1, 2))
            for _ in range(CHEAP_STEPS - 1 if is_cheap else 0):
                x, (end,) = end, advance(end, *context)
            change = product(backend, (end * scales).mT, (end - x).mul_(scales)).abs_().amax((1, 2))
            return end, change, cost

        is_cheap = advance is not carefully and members.r.numel() <= CHEAP_ELEMENTS
        return settle(step, x, scales, [scales, *context], goal)

    r, ranks, shares, _ = members
    squares, goal = product(backend, r.mT, r), GOALS[dtype, r.dtype]
    carefully = functools.partial(by_turns, functools.partial(graded_turns, backend))
    start = factor_matrix(backend, _mixed(shares, squares))[0]
    context = [r, ranks.minimum(start.rank[:, None]), shares]
    # No turn changes a column's length, so this bounds the deviations of S.
    scales = reciprocal_or_zero(shares[:, None] @ deviations(squares))
    x, change = start.r, shares.new_full((len(r),), torch.inf)
    if definite.takes_lanes(backend, r.shape[-1]) and (context[1] == r.shape[-1]).all():
        quick = definite.enlarged(squares), shares / -definite.GAIN, *context
        x, change = settled(by_maps, QUICK._replace(change=goal.change), x, scales, *quick)
    elif backend.is_rational:
        quickly = functools.partial(by_turns, functools.partial(rational_turns, backend, dtype))
        x, change = settled(quickly, QUICK._replace(change=goal.change), x, scales, *context)
    finish = functools.partial(settled, carefully, goal)
    x, change = backend.amend(change > goal.stalled, [x, change], finish, x, scales, *context)
    return _unless_failed(x, change > goal.stalled)


def _unless_failed(x: Tensor, failed: Tensor) -> Tensor:
    if not failed.any():
        return x
    message = "bures_ops gives NaN for a barycentre, or a derivative of one, that did not converge"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return x.masked_fill(failed[:, None, None], torch.nan)


def response(
    backend: Backend, members: Members, centre: Tensor, g: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Slope]:
    """The flat u with u = g + J u. Then, for each member, the scaled R, its P and the slope of that."""

    def moved(u: Tensor, r: Tensor, shares: Tensor, *slope: Tensor) -> Tensor:
        for_p = product(backend, spread(u[:, None], shares.shape), r.mT)
        return _mixed(shares, product(backend, Slope(*slope).at(backend, for_p), r))

    def solved(apply: Callable[..., Tensor], g: Tensor, *context: Tensor) -> tuple[Tensor, Tensor]:
        def step(u: Tensor, g: Tensor, scales: Tensor, *context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            end = g + apply(u, *context)
            change = torch.linalg.vector_norm((end - u) * scales, dim=1).amax(-1)
            return end, change, torch.zeros_like(change)  # a linear step needs no safeguard

        start = g + apply(g, *context)
        lengths = torch.linalg.vector_norm(start, dim=1, keepdim=True)
        scales = reciprocal_or_zero(lengths + 1e-8 * lengths.amax(-1, keepdim=True))
        u, change = settle(step, start, scales, [g, scales, *context], GRADIENT_GOALS[dtype])
        ran_away = u.abs().amax((1, 2)) > MOST_GROWTH * start.abs().amax((1, 2))
        return u, (change > GRADIENT_GOALS[dtype].stalled) | ran_away

    def squared(u: Tensor, *context: Tensor) -> Tensor:
        once = moved(u, *context)
        return 2 * once - moved(once, *context)

    def least_squares(g: Tensor, *context: Tensor) -> list[Tensor]:
        """Where many barycentres are as good, I - J is singular. This leaves out the moves among them."""
        return [_unless_failed(*solved(squared, g - moved(g, *context), *context))]

    r, ranks, shares, total = members
    centre, g = centre.reshape(-1, *g.shape[-2:]), g.reshape(-1, *g.shape[-2:])
    each = spread((centre * reciprocal_or_zero(total))[:, None], shares.shape)
    p, slope = linearised(backend, each, r, ranks.minimum(centre.any(-1).sum(-1, keepdim=True)))
    u, failed = solved(moved, g, r, shares, *slope)
    return backend.amend(failed, [u], least_squares, g, r, shares, *slope)[0], each, p, slope


def _mixed(shares: Tensor, matrices: Tensor) -> Tensor:
    return (shares[:, None] @ matrices.flatten(2)).view(-1, *matrices.shape[2:])


BARYCENTER = Barycenter()
