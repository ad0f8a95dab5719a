"""The trace of a matrix root and its gradient: the step that all rivals of the distances share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

HAS_POLAR = hasattr(torch.linalg, "polar")


class RootTrace(NamedTuple):
    """Tr G^(1/2) and, if a gradient is wanted, an H with H H^T = G^(-1/2)."""

    value: Tensor
    half: Tensor | None


def by_eigh(gram: Tensor, gradient: bool, singular: bool = False) -> RootTrace:
    """`singular`: the least eigenvalue is known to be zero. The root of its rounding would cost digits."""
    values, vectors = torch.linalg.eigh(gram) if gradient else (torch.linalg.eigvalsh(gram), None)
    if singular:
        values[..., 0] = 0
    return _from_roots(values.clamp_min_(0).sqrt_(), vectors)


def by_svd(m: Tensor, gradient: bool) -> RootTrace:
    """For G = M M^T, which is never formed."""
    if not gradient:
        return _from_roots(torch.linalg.svdvals(m), None)
    vectors, roots, _ = torch.linalg.svd(m, full_matrices=False)
    return _from_roots(roots, vectors)


def by_polar(m: Tensor) -> tuple[Tensor, Tensor]:
    """The nuclear norm of M and its gradient, which is the polar factor."""
    if m.shape[-2] < m.shape[-1]:
        value, factor = by_polar(m.mT)
        return value, factor.mT
    factor, root = torch.linalg.polar(m)
    return trace(root), factor


def _from_roots(roots: Tensor, vectors: Tensor | None) -> RootTrace:
    if vectors is None:
        return RootTrace(roots.sum(-1), None)
    return RootTrace(roots.sum(-1), vectors * roots.rsqrt().nan_to_num_(posinf=0)[..., None, :])


def transport(factor: Tensor, half: Tensor) -> Tensor:
    """L (L^T B L)^(-1/2) L^T, the map from B to L L^T."""
    w = factor @ half
    return w @ w.mT


def trace(a: Tensor) -> Tensor:
    return a.diagonal(dim1=-2, dim2=-1).sum(-1)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, argument: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[..., None, None] * ctx.saved_tensors[0], None, None


def with_gradient(argument: Tensor, value: Tensor, gradient: Tensor | None) -> Tensor:
    """`value`, with a hand-written gradient for `argument`."""
    if gradient is None:
        return value
    attached: Tensor = _KnownGradient.apply(argument, value.to(argument.dtype), gradient.to(argument.dtype))
    return attached
