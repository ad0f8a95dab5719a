"""The transport map T, and the geodesic's cross term A T + T A.

With A = Ra^T Ra, B = Rb^T Rb and P the polar factor of Ra Rb^T, X = P Rb is the factor of B nearest to Ra.
T is the symmetric solution of Ra T = X, and A T = Ra^T X needs no inverse. Where A is singular, that leaves
T's null-null block free, and it is zero.
"""

import functools
import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..backends.scaling import reciprocal_or_zero
from ..linalg.aims import measuring
from ..linalg.alignment import align
from ..linalg.covariance import Factored, Options, factored
from ..linalg.factor import FAINTEST
from ..linalg.polar import resolved_polar
from ..linalg.route import Route, Spec
from ..linalg.symmetric import identity, symmetric_part
from ..ops.choice import COPIED_ELEMENTS
from . import definite
from .stacks import joint, product, summed
from .turns import deviations, inverse_of, lifted, linearised


class Transport(Route):
    """The state says which pairs were plainly definite, and so may take the shortcut back."""

    inputs, state, needs_result = ("a", "b"), ("is_definite",), False

    def __init__(self, is_map: bool) -> None:
        self.is_map, self.name = is_map, "transport" if is_map else "cross_term"

    def fitting(self, inputs: Sequence[Spec], wide: torch.dtype) -> list[Spec]:
        d = inputs[0].shape[-1]
        return [spec.each(d, d, dtype=inputs[0].dtype) for spec in inputs]

    def layout(self, inputs: Sequence[Spec], wide: torch.dtype, options: Options) -> list[Spec]:
        result = Spec(joint(inputs[0].shape, inputs[1].shape), inputs[0].dtype)
        return [result, result.each(dtype=torch.int32)]

    def forward(self, backend: Backend, inputs: Sequence[Tensor], options: Options) -> list[Tensor]:
        a, b = inputs
        if not _tries_shortcut(backend, a, b):
            result = self._carefully(backend, a, b)[0]
            return [result, result.new_zeros(result.shape[:-2], dtype=torch.int32)]
        if a.dim() == 2:
            return list(self._quickly(backend, a, b))
        problems = joint(a.shape[:-2], b.shape[:-2])
        quickly = functools.partial(self._quickly, backend)
        return list(summed(quickly, problems, a.shape[-1] ** 2, inputs, [problems] * 2))

    def _quickly(self, backend: Backend, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        found, any_refused = definite.maps(backend, a, b)
        if not self.is_map:
            wide = a.double()
            half = product(backend, found, wide.lerp(wide.mT, 0.5).contiguous())
            found = half + half.mT
        found = found if a.dtype is found.dtype else found.to(a.dtype)
        if not any_refused:
            return found, a.new_ones(a.shape[:-2], dtype=torch.int32)
        refused = found[..., 0, 0].isnan()
        carefully = functools.partial(self._carefully, backend)
        return backend.amend(refused, [found], carefully, a, b)[0], (~refused).int()

    def _carefully(self, backend: Backend, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        def meet(*sides: Tensor) -> list[Tensor]:
            x, y = Factored(*sides[:4]), Factored(*sides[4:])
            aligned = product(backend, _turn(backend, x, y), y.r).mul_(y.size[..., None, None])
            if self.is_map:
                return [lifted(backend, x, aligned, deviations(y.values))]
            half = product(backend, x.r.mT, aligned).mul_(x.size[..., None, None])
            return [(half + half.mT).to(a.dtype)]

        problems, sides = joint(a.shape[:-2], b.shape[:-2]), (*factored(backend, a), *factored(backend, b))
        return summed(meet, problems, a.shape[-1] ** 2, sides, [problems])

    def backward(
        self,
        backend: Backend,
        upstream: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        needs: Sequence[bool],
        options: Options,
    ) -> list[Tensor]:
        carefully = functools.partial(self._gradients, backend, needs)
        if not _tries_shortcut(backend, *inputs):
            return carefully(upstream, *inputs)

        def quickly(upstream: Tensor, is_definite: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
            pull_back = functools.partial(definite.pull_back, backend, self.is_map, needs)
            found: Sequence[Tensor] = [torch.full_like(a, torch.nan)] * sum(needs)
            found = backend.amend(is_definite != 0, found, pull_back, upstream, a, b)
            return backend.amend(found[0][..., 0, 0].isnan(), found, carefully, upstream, a, b)

        leading = [t.shape[:-2] for t in compress(inputs, needs)]
        given = (upstream, *state, *inputs)
        return list(summed(quickly, upstream.shape[:-2], upstream.shape[-1] ** 2, given, leading))

    def _gradients(
        self, backend: Backend, needs: Sequence[bool], upstream: Tensor, a: Tensor, b: Tensor
    ) -> list[Tensor]:
        """Half the gradient for a factor adds up over its pairs, and is then lifted once."""

        def slopes(upstream: Tensor, *sides: Tensor) -> list[Tensor]:
            x, y = Factored(*sides[:4]), Factored(*sides[4:])
            g = symmetric_part(upstream.to(x.r.dtype))
            p, slope = linearised(backend, x.r, y.r, x.factor.rank.minimum(y.factor.rank))
            aligned = product(backend, p, y.r)
            # The result is gain times that of the unit factors.
            if self.is_map:
                gain, (for_x, for_aligned) = (
                    y.size * reciprocal_or_zero(x.size),
                    _unlift(backend, x, aligned, g),
                )
            else:
                gain = 2 * x.size * y.size
                for_x, for_aligned = product(backend, aligned, g), product(backend, x.r, g)
            for_m = slope.at(backend, product(backend, for_aligned, y.r.mT))
            found = []
            if needs[0]:
                found += [for_x + product(backend, for_m, y.r), deviations(y.values)]
            if needs[1]:
                for_y = product(backend, p.mT, for_aligned) + product(backend, for_m.mT, x.r)
                found += [for_y, deviations(x.values)]
            for rows, own in zip(found[::2], compress((x, y), needs), strict=True):
                rows.mul_((gain * reciprocal_or_zero(2 * own.size))[..., None, None])
            return found

        x, y = factored(backend, a), factored(backend, b)
        wanted = list(compress((x, y), needs))
        leading = [side.size.shape for side in wanted for _ in range(2)]
        sums = summed(slopes, upstream.shape[:-2], a.shape[-1] ** 2, (upstream, *x, *y), leading)
        return [lifted(backend, *each) for each in zip(wanted, sums[::2], sums[1::2], strict=True)]


def _tries_shortcut(backend: Backend, a: Tensor, b: Tensor) -> bool:
    """It factors a matrix again for each of its pairs, which pays only if they are few or tiny."""
    shape = joint(a.shape, b.shape)
    if a.shape != b.shape and 2 * math.prod(shape) > COPIED_ELEMENTS:
        return definite.takes_lanes(backend, shape[-1])
    return definite.plan_for(backend, definite.DISTANCE, a.dtype, shape, shape) is not None


def _turn(backend: Backend, x: Factored, y: Factored) -> Tensor:
    if backend.is_rational:
        return backend.meet(x.factor, y.factor, measuring(x.values.dtype, FAINTEST), True)[0]
    return align(backend, x.r, y.r, x.factor.rank.minimum(y.factor.rank))[0]


def _unlift(backend: Backend, x: Factored, aligned: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of <G, T> for R and for X, where R T = X. N projects on the null space of R.

    R dT = dX - dR T gives all of dT but its null-null block, and that follows from N T N = 0.
    """

    def singular(g: Tensor, inverse: Tensor, r: Tensor, rank: Tensor, aligned: Tensor) -> list[Tensor]:
        basis = resolved_polar(backend, r, rank, FAINTEST**0.5)
        null = identity(r) - product(backend, basis.mT, basis)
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
