"""Norms and reciprocals that neither overflow nor divide by zero, and that keep a NaN."""

import torch
from torch import Tensor


def reciprocal_or_zero(x: Tensor) -> Tensor:
    return torch.where(x < torch.finfo(x.dtype).tiny, 0, x.reciprocal())


def safe_norm(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The Euclidean norm over `dims`, which are kept."""
    peak = x.abs().amax(dims, keepdim=True)
    return peak * torch.linalg.vector_norm(x * reciprocal_or_zero(peak), dim=dims, keepdim=True)


def frobenius(x: Tensor) -> Tensor:
    """|X|_F with shape (..., 1, 1)."""
    return safe_norm(x, (-2, -1))
