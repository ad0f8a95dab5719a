"""A complex Hermitian matrix as the real symmetric [[Re, -Im], [Im, Re]], which has each eigenvalue twice.

Sums, products and so all matrix functions carry over, and autograd gives torch's complex convention.
"""

import torch
from torch import Tensor


def as_real(a: Tensor) -> Tensor:
    real, imaginary = (a.real, a.imag) if a.is_complex() else (a, torch.zeros_like(a))
    return torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)


def as_complex(a: Tensor) -> Tensor:
    d = a.shape[-1] // 2
    return torch.complex((a[..., :d, :d] + a[..., d:, d:]) / 2, (a[..., d:, :d] - a[..., :d, d:]) / 2)
