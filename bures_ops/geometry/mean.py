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

from .. import tolerances
from ..backends.formulas import inner, reciprocal_or_zero
from ..backends.reference import Backend
from ..linalg.blocks import blockwise, joint
from ..linalg.covariance import Options, factored, lifted
from ..linalg.factor import factor_matrix
from ..linalg.route import Route, Spec, Task, Tensors
from ..linalg.symmetric import product, symmetric_part
from ..tolerances import F64, FAINTEST, Cutoff, Goal, measuring
from . import definite, newton
from .fixed_point import settle
from .turns import Slope, linearised

# On so few elements a quick step costs less than its bookkeeping, so several count as one.
CHEAP_ELEMENTS, CHEAP_STEPS = 1000, 3


class Members(NamedTuple):
    """A flat stack of n problems, each scaled so that its weighted factors' norms add up to 1."""

    r: Tensor  # (n, k, the highest rank, d), each of unit norm
    ranks: Tensor  # (n, k)
    shares: Tensor  # (n, k)

    @classmethod
    def of(cls, r: Tensor, sizes: Tensor, weights: Tensor) -> tuple["Members", Tensor]:
        """Then what each problem was divided by, of shape (n, 1, 1)."""
        r, shares = r.reshape(-1, *r.shape[-3:]), (sizes * weights).reshape(-1, sizes.shape[-1])
        ranks, total = r.any(-1).sum(-1), shares.sum(-1, keepdim=True)
        rows = r[..., : max(int(ranks.max()), 1), :].contiguous()
        return cls(rows, ranks, shares * reciprocal_or_zero(total)), total[..., None]

    def each(self, function: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        """`function` for every member, of inputs that broadcast to (n, k)."""
        return blockwise(function, self.shares.shape, 4 * self.r.shape[-1] ** 2, inputs)

    def mean(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The weighted sum of such a function's matrices."""

        def weighted(shares: Tensor, *inputs: Tensor) -> Tensors:
            matrices = function(*inputs)
            return [(shares[:, None] @ matrices.flatten(2)).unflatten(2, matrices.shape[2:])]

        (n, k), d = self.shares.shape, self.r.shape[-1]
        return blockwise(weighted, (n, k), 4 * d * d, (self.shares, *inputs), [(n, 1)])[0][:, 0]

    def linearised(self, backend: Backend, x: Tensor) -> Slope:
        def fields(x: Tensor, r: Tensor, ranks: Tensor) -> Tensors:
            return linearised(backend, x, r, ranks)[1]

        ranks = self.ranks.minimum(x.any(-1).sum(-1, keepdim=True))
        return Slope(*self.each(fields, x[:, None], self.r, ranks))

    def spans(self, x: Tensor) -> Tensor:
        """Whether one member has the whole rank of X. If so, the barycentre is unique and the cost smooth."""
        return (self.ranks * (self.shares > 0)).amax(-1) >= x.any(-1).sum(-1)

    def is_stiff(self, x: Tensor) -> Tensor:
        return self.spans(x) & newton.is_needed(self.deviations)

    @property
    def deviations(self) -> Tensor:
        """Each member's part of each variable. No turn changes a column's length, so their sum bounds S's."""
        return torch.linalg.vector_norm(self.r, dim=-2) * self.shares[..., None]


class Barycenter(Route):
    """Its inputs have shapes (..., k, d, d) and (..., k, 1, 1). The weights are float64, and add up to 1.

    Its solvers take the input's dtype, a goal, an R and the members, and give a better R and its change.
    """

    name, operator, inputs, state = "barycenter", "barycenter", ("covariances", "weights"), ("r",)
    waits = (True, True)

    def fitting(self, inputs: Sequence[Spec]) -> list[Spec]:
        covariances, weights = inputs
        if len(covariances.shape) < 3:
            raise ValueError(f"a barycentre needs a stack of matrices, got shape {tuple(covariances.shape)}")
        k, _, d = covariances.shape[-3:]
        return [covariances.each(d, d), Spec((*weights.shape[:-3], k, 1, 1), F64)]

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        (covariances, dtype), (weights, _) = inputs
        shape = (*joint(covariances[:-3], weights[:-3]), *covariances[-2:])
        return [Spec(shape, dtype), Spec(shape, F64)]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        def solve(r: Tensor, sizes: Tensor, weights: Tensor) -> list[Tensor]:
            members, total = Members.of(r, sizes, weights)
            shape = (*r.shape[:-3], *r.shape[-2:])
            centre, kept = ((x * total).view(shape) for x in _centre(task, members, covariances.dtype))
            return [symmetric_part(product(task.backend, centre.mT, centre)).to(covariances.dtype), kept]

        covariances, weights = inputs[0], inputs[1][..., 0, 0]
        sides, problems = (
            factored(task.backend, covariances),
            joint(covariances.shape[:-3], weights.shape[:-1]),
        )
        return blockwise(solve, problems, _elements(covariances), (sides.r, sides.size, weights))

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        def slopes(g: Tensor, centre: Tensor, r: Tensor, sizes: Tensor, weights: Tensor) -> list[Tensor]:
            members, total = Members.of(r, sizes, weights)
            x = centre.reshape(-1, *g.shape[-2:]) * reciprocal_or_zero(total)
            force = product(backend, x * total, (g.double() + g.mT).reshape_as(x))
            is_stiff, given = members.is_stiff(x) & x.any(-1).all(-1), (force, x, *members)
            found = backend.amend(is_stiff, members[::2], functools.partial(_stiff_slopes, backend), *given)
            rows, for_weights = backend.amend(
                ~is_stiff, found, functools.partial(_slopes, backend, g.dtype), *given
            )
            rows = torch.nn.functional.pad(rows, (0, 0, 0, r.shape[-2] - rows.shape[-2])).view_as(r)
            lengths = torch.linalg.vector_norm(centre, dim=-2)[..., None, :].expand(r.shape[:-1])
            return [rows.mul_(weights[..., None, None] / 2), lengths, for_weights.view_as(sizes) * sizes]

        backend, covariances, weights = task.backend, inputs[0], inputs[1][..., 0, 0]
        sides, leading = factored(backend, covariances), [covariances.shape[:-3]] * 2 + [weights.shape[:-1]]
        given = upstream, *state, sides.r, sides.size, weights
        rows, lengths, for_weights = blockwise(
            slopes, upstream.shape[:-2], _elements(covariances), given, leading
        )
        for_covariances = [lifted(backend, sides, rows, lengths)] if task.needs[0] else []
        return for_covariances + [for_weights[..., None, None]] * task.needs[1]


def _elements(covariances: Tensor) -> int:
    k, _, d = covariances.shape[-3:]
    return 4 * (k + 2) * d * d  # the iteration's history is about that of two more members


def _centre(task: Task, members: Members, dtype: torch.dtype) -> Tensors:
    """R, from the factor of a plain mean, whose range and grading it keeps. Then the R for the gradient."""

    def solved(goal: Goal, x: Tensor, *fields: Tensor) -> Tensors:
        found: Tensors = x, x.new_full(x.shape[:1], torch.inf)
        for solver in task.solvers:
            steps = functools.partial(solver, task, dtype, goal)
            found = backend.amend(found[1] > goal.stalled, found, steps, found[0], *fields)
        if (found[1] > tolerances.UNCONVERGED).any():
            warnings.warn("a barycentre of bures_ops did not converge", RuntimeWarning, stacklevel=1)
        return found[0], found[0]

    def at_a_corner(x: Tensor, *fields: Tensor) -> Tensors:
        """What is left of a direction that was vanishing would count in the gradient like any other."""
        x = solved(tolerances.CORNER_GOAL[dtype], x, *fields)[0]
        return x, backend.checked_cholesky(
            product(backend, x.mT, x), Cutoff(tolerances.VANISHED[dtype], FAINTEST), tolerances.LIFT, 1
        ).r

    backend = task.backend
    start = factor_matrix(backend, members.mean(lambda r: product(backend, r.mT, r), members.r))[0]
    members = members._replace(ranks=members.ranks.minimum(start.rank[:, None]))
    x, is_smooth = start.r, members.spans(start.r)
    found = backend.amend(
        is_smooth, [x, x], functools.partial(solved, tolerances.BARYCENTER_GOAL[dtype]), x, *members
    )
    return backend.amend(~is_smooth, found, at_a_corner, x, *members)


def by_newton(task: Task, dtype: torch.dtype, goal: Goal, x: Tensor, *fields: Tensor) -> Tensors:
    def solve(x: Tensor, *fields: Tensor) -> Tensors:
        def linearise(x: Tensor) -> tuple[Tensor, Slope]:
            return _stepped(task.backend, _exactly, x, *fields), Members(*fields).linearised(task.backend, x)

        return newton.minimised(linearise, x, Members(*fields).shares)

    unsolved = [x, x.new_full(x.shape[:1], torch.inf)]
    return task.backend.amend(Members(*fields).is_stiff(x), unsolved, solve, x, *fields)


def by_quick_steps(task: Task, dtype: torch.dtype, goal: Goal, x: Tensor, *fields: Tensor) -> Tensors:
    """By the backend's `turn`, or its kernel's maps. They hand on where their rounding stalls them."""

    def quickly(backend: Backend, m: Tensor, ranks: Tensor) -> Tensor:
        return backend.turn(m, ranks, measuring(dtype), True).p

    def by_maps(x: Tensor, squares: Tensor, slopes: Tensor, *fields: Tensor) -> Tensor:
        square = product(backend, x.mT, x)[:, None]
        maps, any_refused = definite.weighted_maps(task, square, squares, slopes, F64)
        end = product(backend, x, maps[:, 0])
        if any_refused:
            (end,) = backend.amend(
                end[:, 0, 0].isnan(), [end], lambda *t: [_stepped(backend, _exactly, *t)], x, *fields
            )
        return end

    backend, (r, ranks, shares), goal = (
        task.backend,
        fields,
        tolerances.QUICK_GOAL._replace(change=goal.change),
    )
    count = CHEAP_STEPS if r.numel() <= CHEAP_ELEMENTS else 1
    if task.kernel is not None and (ranks == r.shape[-1]).all():
        return _settled(backend, by_maps, goal, count, x, product(backend, r.mT, r), -shares, *fields)
    return _settled(backend, functools.partial(_stepped, backend, quickly), goal, count, x, *fields)


def by_exact_steps(task: Task, dtype: torch.dtype, goal: Goal, x: Tensor, *fields: Tensor) -> Tensors:
    """By Newton-Schulz, which keeps even the small entries of each P."""
    advance = functools.partial(_stepped, task.backend, _exactly)
    return _settled(task.backend, advance, goal, 1, x, *fields)


def _exactly(backend: Backend, m: Tensor, ranks: Tensor) -> Tensor:
    return backend.resolved_polar(m, ranks, FAINTEST)


def _stepped(backend: Backend, polar: Callable[..., Tensor], x: Tensor, *fields: Tensor) -> Tensor:
    """G(R)."""

    def turned(x: Tensor, r: Tensor, ranks: Tensor) -> Tensor:
        return product(backend, polar(backend, product(backend, x, r.mT), ranks), r)

    return Members(*fields).mean(turned, x[:, None], *fields[:2])


def _settled(
    backend: Backend, advance: Callable[..., Tensor], goal: Goal, count: int, x: Tensor, *context: Tensor
) -> Tensors:
    """`context` ends with the members, and `count` of the plain steps make one."""

    def step(x: Tensor, scales: Tensor, *context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        end = advance(x, *context)
        cost = torch.add(x, end, alpha=-2).mul_(x).sum((1, 2))
        for _ in range(count - 1):
            x, end = end, advance(end, *context)
        change = product(backend, (end * scales).mT, (end - x).mul_(scales)).abs_().amax((1, 2))
        return end, change, cost

    scales = reciprocal_or_zero(Members(*context[-3:]).deviations.sum(1, keepdim=True))
    return settle(step, x, scales, [scales, *context], goal)


def _stiff_slopes(backend: Backend, force: Tensor, x: Tensor, *fields: Tensor) -> Tensors:
    members = Members(*fields)
    slope = members.linearised(backend, x)
    e = newton.step_for(force, x, members.shares, slope)
    return members.each(newton.pull_back, e[:, None], x[:, None], *slope)


def _slopes(backend: Backend, dtype: torch.dtype, force: Tensor, x: Tensor, *fields: Tensor) -> Tensors:
    """The gradients for each member's unit factor and for its share, given that for R."""

    def each(u: Tensor, x: Tensor, r: Tensor, *fields: Tensor) -> Tensors:
        slope = Slope(*fields)
        direct = product(backend, slope.right.mT, product(backend, slope.left, u))
        for_m = slope.at(backend, product(backend, u, r.mT))
        return direct + product(backend, for_m.mT, x), inner(direct, r)

    members = Members(*fields)
    u, slope = response(backend, members, x, force, dtype)
    return members.each(each, u[:, None], x[:, None], members.r, *slope)


def response(
    backend: Backend, members: Members, x: Tensor, g: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Slope]:
    """The u with u = g + J u at the scaled centre X, and each member's slope there."""

    def moved(u: Tensor, *context: Tensor) -> Tensor:
        def each(u: Tensor, r: Tensor, *slope: Tensor) -> Tensor:
            return product(backend, Slope(*slope).at(backend, product(backend, u, r.mT)), r)

        return Members(*context[:3]).mean(each, u[:, None], context[0], *context[3:])

    def solved(apply: Callable[..., Tensor], g: Tensor, *context: Tensor) -> tuple[Tensor, Tensor]:
        def step(u: Tensor, g: Tensor, scales: Tensor, *context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            end = g + apply(u, *context)
            change = torch.linalg.vector_norm((end - u) * scales, dim=1).amax(-1)
            return end, change, torch.zeros_like(change)  # a linear step needs no safeguard

        start = g + apply(g, *context)
        lengths = torch.linalg.vector_norm(start, dim=1, keepdim=True)
        scales = reciprocal_or_zero(lengths + tolerances.SHORTEST_COLUMN * lengths.amax(-1, keepdim=True))
        u, change = settle(step, start, scales, [g, scales, *context], tolerances.GRADIENT_GOAL[dtype])
        ran_away = u.abs().amax((1, 2)) > tolerances.MOST_GROWTH * start.abs().amax((1, 2))
        return u, (change > tolerances.GRADIENT_GOAL[dtype].stalled) | ran_away

    def squared(u: Tensor, *context: Tensor) -> Tensor:
        once = moved(u, *context)
        return 2 * once - moved(once, *context)

    def least_squares(g: Tensor, *context: Tensor) -> list[Tensor]:
        """Where many barycentres are as good, I - J is singular. This leaves out the moves among them."""
        return [solved(squared, g - moved(g, *context), *context)[0]]

    slope = members.linearised(backend, x)
    u, failed = solved(moved, g, *members, *slope)
    return backend.amend(failed, [u], least_squares, g, *members, *slope)[0], slope


BARYCENTER = Barycenter()
