"""`transport_map`, `geodesic`, `barycenter` and `pairwise` in `torch.ops.bures`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..geometry import mean, table, transport
from ..linalg.covariance import Options
from ..linalg.route import Spec
from . import checks, compat, definitions, hermitian
from .covariance import covariance_distance, real_pair
from .distance import finished
from .fused import Fused
from .registration import Derivatives, Operator, Saved, Signature, Tensors, publish


class _Shares(Operator):
    """The weights as they are, unless their values are wrong, which only a kernel can see."""

    waits = True

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        return [checks.leading(given[0])], given

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        if (inputs[0] < 0).any() or not inputs[0].flatten(-3).any(-1).all():
            raise ValueError("weights must not be negative, nor all zero")
        return [inputs[0].clone()]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        return cotangents

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        return tangents


_MAP = Fused(transport.MAP, transport.Options, definitions.transport_map)
_CROSS_TERM = Fused(transport.CROSS_TERM, transport.Options, definitions.cross_term)
_BARYCENTER = Fused(mean.BARYCENTER, Options, definitions.barycenter)
_TABLE = Fused(table.TABLE, Options, definitions.table)
_SHARES = _Shares("shares", ["weights"], ["shares"], [], Options)


@publish('transport_map(Tensor a, Tensor b, *, str backend="auto") -> Tensor')
def transport_map(a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    a, b, is_complex = real_pair(a, b, backend)
    (found,) = _MAP((a, b), transport.Options(backend, True))
    return hermitian.as_complex(found) if is_complex else found


@publish('geodesic(Tensor a, Tensor b, Tensor t, *, str backend="auto") -> Tensor')
def geodesic(a: Tensor, b: Tensor, t: Tensor | float, *, backend: str = "auto") -> Tensor:
    """A direct call may give `t` as a float, and one operator then makes the whole point."""
    a, b, is_complex = real_pair(a, b, backend)
    if isinstance(t, Tensor):
        _check_broadcast("t and the matrices", t.shape, a.shape[:-2], b.shape[:-2])
        t = _numbers("t", t, a)[..., None, None]
        found = _between(a, b, 1 - t, t, backend)
    else:
        (found,) = _CROSS_TERM((a, b), transport.Options(backend, True, t))
    return hermitian.as_complex(found) if is_complex else found


def _between(a: Tensor, b: Tensor, first: Tensor, second: Tensor, backend: str) -> Tensor:
    """The point of the geodesic with these shares. It is made in place, so that nothing else is as large."""
    weights = first * first / 2, second * second / 2, first * second
    (found,) = _CROSS_TERM((a, b), transport.Options(backend, True))
    for_a, for_b, for_cross = (weight.to(a.dtype) for weight in weights)
    add = Tensor.addcmul if compat.is_transformed() else Tensor.addcmul_  # vmap has no rule for the second
    return add(add(found * for_cross, a + a.mT, for_a), b + b.mT, for_b)


@publish('barycenter(Tensor covariances, Tensor? weights=None, *, str backend="auto") -> Tensor')
def barycenter(covariances: Tensor, weights: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    checks.one_of("backend", backend, checks.BACKENDS)
    covariances = _stack("covariances", covariances)
    if covariances.is_complex():
        return hermitian.as_complex(barycenter(hermitian.as_real(covariances), weights, backend=backend))
    k = covariances.shape[-3]
    if k == 0:
        raise ValueError(f"covariances needs at least one matrix, got shape {tuple(covariances.shape)}")
    if k == 2 and weights is None:
        return geodesic(covariances[..., 0, :, :], covariances[..., 1, :, :], 0.5, backend=backend)
    is_given, options = weights is not None, Options(backend, True)
    weights = _numbers("weights", covariances.new_ones(k) if weights is None else weights, covariances)
    if weights.dim() == 0 or weights.shape[-1] != k:
        raise ValueError(
            f"weights must have shape (..., {k}), one for each matrix, got {tuple(weights.shape)}"
        )
    _check_broadcast("covariances and weights", covariances.shape[:-3], weights.shape[:-1])
    total = weights.sum(-1, keepdim=True).abs().clamp_min(torch.finfo(weights.dtype).tiny)
    shares = (weights / total)[..., None, None]
    shares = _SHARES([shares], options)[0] if is_given else shares
    dims = max(covariances.dim(), shares.dim())
    inputs = [t[(None,) * (dims - t.dim())] for t in (covariances, shares)]
    if k == 2:  # no iteration is needed
        (a, b), (first, second) = (t.unbind(-3) for t in inputs)
        return _between(a, b, first, second, backend)
    return _BARYCENTER(inputs, options)[0]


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
    (square,) = _TABLE([hermitian.as_real(a) if a.is_complex() else a], Options(backend, True))
    return finished(square / 2 if a.is_complex() else square, squared)


def _stack(name: str, t: Tensor) -> Tensor:
    t = checks.matrix(name, t)
    if t.dim() < 3:
        raise ValueError(f"{name} must be a stack, with shape (..., count, d, d), got {tuple(t.shape)}")
    return t


def _numbers(name: str, t: Tensor, beside: Tensor) -> Tensor:
    """`t` in float64. As in torch, a single number on the CPU goes with any device."""
    if t.is_complex() or t.layout != torch.strided:
        raise TypeError(f"{name} must be real and dense, got {t.dtype} with layout {t.layout}")
    if t.device != beside.device and (t.dim() or not t.is_cpu):
        raise ValueError(f"{name} must be on the matrices' device, {beside.device}, got {t.device}")
    return t.to(beside.device, torch.float64)


def _check_broadcast(names: str, *shapes: torch.Size) -> None:
    try:
        if any(map(len, shapes[1:])):
            torch.broadcast_shapes(*shapes)
    except RuntimeError:
        given = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"the leading dimensions of {names} must broadcast, got {given}") from None
