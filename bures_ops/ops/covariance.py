"""`torch.ops.bures.covariance_distance`."""

from typing import Any

from torch import Tensor

from ..linalg import covariance
from ..linalg.route import Route
from ..selection.solvers import Call
from . import checks, hermitian
from .choice import compute, register
from .distance import between_matrices, finished
from .registration import publish


@publish('covariance_distance(Tensor a, Tensor b, *, bool squared=True, str backend="auto") -> Tensor')
def covariance_distance(a: Tensor, b: Tensor, *, squared: bool = True, backend: str = "auto") -> Tensor:
    a, b, is_complex = real_pair(a, b, backend)
    square = compute(_choose, (a, b), covariance.Options(backend, True))
    return finished(square / 2 if is_complex else square, squared)


def real_pair(a: Tensor, b: Tensor, backend: str) -> tuple[Tensor, Tensor, bool]:
    checks.one_of("backend", backend, checks.BACKENDS)
    a, b = checks.pair("a and b", checks.matrix("a", a), checks.matrix("b", b))
    if a.is_complex() or b.is_complex():
        return hermitian.as_real(a), hermitian.as_real(b), True
    return a, b, False


def _choose(call: Call) -> tuple[Route, Any]:
    return covariance.COVARIANCES, call.options


def definition(_: Any, options: covariance.Options, a: Tensor, b: Tensor) -> Tensor:
    return between_matrices(a, b, options.backend)


register(covariance.COVARIANCES, covariance.Options, definition)
