"""The published routes that most training code uses today."""

import torch
from torch import Tensor

from ..oracle import prepared
from .nuclear import trace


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
    return x.square().sum((-2, -1)) + y.square().sum((-2, -1)) - 2 * norm.sqrt() * trace(root)


def sandwich(factor: Tensor, y: Tensor) -> Tensor:
    """The nuclear norm of Y R^T as Fréchet losses usually take it, from the d x d matrix R Y^T Y R^T."""
    return torch.linalg.eigvalsh(factor @ (y.mT @ y) @ factor.mT).clamp_min(1e-30).sqrt().sum()
