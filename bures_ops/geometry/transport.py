"""The transport map T, and the geodesic's cross term A T + T A.

With A = Ra^T Ra, B = Rb^T Rb and P the polar factor of Ra Rb^T, X = P Rb is the factor of B nearest to Ra.
T is the symmetric solution of Ra T = X, and A T = Ra^T X needs no inverse. Where A is singular, that leaves
T's null-null block free, and it is zero.

In mixed units, that zero block can tie a small variable to the difference of two large ones, whose rounding
then swamps it. Such a pair is solved with a ridge on its dependent variables, which fills the block.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tolerances
from ..backends.formulas import reciprocal_or_zero
from ..backends.operands import Factor
from ..backends.plans import Plan, Problem, Weights
from ..backends.reference import Backend
from ..linalg.blocks import blockwise, joint
from ..linalg.covariance import Factored, factored, lifted, range_projector
from ..linalg.factor import inverse_of, span
from ..linalg.pairs import are_matched
from ..linalg.route import Route, Spec, Task, Tensors
from ..linalg.symmetric import deviations, diagonal, identity, outer, product, symmetric_part
from ..tolerances import FAINTEST, Cutoff, measuring
from . import decomposed, definite, leftover
from .turns import measured


class Options(NamedTuple):
    backend: str
    keeps: bool
    t: float | None = None  # with it, the cross term's route gives that point of the geodesic


class Transport(Route):
    """A pair's state is 1 if no kernel took it, and then the shares by which its variances were raised."""

    operator, inputs, state = "transport_map", ("a", "b"), ("state",)
    waits = (False, True)

    def __init__(self, is_map: bool) -> None:
        self.is_map, self.name = is_map, "transport" if is_map else "cross_term"

    def weights(self, options: Options) -> Weights | None:
        return None if self.is_map else Weights.at(options.t)

    def problem(self, inputs: Sequence[Spec], options: Options) -> Problem:
        return definite.problem(inputs[0], self.weights(options))

    def layout(self, inputs: Sequence[Spec], options: Options) -> list[Spec]:
        result = Spec(joint(inputs[0].shape, inputs[1].shape), inputs[0].dtype)
        return [result, result.each(1 + 2 * result.shape[-1])]

    def forward(self, task: Task, inputs: Tensors) -> Tensors:
        def by_kernel(a: Tensor, b: Tensor) -> Tensors:
            outputs = torch.empty_like(a), a.new_zeros(*a.shape[:-2], 1 + 2 * a.shape[-1])
            if not self._plan(task, a).forward((a, b), *outputs):
                return outputs
            generally = functools.partial(task.solve, self)
            return task.backend.amend(outputs[0][..., 0, 0].isnan(), outputs, generally, a, b)

        if task.kernel is None:
            found: Tensors = task.solve(self, *inputs)
            return found
        a, b = inputs
        return blockwise(by_kernel, joint(a.shape, b.shape)[:-2], _in_a_block(task, a, b), inputs)

    def backward(self, task: Task, upstream: Tensor, inputs: Tensors, state: Tensors) -> Tensors:
        def by_pair(upstream: Tensor, kept: Tensor, a: Tensor, b: Tensor) -> Tensors:
            room = [torch.empty_like(a) if is_needed else None for is_needed in task.needs]
            found: Tensors = [t for t in room if t is not None]
            if task.kernel is None:
                found = [t.fill_(torch.nan) for t in found]
            elif not self._plan(task, a).backward(upstream, (a, b), kept, room):
                return found
            ridges = ridges_in(kept)
            found = backend.amend(ridges.any((-2, -1)), found, with_ridges, upstream, ridges, a, b)
            return backend.amend(found[0][..., 0, 0].isnan(), found, by_factors, upstream, a, b)

        def with_ridges(upstream: Tensor, ridges: Tensor, a: Tensor, b: Tensor) -> Tensors:
            found = zip(
                by_factors(upstream, *raised(ridges, a, b)),
                compress(ridges.unbind(-2), task.needs),
                strict=True,
            )
            return [(z * (1 + shares.double().diag_embed())).to(a.dtype) for z, shares in found]

        backend, by_factors = task.backend, functools.partial(self._gradients, task)
        if task.kernel is None and not ridges_in(state[0]).any():
            return by_factors(upstream, *inputs)
        leading, elements = [t.shape[:-2] for t in compress(inputs, task.needs)], _in_a_block(task, *inputs)
        return blockwise(by_pair, upstream.shape[:-2], elements, (upstream, *state, *inputs), leading)

    def _plan(self, task: Task, a: Tensor) -> Plan:
        return definite.plan_for(
            task.backend, task.kernel, Spec(a.shape, a.dtype), self.weights(task.options)
        )

    def _gradients(self, task: Task, upstream: Tensor, a: Tensor, b: Tensor) -> Tensors:
        """Half the gradient for a factor adds up over its pairs, and is then lifted once."""

        def slopes(upstream: Tensor, *sides: Tensor) -> list[Tensor]:
            x, y, g = Factored(*sides[:4]), Factored(*sides[4:]), symmetric_part(upstream.double())
            p, slope = measured(backend, x.factor, y.factor, a.dtype)
            left_over = leftover.count(x.factor, y.factor, p) * self.is_map
            pairing = _pairing(x, y, p, left_over) if (left_over > 0).any() else None
            whole = p if pairing is None else p + pairing.q
            aligned = product(backend, whole, y.r)
            # The result is gain times that of the unit factors.
            if self.is_map:
                gain = y.size * reciprocal_or_zero(x.size)
                for_x, for_aligned = _unlift(backend, x, aligned, g)
            else:
                gain = 2 * weights.cross * x.size * y.size
                for_x, for_aligned = product(backend, aligned, g), product(backend, x.r, g)
            for_p, for_y = product(backend, for_aligned, y.r.mT), product(backend, whole.mT, for_aligned)
            if pairing is not None:
                through_q = pairing.pull_back(backend, x.r, y.r, p, for_p)
                for_x, for_y, for_p = map(torch.add, (for_x, for_y, for_p), through_q)
            for_m, found = slope.at(backend, for_p), []
            if needs[0]:
                found += [for_x + product(backend, for_m, y.r), deviations(y.values)]
            if needs[1]:
                found += [for_y + product(backend, for_m.mT, x.r), deviations(x.values)]
            for rows, own in zip(found[::2], compress((x, y), needs), strict=True):
                rows.mul_((gain * reciprocal_or_zero(2 * own.size))[..., None, None])
            return found

        backend, needs, weights = task.backend, task.needs, Weights.at(task.options.t)
        x, y = factored(backend, a), factored(backend, b)
        wanted = list(compress((x, y), needs))
        leading = [side.size.shape for side in wanted for _ in range(2)]
        sums = blockwise(slopes, upstream.shape[:-2], _elements(a), (upstream, *x, *y), leading)
        found = [lifted(backend, *each) for each in zip(wanted, sums[::2], sums[1::2], strict=True)]
        for z, own in zip(found, compress(weights, needs), strict=True):
            if own:
                z.add_(symmetric_part(upstream.sum_to_size(z.shape)), alpha=own)
        return found


