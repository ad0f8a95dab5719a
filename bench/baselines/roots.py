"""Rivals of `sqrtm` and `inv_sqrtm`."""

from typing import Any

import torch
from torch import Tensor

from ..oracle import at_unit_variances


class _EighRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, inverse: bool, rtol: float) -> Tensor:
        values, vectors = torch.linalg.eigh(a)
        roots = (values.where(values > rtol * values[..., -1:], 0) if rtol else values.clamp_min(0)).sqrt()
        ctx.inverse = inverse
        ctx.save_for_backward(roots, vectors)
        powers = roots.reciprocal().nan_to_num_(posinf=0) if inverse else roots
        return vectors * powers[..., None, :] @ vectors.mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        roots, vectors = ctx.saved_tensors
        column, row = roots[..., :, None], roots[..., None, :]
        divisors = (column + row).mul_(column).mul_(-row) if ctx.inverse else column + row
        inner = (vectors.mT @ upstream @ vectors).div_(divisors).nan_to_num_(0, 0, 0)
        return vectors @ inner @ vectors.mT, None, None


def eigh(a: Tensor, inverse: bool = False, rtol: float = 0) -> Tensor:
    """With a hand-written backward, which for the inverse root needs full rank."""
    root: Tensor = _EighRoot.apply(a, inverse, rtol)
    return root


def on_live(a: Tensor, inverse: bool = False, rtol: float = 0) -> Tensor:
    """`eigh` of one matrix, without its variables that have no variance."""
    live = a.diagonal().nonzero()
    return torch.zeros_like(a).index_put_((live, live.mT), eigh(a[live, live.mT], inverse, rtol))


def whitening(a: Tensor, cut: float, by_svd: bool) -> Tensor:
    """An inverse root in any units: K whitens at unit variances, and the root of K K^T is symmetric."""
    correlations, scales = at_unit_variances(a)
    values, vectors = torch.linalg.eigh(correlations)
    k = scales[:, None] * vectors[:, values > cut] * values[values > cut].rsqrt()
    if not by_svd:
        return eigh(k @ k.mT)
    axes, lengths, _ = torch.linalg.svd(k, full_matrices=False)
    root: Tensor = axes * lengths @ axes.mT
    return root


def closed_form(a: Tensor, inverse: bool = False) -> Tensor:
    """At 2 x 2 the root is (A + s I) / sqrt(Tr A + 2 s), where s is both sqrt(det A) and its determinant."""
    p, q, _, r = a.flatten(-2).unbind(-1)
    s = (p * r - q * q).sqrt()
    scale = (p + r + 2 * s).rsqrt()
    if inverse:
        p, q, r, scale = r, -q, p, scale / s
    corner = q * scale
    return torch.stack([(p + s) * scale, corner, corner, (r + s) * scale], -1).unflatten(-1, (2, 2))
