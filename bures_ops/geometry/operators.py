"""`transport_map`, `geodesic`, `barycenter` and `pairwise` in `torch.ops.bures`."""

from typing import Any

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..linalg.covariance import Options
from ..linalg.route import Route
from ..ops import checks, hermitian
from ..ops.covariance import covariance_distance
from ..ops.distance import finished
from ..ops.fused import guessed
from ..ops.registration import publish
from ..selection import routes
from . import definitions, mean, table, transport
from .definitions import Defined

_MAP = Defined(transport.MAP, definitions.transport_map)
_CROSS_TERM = Defined(transport.CROSS_TERM, definitions.cross_term)
_BARYCENTER = Defined(mean.BARYCENTER, definitions.barycenter)
_TABLES: dict[Route, Defined] = {
    pairs: Defined(route, definitions.table) for pairs, route in table.TABLES.items()
}


@publish('transport_map(Tensor a, Tensor b, *, str backend="auto") -> Tensor')
def transport_map(a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    a, b, is_complex = _real_pair(a, b, backend)
    (found,) = _MAP((a, b), Options(backend, True))
    return hermitian.as_complex(found) if is_complex else found


@publish('geodesic(Tensor a, Tensor b, Tensor t, *, str backend="auto") -> Tensor')
def geodesic(a: Tensor, b: Tensor, t: Tensor, *, backend: str = "auto") -> Tensor:
    a, b, is_complex = _real_pair(a, b, backend)
    t = _numbers("t", t, a)
    _check_broadcast("t and the matrices", t.shape, a.shape[:-2], b.shape[:-2])
    for_a, for_b, for_cross = (weight.to(a.dtype) for weight in _halved_weights(t[..., None, None]))
    (cross,) = _CROSS_TERM((a, b), Options(backend, True))
    return _completed((for_cross * cross).addcmul(for_a, a).addcmul(for_b, b), is_complex)


def geodesic_at_number(a: Tensor, b: Tensor, t: float, backend: str) -> Tensor:
    """The same without tensors for the weights, which take longer than a small problem."""
    a, b, is_complex = _real_pair(a, b, backend)
    for_a, for_b, for_cross = _halved_weights(t)
    (cross,) = _CROSS_TERM((a, b), Options(backend, True))
    return _completed((cross * for_cross).add_(a, alpha=for_a).add_(b, alpha=for_b), is_complex)


def _halved_weights(t: Any) -> tuple[Any, Any, Any]:
    return (1 - t) * (1 - t) / 2, t * t / 2, t * (1 - t) / 2


def _completed(half: Tensor, is_complex: bool) -> Tensor:
    whole = half + half.mT
    return hermitian.as_complex(whole) if is_complex else whole


@publish('barycenter(Tensor covariances, Tensor? weights=None, *, str backend="auto") -> Tensor')
def barycenter(covariances: Tensor, weights: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    covariances = _stack("covariances", covariances)
    if covariances.is_complex():
        return hermitian.as_complex(barycenter(hermitian.as_real(covariances), weights, backend=backend))
    k = covariances.shape[-3]
    if k == 0:
        raise ValueError(f"covariances needs at least one matrix, got shape {tuple(covariances.shape)}")
    if weights is None:
        weights = covariances.new_ones(k)
    weights = _numbers("weights", weights, covariances)
    if weights.dim() == 0 or weights.shape[-1] != k:
        raise ValueError(
            f"weights must have shape (..., {k}), one for each matrix, got {tuple(weights.shape)}"
        )
    _check_broadcast("covariances and weights", covariances.shape[:-3], weights.shape[:-1])
    total = weights.sum(-1, keepdim=True).abs().clamp_min(torch.finfo(weights.dtype).tiny)
    shares = (weights / total)[..., None, None]  # the kernel refuses bad ones
    dims = max(covariances.dim(), shares.dim())
    inputs = [t[(None,) * (dims - t.dim())] for t in (covariances, shares)]
    return _BARYCENTER(inputs, Options(backend, True))[0]


@publish('pairwise(Tensor a, Tensor? b=None, *, bool squared=True, str backend="auto") -> Tensor')
def pairwise(a: Tensor, b: Tensor | None = None, *, squared: bool = True, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    a = _stack("a", a)
    if b is not None:
        b = _stack("b", b)
        if a.shape[-1] != b.shape[-1]:
            raise ValueError(
                f"a and b must hold matrices of one size, got {tuple(a.shape)} and {tuple(b.shape)}"
            )
        _check_broadcast("a and b", a.shape[:-3], b.shape[:-3])
        return covariance_distance(a.unsqueeze(-3), b.unsqueeze(-4), squared=squared, backend=backend)
    real, options = hermitian.as_real(a) if a.is_complex() else a, Options(backend, True)
    route = routes.for_covariances(guessed(real).shape[-1], real.dtype, real.device, backend)
    (square,) = _TABLES[route]((real,), options)
    return finished(square / 2 if a.is_complex() else square, squared)


def _real_pair(a: Tensor, b: Tensor, backend: str) -> tuple[Tensor, Tensor, bool]:
    checks.one_of("backend", backend, checks.BACKENDS)
    a, b = checks.pair("a and b", checks.matrix("a", a), checks.matrix("b", b))
    if a.is_complex() or b.is_complex():
        return hermitian.as_real(a), hermitian.as_real(b), True
    return a, b, False


def _stack(name: str, t: Tensor) -> Tensor:
    t = checks.matrix(name, t)
    if t.dim() < 3:
        raise ValueError(f"{name} must be a stack, with shape (..., count, d, d), got {tuple(t.shape)}")
    return t


def _numbers(name: str, t: Tensor, beside: Tensor) -> Tensor:
    """`t` in the wide dtype. As in torch, a single number on the CPU goes with any device."""
    if t.is_complex() or t.layout != torch.strided:
        raise TypeError(f"{name} must be real and dense, got {t.dtype} with layout {t.layout}")
    if t.device != beside.device and (t.dim() or not t.is_cpu):
        raise ValueError(f"{name} must be on the matrices' device, {beside.device}, got {t.device}")
    return t.to(beside.device, wide_dtype(beside.device))


def _check_broadcast(names: str, *shapes: torch.Size) -> None:
    try:
        if any(map(len, shapes[1:])):
            torch.broadcast_shapes(*shapes)
    except RuntimeError:
        given = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"the leading dimensions of {names} must broadcast, got {given}") from None
