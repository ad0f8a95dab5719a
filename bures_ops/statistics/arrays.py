"""Features and statistics as users hold them, turned into tensors."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..backends.formulas import frobenius
from ..backends.interruptible import interruptible
from ..linalg.symmetric import diagonal, symmetric_part
from ..ops import checks
from ..tolerances import NEGATIVE, SKEW
from .stored import float64_home

Array = Tensor | np.ndarray
Numbers = Tensor | ArrayLike
Held = TypeVar("Held", Tensor, np.ndarray)


def as_tensor(name: str, values: Any) -> Tensor:
    """float32 for floats of up to 32 bits, and otherwise float64. It may share the memory of `values`."""
    if not isinstance(values, Tensor):
        return _from_array(name, values)
    if values.is_floating_point() or values.is_complex():
        return checks.computable(name, values)
    return checks.computable(name, on_float64_device(values).double())


def as_rows(name: str, values: Any, width: int | None = None) -> Array:
    """Features of shape (n, d), neither copied nor read. `width` is the d that is expected, for advice."""
    rows = squeezed(values) if isinstance(values, Tensor) else squeezed(_array(name, values))
    if rows.ndim == 2 and rows.shape[1] > 0:
        return rows
    advice = ""
    if rows.ndim > 2 and rows.shape[-1] == width:
        advice = f". Make each token a row with {name}.flatten(0, {rows.ndim - 2})"
    elif rows.ndim > 2:
        advice = f". Pool feature maps, or flatten them with {name}.flatten(1)"
    raise ValueError(f"{name} must have shape (rows, {width or 'features'}), got {tuple(rows.shape)}{advice}")


def squeezed(values: Held) -> Held:
    """A pooling layer leaves its (n, d) features with axes of length 1."""
    is_pooled = values.ndim > 3 and all(size == 1 for size in values.shape[2:])
    return values.reshape(values.shape[:2]) if is_pooled else values


def _array(name: str, values: Any) -> np.ndarray:
    if not hasattr(values, "__array__"):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(values).__name__}")
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries: drop their rows, or fill them")
    return np.asarray(values)


def _from_array(name: str, values: Any) -> Tensor:
    array = _array(name, values)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
    array = np.require(array, dtype, ["C", "A", "W"])
    # NumPy calls an axis of length 1 contiguous whatever its stride, and torch takes no negative one.
    return torch.from_numpy(array.reshape(-1).reshape(array.shape) if array.size > 1 else array.copy())


def on_float64_device(t: Tensor) -> Tensor:
    return t.to(float64_home(t.device))


def mean_and_covariance(names: tuple[str, str], mean: Numbers, covariance: Numbers) -> tuple[Tensor, Tensor]:
    """float64 tensors of shapes (d,) and (d, d) on one device, which may share the memory of the inputs."""

    def widened(name: str, values: Numbers) -> Tensor:
        given = values if isinstance(values, Tensor) else np.asanyarray(values)
        return on_float64_device(as_tensor(name, given).detach()).double()

    mu, sigma = widened(names[0], mean), widened(names[1], covariance)
    shapes = f"{tuple(mu.shape)} and {tuple(sigma.shape)}"
    # A mean taken with keepdims is a row, and np.cov of one feature is a scalar.
    mu, sigma = torch.atleast_1d(mu.squeeze()), torch.atleast_2d(sigma)
    if mu.dim() != 1 or len(mu) == 0 or sigma.shape != (len(mu), len(mu)):
        raise ValueError(f"{names[0]} must have shape (d,) and {names[1]} (d, d), got {shapes}")
    if not mu.isfinite().all():
        raise ValueError(f"{names[0]} must hold finite real numbers")
    if isinstance(covariance, Tensor) and covariance.itemsize == 2:
        sigma = checks.matrix(names[1], covariance.detach().reshape(sigma.shape)).to(sigma)
    elif isinstance(covariance, np.ndarray) and covariance.dtype == np.float16:
        sigma = checks.matrix(names[1], sigma.half()).double()
    return mu.to(sigma.device), sigma


def require_covariance(name: str, a: Tensor) -> None:
    """Raises, with the cause, for a float64 matrix that the operators would turn into NaN."""
    norm = frobenius(a)
    if not norm.isfinite():
        raise ValueError(f"{name} must hold finite real numbers")
    if norm == 0:
        return
    a = a / norm
    symmetric, work = symmetric_part(a), len(a) ** 3
    if torch.linalg.matrix_norm(a - symmetric) > SKEW:
        is_triangular = not (a.triu(1).any() and a.tril(-1).any())
        hint = ". It is triangular: for a factor L, give L @ L.T" if is_triangular else ""
        raise ValueError(f"{name} is no covariance, because it is not symmetric{hint}")
    # If no eigenvalue is below minus this, all together are within the limit, and none need be computed.
    lifted = symmetric.clone()
    diagonal(lifted).add_(NEGATIVE / len(a) ** 0.5)
    if interruptible(torch.linalg.cholesky_ex, work // 8, lifted).info == 0:
        return
    values = interruptible(torch.linalg.eigvalsh, work, symmetric)
    if values.clamp_max(0).norm() > NEGATIVE:
        least = float(values[0] * norm)
        raise ValueError(f"{name} is no covariance, because it has a negative eigenvalue of {least:.3g}")
