"""What a user would write without this package. Each distance takes (real, fake) and uses autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .oracle import prepared

Distance = Callable[[Tensor, Tensor], Tensor]


def _traces(x: Tensor, y: Tensor) -> Tensor:
    ratio = math.sqrt(y.shape[-2] / x.shape[-2])
    return ratio * x.square().sum((-2, -1)) + y.square().sum((-2, -1)) / ratio


def _cross(x: Tensor, y: Tensor) -> Tensor:
    """A matrix with the singular values of X Y^T. The real batch needs no gradient, so it can be reduced."""
    if x.shape[-2] > x.shape[-1]:
        x = torch.linalg.qr(x, mode="r").R
    return x @ y.mT


def paper(real: Tensor, fake: Tensor, steps: int = 15) -> Tensor:
    """The paper's method: coupled Newton-Schulz in float64 on equation (4) or (5), whichever is smaller."""
    x, y = prepared(real.double()), prepared(fake.double())
    if x.shape[-2] > x.shape[-1]:
        a = (y.mT @ y) @ (x.mT @ x)
    else:
        m = x @ y.mT
        a = m @ m.mT
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    a = a + 1e-14 * identity
    norm = torch.linalg.matrix_norm(a)
    root, inverse = a / norm[..., None, None], identity
    for _ in range(steps):
        step = 0.5 * (3 * identity - inverse @ root)
        root, inverse = root @ step, step @ inverse
    return _traces(x, y) - 2 * norm.sqrt() * root.diagonal(dim1=-2, dim2=-1).sum(-1)


def svdvals(real: Tensor, fake: Tensor) -> Tensor:
    """Singular values in the input's dtype, after a QR of the real batch when n > d."""
    x, y = prepared(real), prepared(fake)
    return _traces(x, y) - 2 * torch.linalg.svdvals(_cross(x, y)).sum(-1)


def eigvalsh(real: Tensor, fake: Tensor) -> Tensor:
    """Roots of the eigenvalues of M M^T in float64."""
    x, y = prepared(real.double()), prepared(fake.double())
    m = _cross(x, y)
    squares = torch.linalg.eigvalsh(m @ m.mT)
    return _traces(x, y) - 2 * squares.clamp_min(1e-30).sqrt().sum(-1)


def pot(real: Tensor, fake: Tensor) -> Tensor:
    """POT's Bures distance on the float64 covariances, regularised as its own empirical distance does."""
    import ot

    x, y = prepared(real.double()), prepared(fake.double())
    ridge = 1e-6 * torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    mean = x.new_zeros(x.shape[-1])
    distance: Tensor = ot.gaussian.bures_wasserstein_distance(mean, mean, x.mT @ x + ridge, y.mT @ y + ridge)
    return distance.square().squeeze()


class _EighRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(a)
        roots = values.clamp_min(0).sqrt()
        ctx.save_for_backward(roots, vectors)
        return vectors * roots[..., None, :] @ vectors.mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        roots, vectors = ctx.saved_tensors
        sums = (roots[..., :, None] + roots[..., None, :]).clamp_min(torch.finfo(roots.dtype).tiny)
        return vectors @ (vectors.mT @ upstream @ vectors / sums) @ vectors.mT


def eigh_root(a: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The square root by `eigh` in `dtype`, with a hand-written backward."""
    root: Tensor = _EighRoot.apply(a.to(dtype))
    return root.to(a.dtype)
