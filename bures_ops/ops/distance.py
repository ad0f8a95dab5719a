"""`torch.ops.bures.distance`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends import select
from ..backends.operands import wide_dtype
from ..linalg import distance as maths
from . import checks
from .dispatch import Kernel
from .registration import Differentiable


def check_options(covariance: str, eps: float, expression: str, backend: str) -> None:
    checks.one_of("covariance", covariance, ("sum", "mean", "unbiased"))
    checks.one_of("expression", expression, ("auto", "feature", "kernel"))
    checks.one_of("backend", backend, checks.BACKENDS)
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps}")


def distance_through(
    kernel: Kernel,
    phi_real: Tensor,
    phi_fake: Tensor,
    *,
    center: bool = True,
    normalize: bool = True,
    covariance: str = "sum",
    eps: float = 1e-6,
    expression: str = "auto",
    backend: str = "auto",
) -> Tensor:
    check_options(covariance, eps, expression, backend)
    least_rows = 2 if covariance == "unbiased" else 1
    x, y = checks.batch("phi_real", phi_real, least_rows), checks.batch("phi_fake", phi_fake, least_rows)
    leading = checks.pair("phi_real and phi_fake", x, y)
    if leading:
        x, y = x.expand(*leading, -1, -1), y.expand(*leading, -1, -1)
    if expression == "auto":
        expression = _auto_expression(x.shape[-2], y.shape[-2], x.shape[-1])
    return kernel([x, y], backend, center, eps if normalize else None, covariance, expression)[0]


def _auto_expression(n: Any, m: Any, d: Any) -> str:
    # Either expression is right at any size, so a traced size is only consulted, never specialised on.
    traced = [isinstance(size, torch.SymInt) for size in (n, m, d)]
    if not any(traced):
        return maths.cheaper_expression(n, m, d)
    if torch.compiler.is_exporting():
        sizes = zip((n, m, d), traced, strict=True)
        return maths.cheaper_expression(*(size.node.hint or 1 if symbol else size for size, symbol in sizes))
    return "feature" if d < n and d < m else "kernel"


def _forward(inputs: list[Tensor], backend: str, *options: Any) -> list[Tensor]:
    x, y = inputs
    return maths.forward(select(backend, x.device), x, y, maths.Options(*options))


def _backward(
    upstream: Tensor,
    inputs: list[Tensor],
    saved: list[Tensor],
    needs: list[bool],
    backend: str,
    *options: Any,
) -> list[Tensor]:
    x, y = inputs
    return maths.backward(select(backend, x.device), upstream, x, y, saved, needs, maths.Options(*options))


def _fake(inputs: list[Tensor], backend: str, *options: Any) -> list[Tensor]:
    x, y = inputs
    n, m, d = x.shape[-2], y.shape[-2], x.shape[-1]
    wide = wide_dtype(x.device)

    def new(*shape: int | torch.SymInt, dtype: torch.dtype = x.dtype) -> Tensor:
        return x.new_empty((*x.shape[:-2], *shape), dtype=dtype)

    statistics = [new(*shape, dtype=wide) for shape in ((d,), (n,), (), (d,), (m,), ())]
    if maths.Options(*options).expression == "kernel":
        kept = [new(n, m), new(n, m)]
    elif maths.factors_by_qr(x):
        rank_x, rank_y = torch.sym_min(n, d), torch.sym_min(m, d)
        kept = [new(rank_x, rank_y), new(rank_x, d), new(n, rank_x), new(rank_y, d), new(m, rank_y)]
    else:
        kept = [new(d, d)]
        for _ in inputs:
            kept += [new(d, d, dtype=wide), new(d, dtype=torch.int32)]
    return [new(), *statistics, *kept]


DISTANCE = Differentiable(
    "distance",
    "str backend, bool center, float? eps, str covariance, str expression",
    _forward,
    _fake,
    _backward,
)
DISTANCE.publish(
    "distance(Tensor phi_real, Tensor phi_fake, *, bool center=True, bool normalize=True, "
    'str covariance="sum", float eps=1e-6, str expression="auto", str backend="auto") -> Tensor',
    distance_through,
)
