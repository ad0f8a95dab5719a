"""`torch.ops.bures.distance` and `torch.ops.bures.frechet_distance`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import Preparation, wide_dtype
from ..linalg import rows
from ..linalg.pairs import PairRoute
from ..linalg.route import Route, Spec
from ..selection import routes
from . import checks
from .choice import compute, register
from .primitives import factor, nuclear_norm
from .registration import publish


def check_options(covariance: str, eps: float, expression: str, backend: str) -> None:
    checks.one_of("covariance", covariance, ("sum", "mean", "unbiased"))
    checks.one_of("expression", expression, ("auto", "feature", "kernel"))
    checks.one_of("backend", backend, checks.BACKENDS)
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps}")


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
    check_options(covariance, eps, expression, backend)
    least_rows = 2 if covariance == "unbiased" else 1
    x, y = checks.batch("phi_real", phi_real, least_rows), checks.batch("phi_fake", phi_fake, least_rows)
    measures = not (normalize and squared)
    options = rows.Options(backend, True, center, eps if normalize else None, covariance, measures, False)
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


def _choose(inputs: Sequence[Spec], device: torch.device, options: rows.Options, expression: str) -> Route:
    (x, dtype), (y, _) = inputs
    if expression == "auto" and torch.SymInt in map(type, (*x, *y)):
        # The full count of operations would tie a compiled graph to nearly these sizes.
        expression = "feature" if x[-1] < x[-2] and x[-1] < y[-2] else "kernel"
    pairs = math.prod(map(max, x[:-2], y[:-2])) if expression == "auto" else 1
    return routes.for_rows(
        x[-2], y[-2], x[-1], dtype, device, expression, options.measures, pairs, options.backend
    )


def _prepared(values: Tensor, how: Preparation) -> Tensor:
    x = values.to(wide_dtype(values.device))
    if how.center:
        x = x - x[..., :1, :].detach()  # so that equal rows centre to exactly zero
        x = x - x.mean(-2, keepdim=True)
    if how.eps is not None:
        squares = x.square().sum(-1, keepdim=True)
        x = x * torch.where(squares == 0, 0, squares.clamp_min(how.eps**2).rsqrt())
    return x * how.weight**0.5


def _definition(route: PairRoute, _: Any, options: rows.Options, real: Tensor, fake: Tensor) -> Tensor:
    x, y = map(_prepared, (real, fake), rows.preparations(real.shape[-2], fake.shape[-2], options))
    if isinstance(route, rows.Kernel):
        nuclear = nuclear_norm(x @ y.mT, options.backend, floor=1e-10)
    else:
        rx, ry = (factor(z.mT @ z, options.backend).r for z in (x, y))
        nuclear = nuclear_norm(rx @ ry.mT, options.backend)
    value = x.square().sum((-2, -1)) + y.square().sum((-2, -1)) - 2 * nuclear
    if options.means:
        value = value + (real.to(x.dtype).mean(-2) - fake.to(x.dtype).mean(-2)).square().sum(-1)
    return value


for _route in (rows.KERNEL, rows.LONG_KERNEL, rows.CHOLESKY, rows.QR):
    register(_route, rows.Options, functools.partial(_definition, _route))
