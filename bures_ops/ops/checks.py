"""Argument checks. Each error names the argument as the caller knows it."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..backends import TABLE

BACKENDS = ("auto", *TABLE)


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def computable(name: str, t: Tensor) -> Tensor:
    """`t` in the dtype it is computed in."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(t).__name__}")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if t.dtype in (torch.float32, torch.float64):
        return t
    if t.dtype in (torch.float16, torch.bfloat16):
        return t.float()
    raise TypeError(f"{name} must have dtype float16, bfloat16, float32 or float64, got {t.dtype}")


def batch(name: str, t: Tensor, least_rows: int = 1) -> Tensor:
    t = computable(name, t)
    shape = t.shape
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., rows, features) with features > 0, got {tuple(shape)}"
        )
    if shape[-2] < least_rows:
        need = "one row" if least_rows == 1 else "two rows for an unbiased covariance"
        raise ValueError(f"{name} needs at least {need}, got shape {tuple(shape)}")
    return t


def matrix(name: str, t: Tensor) -> Tensor:
    t = computable(name, t)
    if t.dim() < 2 or t.shape[-1] != t.shape[-2] or t.shape[-1] == 0:
        raise ValueError(f"{name} must be square, with shape (..., d, d) and d > 0, got {tuple(t.shape)}")
    return t


def pair(names: str, a: Tensor, b: Tensor) -> tuple[int, ...]:
    """Check that two computable tensors belong together, and return their common leading shape."""
    shape_a, shape_b = a.shape, b.shape
    if shape_a[-1] != shape_b[-1]:
        raise ValueError(
            f"{names} must have the same number of features (last dimension), "
            f"got shapes {tuple(shape_a)} and {tuple(shape_b)}"
        )
    if a.dtype != b.dtype:
        which = "first" if a.dtype == torch.float64 else "second"
        raise TypeError(f"{names} must have the same dtype if either is float64, and only the {which} is")
    if a.device != b.device:
        raise ValueError(f"{names} must be on the same device, got {a.device} and {b.device}")
    if len(shape_a) == len(shape_b) == 2:
        return ()
    try:
        return torch.broadcast_shapes(shape_a[:-2], shape_b[:-2])
    except RuntimeError:
        raise ValueError(
            f"the leading dimensions of {names} must broadcast, "
            f"got shapes {tuple(shape_a)} and {tuple(shape_b)}"
        ) from None
