"""`torch.ops.bures.distance` and `torch.ops.bures.frechet_distance`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..backends.formulas import centred, inner, squared_distance
from ..backends.operands import Preparation
from ..linalg import rows
from ..linalg.route import Route
from ..selection import solvers
from ..tolerances import F64, KERNEL_DERIVATIVE_FLOOR
from . import checks
from .choice import compute, register
from .primitives import factor, measured_polar, nuclear_norm, overlap
from .registration import publish


def check_options(covariance: str, eps: float, expression: str, backend: str) -> None:
    checks.one_of("covariance", covariance, ("sum", "mean", "unbiased"))
    checks.one_of("expression", expression, ("auto", "feature", "kernel"))
    checks.one_of("backend", backend, checks.BACKENDS)
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps}")


@functools.lru_cache(maxsize=64)
def _options(
    center: bool, normalize: bool, covariance: str, eps: float, expression: str, squared: bool, backend: str
) -> rows.Options:
    check_options(covariance, eps, expression, backend)
    measures = not (normalize and squared)
    return rows.Options(backend, True, center, eps if normalize else None, covariance, measures, False)


@publish(
    "distance(Tensor phi_real, Tensor phi_fake, *, bool center=True, bool normalize=True, "
    'str covariance="sum", float eps=1e-6, str expression="auto", bool squared=True, '
    'str backend="auto") -> Tensor'
)
def distance(
    phi_real: Tensor,
    phi_fake: Tensor,
    *,
    center: bool = True,
    normalize: bool = True,
    covariance: str = "sum",
    eps: float = 1e-6,
    expression: str = "auto",
    squared: bool = True,
    backend: str = "auto",
) -> Tensor:
    options = _options(center, normalize, covariance, eps, expression, squared, backend)
    least_rows = 2 if covariance == "unbiased" else 1
    x, y = checks.batch("phi_real", phi_real, least_rows), checks.batch("phi_fake", phi_fake, least_rows)
    return finished(
        compute(_choose, checks.pair("phi_real and phi_fake", x, y), options, expression), squared
    )


@publish('frechet_distance(Tensor x, Tensor y, *, bool squared=True, str backend="auto") -> Tensor')
def frechet_distance(x: Tensor, y: Tensor, *, squared: bool = True, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    x, y = checks.batch("x", x, least_rows=2), checks.batch("y", y, least_rows=2)
    options = rows.Options(
        backend, True, center=True, eps=None, covariance="unbiased", measures=True, means=True
    )
    return finished(compute(_choose, checks.pair("x and y", x, y), options, "auto"), squared)


def finished(square: Tensor, squared: bool) -> Tensor:
    """The squared distance as it is, or its root, whose gradient at 0 is zero."""
    if squared:
        return square
    is_zero = square == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, square).sqrt())


def _choose(call: solvers.Call, expression: str) -> tuple[Route, rows.Options]:
    if solvers.expression(call, expression) == "kernel":
        return rows.KERNEL, call.options
    return rows.QR if call.inputs[0].dtype == F64 else rows.CHOLESKY, call.options._replace(features=True)


def between_matrices(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """The squared distance in the primitives."""
    x, y = factor(a, backend), factor(b, backend)
    nuclear = overlap(*measured_polar(x, y, a.dtype, backend), backend)
    return squared_distance(inner(x.r, x.r) + inner(y.r, y.r), nuclear)


def _prepared(values: Tensor, how: Preparation) -> Tensor:
    x = centred(values)[0] if how.center else values.double()
    if how.eps is not None:
        squares = x.square().sum(-1, keepdim=True)
        x = x * torch.where(squares == 0, 0, squares.clamp_min(how.eps**2).rsqrt())
    return x * how.weight**0.5


def definition(_: Any, options: rows.Options, real: Tensor, fake: Tensor) -> Tensor:
    x, y = map(_prepared, (real, fake), rows.preparations(real.shape[-2], fake.shape[-2], options))
    if options.features:
        value = between_matrices(x.mT @ x, y.mT @ y, options.backend)
    else:
        nuclear = nuclear_norm(x @ y.mT, options.backend, KERNEL_DERIVATIVE_FLOOR)
        value = squared_distance(inner(x, x) + inner(y, y), nuclear)
    if options.means:
        value = value + (real.double().mean(-2) - fake.double().mean(-2)).square().sum(-1)
    return value


for _route in (rows.KERNEL, rows.CHOLESKY, rows.QR):
    register(_route, rows.Options, definition)