def ridges_in(state: Tensor) -> Tensor:
    return state[..., 1:].unflatten(-1, (2, -1))


def _handed_on(result: Tensor, ridges: Tensor | None = None) -> Tensors:
    """The route's outputs, for pairs that no kernel took."""
    state = result.new_zeros(*result.shape[:-2], 1 + 2 * result.shape[-1])
    state[..., 0] = 1
    if ridges is not None:
        ridges_in(state).copy_(ridges)
    return result, state


def _in_a_block(task: Task, a: Tensor, b: Tensor) -> int:
    """The elements that a kernel needs for a pair. A card's needs only copies of sides that broadcast."""
    if task.kernel not in definite.ON_CARD:
        return _elements(a)
    return 0 if are_matched(a, b) else a.shape[-1] ** 2


def _elements(a: Tensor) -> int:
    return 4 * a.shape[-1] ** 2  # a pair has some tens of temporaries


def by_kernel_at_rank(task: Task, route: Transport, a: Tensor, b: Tensor) -> Tensors | None:
    """The maps between singular matrices whose M plainly has the lower of their ranks."""
    if task.kernel is None or not route.is_map:
        return None
    slopes = a.new_full(a.shape[:-2], -1, dtype=torch.float64)
    t = definite.weighted_maps(task, a.double(), b.double(), slopes, a.dtype, any_rank=True)[0].to(a.dtype)
    refused = t[..., 0, 0].isnan()
    found = _mended(task.backend, t, a, b, ~refused, diagonal(a) > 0)
    later = task._replace(solvers=task.solvers[1:])
    return task.backend.amend(refused, found, functools.partial(later.solve, route), a, b)


