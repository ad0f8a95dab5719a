"""Argument checks. Each error names the argument as the caller knows it."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..backends.formulas import frobenius
from ..linalg.route import Spec
from ..selection.table import TABLE
from . import compat

BACKENDS = ("auto", *TABLE)
# Each dtype that is accepted, and the one that it is computed in.
REAL = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
REAL_OR_COMPLEX = REAL | {torch.complex64: torch.complex64, torch.complex128: torch.complex128}

Description = tuple[torch.Size, torch.dtype, torch.device]


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def computable(name: str, t: Tensor, dtypes: dict[torch.dtype, torch.dtype] = REAL) -> Tensor:
    """`t` in the dtype it is computed in."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(t).__name__}")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    dtype = dtypes.get(t.dtype)
    if dtype is None:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {', '.join(others)} or {last}, got {t.dtype}")
    return t if dtype is t.dtype else t.to(dtype)


def batch(name: str, t: Tensor, least_rows: int = 1) -> Tensor:
    t = computable(name, t)
    shape = t.shape
    if len(shape) < 2:
        raise ValueError(f"{name} must have shape (..., rows, features), got {tuple(shape)}")
    if shape[-2] < least_rows:
        need = "one row" if least_rows == 1 else "two rows for an unbiased covariance"
        raise ValueError(f"{name} needs at least {need}, got shape {tuple(shape)}")
    return t


def matrix(name: str, t: Tensor) -> Tensor:
    """`t` in the dtype it is computed in, less any asymmetry that half precision's rounding explains."""
    a = computable(name, t, REAL_OR_COMPLEX)
    shape = a.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{name} must be square, with shape (..., d, d), got {tuple(shape)}")
    if a is t or shape[-1] == 0:
        return a
    skew = (a - a.mT) / 2
    is_rounding = frobenius(skew.detach()) <= 2 * torch.finfo(t.dtype).eps * frobenius(a.detach())
    return torch.where(is_rounding, a - skew, a)


def pair(names: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two computable tensors that belong together, with the same number of dimensions."""
    shape_a, shape_b = a.shape, b.shape
    if shape_a[-1] != shape_b[-1]:
        raise ValueError(
            f"{names} must have the same number of features (last dimension), "
            f"got shapes {tuple(shape_a)} and {tuple(shape_b)}"
        )
    if a.dtype != b.dtype and a.dtype.to_real() != b.dtype.to_real():
        which = "first" if a.dtype.to_real() == torch.float64 else "second"
        raise TypeError(f"{names} must have the same dtype if either is float64, and only the {which} is")
    if a.device != b.device:
        raise ValueError(f"{names} must be on the same device, got {a.device} and {b.device}")
    if len(shape_a) == len(shape_b) == 2:
        return a, b
    if not all(p == q or p == 1 or q == 1 for p, q in zip(shape_a[-3::-1], shape_b[-3::-1], strict=False)):
        raise ValueError(
            f"the leading dimensions of {names} must broadcast, "
            f"got shapes {tuple(shape_a)} and {tuple(shape_b)}"
        )
    if missing := len(shape_a) - len(shape_b):
        a, b = (a, b[(None,) * missing]) if missing > 0 else (a[(None,) * -missing], b)
    a = _unexpanded(a, b)
    return a, _unexpanded(b, a)


def _unexpanded(t: Tensor, other: Tensor) -> Tensor:
    """`t` without the repeats of an `expand`, where broadcasting against `other` brings them back for free.

    Each repeat has a derivative of its own, so a tensor that may be differentiated stays as it is.
    """
    if (t.requires_grad and torch.is_grad_enabled()) or not compat.is_unobserved([t]) or t.is_contiguous():
        return t
    for dim in range(t.dim() - 2):
        if t.stride(dim) == 0 and t.shape[dim] == other.shape[dim] > 1:
            t = t.narrow(dim, 0, 1)
    return t


def leading(spec: Spec) -> Spec:
    """The input of an internal operator by which the others are judged."""
    if len(spec.shape) < 2:
        raise ValueError(f"a kernel needs a stack of matrices, got shape {tuple(spec.shape)}")
    if spec.dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"a kernel needs float32 or float64, got {spec.dtype}. A program that was exported and "
            "decomposed takes only the dtypes of its example"
        )
    return spec


def fitting(
    operator: str, names: Sequence[str], given: Sequence[Description], expected: Sequence[Spec]
) -> None:
    """Kernels read raw memory, so no tensor reaches one unless it is all that the kernel takes it for."""
    home = given[0][2]
    for name, (shape, dtype, device), wanted in zip(names, given, expected, strict=True):
        if (shape, dtype, device) != (*wanted, home):
            raise ValueError(
                f"{name} of bures::{operator} must be {wanted.dtype} of shape {tuple(wanted.shape)} "
                f"on {home}, got {dtype} and {tuple(shape)} on {device}. Has it changed since forward?"
            )


def dense(operator: str, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, contiguous. Sharding and offloading leave tensors behind whose storage is gone."""
    found: list[Tensor] = []
    for t in tensors:
        is_contiguous = t.is_contiguous()
        needed = t.nbytes if is_contiguous else _span(t)
        if t.untyped_storage().nbytes() < needed + t.storage_offset() * t.itemsize and needed:
            raise ValueError(
                f"{names[len(found)]} of bures::{operator} has less storage than its shape needs"
            )
        found.append(t if is_contiguous else t.contiguous())
    return found


def _span(t: Tensor) -> int:
    if t.layout != torch.strided:
        raise TypeError("a kernel needs dense tensors")
    return (
        1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    ) * t.itemsize
