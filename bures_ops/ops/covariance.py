"""`torch.ops.bures.covariance_distance`, and its second half for callers that keep a factor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.reference import Backend
from ..linalg import covariance
from ..linalg.pairs import PairRoute
from ..linalg.route import Spec
from ..selection import routes
from . import checks, hermitian
from .choice import compute, register
from .distance import finished
from .primitives import Options, factor, nuclear_norm
from .registration import Derivatives, Operator, Tensors, publish


@publish('covariance_distance(Tensor a, Tensor b, *, bool squared=True, str backend="auto") -> Tensor')
def covariance_distance(a: Tensor, b: Tensor, *, squared: bool = True, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    a, b = checks.pair("a and b", checks.matrix("a", a), checks.matrix("b", b))
    is_complex = a.is_complex() or b.is_complex()
    if is_complex:
        a, b = hermitian.as_real(a), hermitian.as_real(b)
    square = compute(_choose, (a, b), covariance.Options(backend, True))
    return finished(square / 2 if is_complex else square, squared)


def _choose(inputs: Sequence[Spec], device: torch.device, options: covariance.Options) -> PairRoute:
    return routes.for_covariances(inputs[0].shape[-1], inputs[0].dtype, device, options.backend)


def definition(_: Any, options: covariance.Options, a: Tensor, b: Tensor) -> Tensor:
    ra, rb = factor(a, options.backend).r, factor(b, options.backend).r
    return (
        ra.square().sum((-2, -1)) + rb.square().sum((-2, -1)) - 2 * nuclear_norm(ra @ rb.mT, options.backend)
    )


for _route in (covariance.ITERATED, covariance.SPECTRAL):
    register(_route, covariance.Options, definition)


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
        value_only = covariance.Options(options.backend, keeps=False)
        route = _choose([Spec(a.r.shape, a.r.dtype)], a.r.device, value_only)
        return [route.meet(backend, a, b, value_only)[0]]

    def vjp(self, *_: Any) -> Derivatives:
        raise NotImplementedError("the distance between two Moments has no derivative")

    def jvp(self, *_: Any) -> Derivatives:
        return self.vjp()


_BETWEEN_FACTORS = _BetweenFactors(
    "between_factors", ["ra", "pivots_a", "rb", "pivots_b"], ["value"], [], Options
)
