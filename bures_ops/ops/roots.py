"""`torch.ops.bures.sqrtm` and `torch.ops.bures.inv_sqrtm`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..linalg import roots, spectral
from ..linalg.route import Route
from ..linalg.symmetric import deviations, diagonal, identity, outer, symmetric_part
from ..selection import solvers
from . import checks, hermitian
from .choice import compute, register
from .primitives import factor, polar, solve
from .registration import publish


@publish('sqrtm(Tensor a, *, str backend="auto") -> Tensor')
def sqrtm(a: Tensor, *, backend: str = "auto") -> Tensor:
    return _root("sqrtm", a, roots.Options(backend, None))


@publish('inv_sqrtm(Tensor a, *, float? rtol=None, str backend="auto") -> Tensor')
def inv_sqrtm(a: Tensor, *, rtol: float | None = None, backend: str = "auto") -> Tensor:
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, got {rtol}")
    return _root("inv_sqrtm", a, roots.Options(backend, rtol))


def _root(name: str, a: Tensor, options: roots.Options) -> Tensor:
    checks.one_of("backend", options.backend, checks.BACKENDS)
    a = checks.matrix("a", a)
    if a.is_complex():
        return hermitian.as_complex(_root(name, hermitian.as_real(a), options._replace(is_doubled=True)))
    return compute(_choose, (a,), options, name)


def _choose(call: solvers.Call, name: str) -> tuple[Route, Any]:
    return solvers.route_for(name, call), call.options


def _define_root(_: Any, options: roots.Options, a: Tensor) -> Tensor:
    r = factor(a, options.backend).r
    return symmetric_part(polar(r, options.backend).mT @ r)


def _define_inverse_root(state: Callable[[], dict[str, Tensor]], options: roots.Options, a: Tensor) -> Tensor:
    known = state()
    is_scaled = (known["units"] != 1).any(-1, keepdim=True)
    follows = is_scaled & (diagonal(a) > 0)
    units = torch.where(follows, deviations(torch.where(follows[..., None], a, 1)), known["units"])
    inverse = _cut(symmetric_part(a.double()) / outer(units), known["threshold"][..., None, None], options)
    k = torch.where(is_scaled[..., None], inverse / units[..., None, :], identity(inverse))
    return torch.where(is_scaled[..., None], _define_root(None, options, k.mT @ k), inverse)


def _cut(a: Tensor, threshold: Tensor, options: roots.Options) -> Tensor:
    """What lies below the threshold is replaced by something regular, and projected away at the end."""
    shifted = a - threshold * identity(a)
    # The sign's derivative has the condition of A itself, so it is left out where nothing is dropped.
    keeps_all = diagonal(polar(shifted.detach(), options.backend)).sum(-1) > a.shape[-1] - 1
    sign = polar(torch.where(keeps_all[..., None, None], identity(a), shifted), options.backend)
    projector = torch.where(keeps_all[..., None, None], identity(a), symmetric_part(sign + identity(a)) / 2)
    null, size = identity(a) - projector, diagonal(a.detach()).amax(-1)[..., None, None]
    regular = factor(projector @ a @ projector + size * (null @ null), options.backend)
    return symmetric_part(
        projector @ solve(regular, polar(regular.r, options.backend), options.backend) @ projector
    )


for _route in (roots.ROOT, spectral.ROOT, roots.INVERSE_ROOT, spectral.INVERSE_ROOT):
    register(_route, roots.Options, _define_inverse_root if _route.operator == "inv_sqrtm" else _define_root)