def by_factors(task: Task, route: Transport, a: Tensor, b: Tensor) -> Tensors:
    def meet(*sides: Tensor) -> Tensors:
        x, y = Factored(*sides[:4]), Factored(*sides[4:])
        if not route.is_map:
            half = product(backend, x.r.mT, _aligned(backend, x, y, False)).mul_(x.size[..., None, None])
            half = Weights.at(task.options.t).halved(half, x.values, y.values)
            return _handed_on((half + half.mT).to(a.dtype))
        t = _map(backend, x, y, a.dtype)
        return _mended(backend, t, x.values, y.values, x.factor.is_singular, x.r.any(-2))

    backend = task.backend
    sides = (*factored(backend, a), *factored(backend, b))
    return blockwise(meet, joint(a.shape[:-2], b.shape[:-2]), _elements(a), sides)


def _pairing(x: Factored, y: Factored, p: Tensor, count: Tensor) -> leftover.Pairing:
    return leftover.Pairing.of(x.r, y.r, leftover.mixing(x.values, y.values), p, count)


def _aligned(backend: Backend, x: Factored, y: Factored, is_map: bool) -> Tensor:
    """X at its true size. Measuring M's rank waits, so a captured graph takes what rounding makes of it."""

    def by_measuring(*sides: Tensor) -> Tensors:
        x, y = Factored(*sides[:4]), Factored(*sides[4:])
        p = measured(backend, x.factor, y.factor, dtype)[0]
        left_over = leftover.count(x.factor, y.factor, p) * is_map
        return [p + _pairing(x, y, p, left_over).q if (left_over > 0).any() else p]

    def at_once(*sides: Tensor) -> Tensors:
        return backend.meet(Factor(*sides[1:3]), Factor(*sides[5:7]), measuring(dtype), True)[:1]

    dtype, both = x.values.dtype, x.factor.is_singular & y.factor.is_singular
    if backend.can_look(both):
        (p,) = backend.amend(~both, backend.amend(both, [x.r], by_measuring, *x, *y), at_once, *x, *y)
    else:
        (p,) = at_once(*x, *y)
    return product(backend, p, y.r).mul_(y.size[..., None, None])


def _map(backend: Backend, x: Factored, y: Factored, dtype: torch.dtype) -> Tensor:
    """To the accuracy that input of `dtype` needs."""

    def in_steps(*sides: Tensor) -> Tensors:
        x, y = Factored(*sides[:4]), Factored(*sides[4:])
        return [lifted(backend, x, _aligned(backend, x, y, True), deviations(y.values))]

    def at_once(*sides: Tensor) -> Tensors:
        return [decomposed.transport_map(backend, Factored(*sides[:4]), Factored(*sides[4:]))]

    if not (x.r.is_cpu and backend.can_look(x.r)):
        return in_steps(*x, *y)[0]
    is_narrow = span(x.r) * span(y.r) >= tolerances.SVD_SPAN[dtype]
    is_quick = x.factor.is_singular & y.factor.is_singular & is_narrow
    return backend.amend(~is_quick, backend.amend(is_quick, [x.values], at_once, *x, *y), in_steps, *x, *y)[0]


