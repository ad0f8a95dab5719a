"""Small pieces of algebra on symmetric matrices."""

import torch
from torch import Tensor

from ..backends.reference import Backend


def diagonal(a: Tensor) -> Tensor:
    return a.diagonal(dim1=-2, dim2=-1)


def identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def symmetric_part(a: Tensor) -> Tensor:
    return (a + a.mT).mul_(0.5).contiguous()


def graded_symmetric_part(z: Tensor, sizes: Tensor) -> Tensor:
    """Z made symmetric, where Z[i, j] is the more accurate of two twins if sizes[i] is well above sizes[j].

    Twins of like size are averaged, which cancels the error of a slightly turned polar factor.
    """
    is_better = sizes[..., :, None] > 4 * sizes[..., None, :]
    return symmetric_part(torch.where(is_better.mT, z.mT, z))


def sandwich(backend: Backend, outer: Tensor, inner: Tensor) -> Tensor:
    """outer inner outer, in the dtype of `outer`."""
    return symmetric_part(backend.matmul(outer, backend.matmul(inner, outer, outer.dtype), outer.dtype))
