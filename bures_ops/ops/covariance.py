"""`torch.ops.bures.covariance_distance`, and its second half for callers that keep a factor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.reference import Backend
from ..linalg import covariance
from ..linalg.route import Route, Spec
from ..selection import routes
from . import checks, hermitian
from .distance import finished
from .fused import Fused, guessed
from .primitives import Options, factor, nuclear_norm
from .registration import Derivatives, Operator, Tensors, publish


@publish('covariance_distance(Tensor a, Tensor b, *, bool squared=True, str backend="auto") -> Tensor')
def covariance_distance(a: Tensor, b: Tensor, *, squared: bool = True, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    a, b = checks.pair("a and b", checks.matrix("a", a), checks.matrix("b", b))
    is_complex = a.is_complex() or b.is_complex()
    if is_complex:
        a, b = hermitian.as_real(a), hermitian.as_real(b)
    spec_a, spec_b = guessed(a), guessed(b)
    route = routes.for_covariances(spec_a.shape[-1], a.dtype, a.device, backend)
    (square,) = _OPERATORS[route]((a, b), covariance.Options(backend, route.keeps_meetings(spec_a, spec_b)))
    return finished(square / 2 if is_complex else square, squared)


def _definition(_: Any, options: covariance.Options, a: Tensor, b: Tensor) -> Tensor:
    ra, rb = factor(a, options.backend).r, factor(b, options.backend).r
    return (
        ra.square().sum((-2, -1)) + rb.square().sum((-2, -1)) - 2 * nuclear_norm(ra @ rb.mT, options.backend)
    )


_OPERATORS: dict[Route, Fused] = {
    route: Fused(route, covariance.Options, _definition)
    for route in (covariance.ITERATED, covariance.SPECTRAL)
}


class _BetweenFactors(Operator):
    """For statistics, which carry no gradient."""

    def signature(
        self, given: Sequence[Spec], wide: torch.dtype, options: Options
    ) -> tuple[list[Spec], list[Spec]]:
        r = checks.leading(given[0])
        d = r.shape[-1]
        return [r.each(d, d, dtype=wide), r.each(d, dtype=torch.int32)] * 2, [r.each(dtype=wide)]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        a, b = (covariance.Factored.of(r, Factor(r, pivots)) for r, pivots in (inputs[:2], inputs[2:]))
        route = routes.for_covariances(a.r.shape[-1], a.r.dtype, a.r.device, options.backend)
        return [route.meet(backend, a, b, options)[0]]

    def vjp(self, *_: Any) -> Derivatives:
        raise NotImplementedError("the distance between two Moments has no derivative")

    def jvp(self, *_: Any) -> Derivatives:
        return self.vjp()


_BETWEEN_FACTORS = _BetweenFactors(
    "between_factors", ["ra", "pivots_a", "rb", "pivots_b"], ["value"], [], Options
)
