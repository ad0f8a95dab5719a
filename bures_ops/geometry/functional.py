"""Typed, documented fronts of the geometry operators in `torch.ops.bures`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..functional import BackendName
from ..ops import compat
from . import operators


def transport_map(a: Tensor, b: Tensor, *, backend: BackendName = "auto") -> Tensor:
    """The symmetric T with T A T = B: x -> T x is the cheapest way to turn N(0, A) into N(0, B).

        T = A^(-1/2) (A^(1/2) B A^(1/2))^(1/2) A^(-1/2)

    A map cannot raise the rank. From a singular A, T gives as much of B as can be reached.

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        b: Likewise. Leading dimensions broadcast.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    return _called(operators.transport_map, a, b, backend=backend)


def geodesic(a: Tensor, b: Tensor, t: float | Tensor, *, backend: BackendName = "auto") -> Tensor:
    """The covariance a share t of the way from A to B, along a shortest path of the Bures metric.

        (1 - t)^2 A + t^2 B + t (1 - t) (A T + T A),  with T = transport_map(A, B)

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        b: Likewise. Leading dimensions broadcast.
        t: A number, or a tensor that broadcasts with the leading dimensions. Beyond 0 and 1 it extrapolates.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    if isinstance(t, float) and _is_direct(a, b):
        return operators.geodesic_at_number(a, b, t, backend)
    return _called(operators.geodesic, a, b, _numbers("t", t, a), backend=backend)


def barycenter(
    covariances: Tensor, weights: Tensor | Sequence[float] | None = None, *, backend: BackendName = "auto"
) -> Tensor:
    """The S with the least weighted sum of `covariance_distance(S, covariances[i])`.

    It iterates until the result has its dtype's accuracy, and so waits for a GPU.

    Args:
        covariances: Symmetric or Hermitian, and positive semi-definite, shape (..., k, d, d).
        weights: Shape (..., k), none negative. They are divided by their sum, and are equal by default.
            Leading dimensions broadcast.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one, or, with a warning, where the
        iteration does not converge.
    """
    given = None if weights is None else _numbers("weights", weights, covariances)
    return _called(operators.barycenter, covariances, given, backend=backend)


def pairwise(
    a: Tensor, b: Tensor | None = None, *, squared: bool = True, backend: BackendName = "auto"
) -> Tensor:
    """The table of `covariance_distance(a[i], b[j])`.

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., p, d, d).
        b: Likewise, shape (..., q, d, d). By default `a` meets itself, each pair once, and the table is
            exactly symmetric with a zero diagonal.
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., p, q); NaN where a matrix is not near such a one.
    """
    return _called(operators.pairwise, a, b, squared=squared, backend=backend)


def _called(front: Callable[..., Tensor], *inputs: Tensor | None, **options: object) -> Tensor:
    if not _is_direct(*inputs):
        front = getattr(torch.ops.bures, front.__name__).default
    return front(*inputs, **options)


def _is_direct(*inputs: Any) -> bool:
    """Whether a call may pass by the dispatcher, which would take as long as a small problem."""
    return not (compat.is_intercepted(inputs[0]) or torch.overrides.has_torch_function(inputs))


def _numbers(name: str, given: Tensor | float | Sequence[float], beside: Tensor) -> Tensor:
    if isinstance(given, Tensor):
        return given
    device = beside.device if isinstance(beside, Tensor) else torch.device("cpu")
    try:
        return torch.tensor(given, dtype=wide_dtype(device), device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or real numbers, got {type(given).__name__}") from error
