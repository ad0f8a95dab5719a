"""Small pieces of algebra on symmetric matrices."""

import torch
from torch import Tensor

from ..backends import lapack
from ..backends.reference import Backend
from ..tolerances import GRADE


def diagonal(a: Tensor) -> Tensor:
    return a.diagonal(dim1=-2, dim2=-1)


def deviations(a: Tensor) -> Tensor:
    return diagonal(a).double().abs().sqrt()


def outer(x: Tensor) -> Tensor:
    return x[..., :, None] * x[..., None, :]


def outer_sum(x: Tensor) -> Tensor:
    return x[..., :, None] + x[..., None, :]


def identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def symmetric_part(a: Tensor) -> Tensor:
    return (a + a.mT).mul_(0.5).contiguous()


def graded_symmetric_part(z: Tensor, sizes: Tensor) -> Tensor:
    """Z made symmetric, where Z[i, j] is the more accurate of two twins if sizes[i] is well above sizes[j].

    Twins of like size are averaged, which cancels the error of a slightly turned polar factor.
    """
    is_better = sizes[..., :, None] > GRADE * sizes[..., None, :]
    return symmetric_part(torch.where(is_better.mT, z.mT, z))


def product(backend: Backend, first: Tensor, *others: Tensor) -> Tensor:
    """From left to right, in the dtype of the first. Each is contiguous, or the `.mT` of such a one."""
    for other in others:
        first = backend.matmul(first, other, first.dtype)
    return first


def sandwich(backend: Backend, bread: Tensor, filling: Tensor) -> Tensor:
    """In the dtype of `bread`."""
    return symmetric_part(product(backend, bread, filling, bread))


def eigenpairs(a: Tensor) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors as rows. A NaN counts as zero, or the solver would raise."""
    values, vectors = lapack.eigenpairs(a.nan_to_num(0, 0, 0), may_rotate=False)
    return values, vectors.contiguous()


def among_last(count: Tensor, values: Tensor) -> Tensor:
    return torch.arange(values.shape[-1], 0, -1, device=values.device) <= count[..., None]