def _mended(backend: Backend, t: Tensor, a: Tensor, b: Tensor, in_doubt: Tensor, is_live: Tensor) -> Tensors:
    """The route's outputs for maps T. Those that are in doubt are checked if A is in mixed units."""
    ridges, variances = t.new_zeros(*t.shape[:-2], 2, t.shape[-1]), diagonal(a)
    is_small = is_live & (variances * tolerances.LIKE_UNITS < variances.amax(-1, keepdim=True))
    check = functools.partial(_checked, backend)
    return _handed_on(*backend.amend(in_doubt & is_small.any(-1), (t, ridges), check, t, ridges, a, b))


def _checked(backend: Backend, t: Tensor, ridges: Tensor, a: Tensor, b: Tensor) -> Tensors:
    """T and no ridges, or the map with ridges if T misses B and that one does not."""

    def misfit(t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        wide, shrink = t.double(), reciprocal_or_zero(deviations(b))
        gaps = (product(backend, wide, a.double(), wide) - b).mul_(outer(shrink)).abs_().amax((-2, -1))
        terms = (wide * deviations(a)[..., None, :]).square().sum(-1) * shrink.square()
        return gaps + torch.finfo(t.dtype).eps * terms.amax(-1)

    def dependent(a: Tensor) -> Tensor:
        correlations = symmetric_part(a.double()).mul_(outer(reciprocal_or_zero(deviations(a))))
        return ~backend.cholesky(
            correlations, Cutoff(tolerances.noise_level(a.dtype, a.shape[-1]), FAINTEST)
        ).is_pivot

    def again(t: Tensor, a: Tensor, b: Tensor, missed: Tensor) -> Tensors:
        ridges = torch.stack([dependent(a), dependent(b)], -2).to(a.dtype) * tolerances.MAP_RIDGE[a.dtype]
        null_a, null_b = ridges.count_nonzero(-1).unbind(-1)  # no map can raise the rank
        return backend.amend(null_a <= null_b, (t, 0 * ridges), with_ridges, t, a, b, missed, ridges)

    def with_ridges(t: Tensor, a: Tensor, b: Tensor, missed: Tensor, ridges: Tensor) -> Tensors:
        x, y = (factored(backend, side) for side in raised(ridges, a, b))
        other = _map(backend, x, y, a.dtype).to(a.dtype)
        is_better = (misfit(other, a, b) < missed.clamp_max(tolerances.MAP_BOUND))[..., None, None]
        return torch.where(is_better, other, t), ridges * is_better

    missed = misfit(t, a, b)
    return backend.amend(missed > tolerances.MAP_MISFIT[a.dtype], (t, ridges), again, t, a, b, missed)


def raised(ridges: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    """A and B in float64, with their variances raised by these shares."""
    return [
        t * (1 + shares.diag_embed()) for t, shares in zip((a, b), ridges.double().unbind(-2), strict=True)
    ]


def _unlift(backend: Backend, x: Factored, aligned: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of <G, T> for R and for X, where R T = X. N projects on the null space of R.

    R dT = dX - dR T gives all of dT but its null-null block, and that follows from N T N = 0.
    """

    def singular(g: Tensor, inverse: Tensor, r: Tensor, rank: Tensor, aligned: Tensor) -> list[Tensor]:
        null = identity(r) - range_projector(backend, r, rank)
        inverse = inverse - product(backend, null, inverse)
        inside = product(backend, inverse, aligned)
        across = product(backend, inside, null)
        for_aligned = product(backend, inverse.mT, g, identity(r) + null)
        turning = product(backend, inverse.mT, across, g, null)
        return [2 * turning - product(backend, for_aligned, inside + across.mT), for_aligned]

    inverse, rank = inverse_of(backend, x.factor), x.factor.rank
    for_aligned = product(backend, inverse.mT, g)
    found = [-product(backend, for_aligned, product(backend, inverse, aligned)), for_aligned]
    for_r, for_aligned = backend.amend(rank < g.shape[-1], found, singular, g, inverse, x.r, rank, aligned)
    return for_r, for_aligned


MAP, CROSS_TERM = Transport(is_map=True), Transport(is_map=False)
