"""Typed, documented fronts of the operators in `torch.ops.bures`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from .ops import compat, geometry, roots
from .ops import covariance as matrices
from .ops import distance as batches
from .ops.registration import FRONTS
from .statistics.arrays import Array, Numbers, as_tensor

# A function of matrices gives an array if it is given only arrays.
Matrices = TypeVar("Matrices", bound=Array)
BackendName = Literal["auto", "torch", "cpp", "triton", "cupy"]
Covariance = Literal["sum", "mean", "unbiased"]
Expression = Literal["auto", "feature", "kernel"]
# The types that each operator's options have when they need no conversion.
_KINDS = {front: tuple(map(type, (front.__kwdefaults__ or {}).values())) for front in FRONTS}


def distance(
    phi_real: Array,
    phi_fake: Array,
    *,
    center: bool = True,
    normalize: bool = True,
    covariance: Covariance = "sum",
    eps: float = 1e-6,
    expression: Expression = "auto",
    squared: bool = True,
    backend: BackendName = "auto",
) -> Tensor:
    """The squared Bures distance between the covariances of two batches of features.

    With the defaults this is the loss term of De Meulemeester et al., "The Bures Metric for Generative
    Adversarial Networks". For the prepared batches X and Y, and |.|_* the sum of singular values:

        sqrt(m / n) |X|_F^2 + sqrt(n / m) |Y|_F^2 - 2 |X Y^T|_*

    Args:
        phi_real: Shape (..., n, d).
        phi_fake: Shape (..., m, d). Leading dimensions broadcast.
        center: Subtract each batch's own column mean.
        normalize: Then divide each row by max(its norm, eps).
        covariance: "sum" is the formula above. "mean" compares X^T X / n with Y^T Y / m, and "unbiased"
            divides by n - 1 and m - 1.
        eps: The least divisor of a row.
        expression: "feature" works on d x d matrices, "kernel" on n x m; "auto" takes the quicker.
            Without `normalize` or `squared`, batches of at least d rows always take "feature".
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (...); float64 for float64 input, else float32.
    """
    return call(
        batches.distance,
        _tensors(("phi_real", "phi_fake"), (phi_real, phi_fake)),
        {
            "center": center,
            "normalize": normalize,
            "covariance": covariance,
            "eps": eps,
            "expression": expression,
            "squared": squared,
            "backend": backend,
        },
    )


def covariance_distance(
    a: Matrices, b: Matrices, *, squared: bool = True, backend: BackendName = "auto"
) -> Matrices:
    """The squared Bures distance Tr A + Tr B - 2 Tr (A^(1/2) B A^(1/2))^(1/2).

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        b: Likewise. Leading dimensions broadcast.
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (...); NaN where a matrix is not near such a one.
    """
    return _of_matrices(matrices.covariance_distance, ("a", "b"), (a, b), squared=squared, backend=backend)


def sqrtm(a: Matrices, *, backend: BackendName = "auto") -> Matrices:
    """The positive semi-definite S with S S = A.

    At a singular matrix the gradient is the finite one along matrices of the same rank.

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    return _of_matrices(roots.sqrtm, ("a",), (a,), backend=backend)


def inv_sqrtm(a: Matrices, *, rtol: float | None = None, backend: BackendName = "auto") -> Matrices:
    """The pseudo-inverse of `sqrtm(a)`.

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        rtol: Eigenvalues of A up to this share of the largest count as zero. By default a
            positive definite A loses nothing, whatever its units. A singular one is cut just above its
            rounding: at 4e-6 in float32, and max(d, 500) * 2e-16 in float64.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    return _of_matrices(roots.inv_sqrtm, ("a",), (a,), rtol=rtol, backend=backend)


def transport_map(a: Matrices, b: Matrices, *, backend: BackendName = "auto") -> Matrices:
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
    return _of_matrices(geometry.transport_map, ("a", "b"), (a, b), backend=backend)


def geodesic(a: Matrices, b: Matrices, t: Numbers, *, backend: BackendName = "auto") -> Matrices:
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
    return _of_matrices(geometry.geodesic, ("a", "b"), (a, b), t, backend=backend)


def barycenter(
    covariances: Matrices, weights: Numbers | None = None, *, backend: BackendName = "auto"
) -> Matrices:
    """The S with the least weighted sum of `covariance_distance(S, covariances[i])`.

    It iterates until the result has its dtype's accuracy, and so waits for a GPU.

    Args:
        covariances: Symmetric or Hermitian, and positive semi-definite, shape (..., k, d, d).
        weights: Shape (..., k), none negative. They are divided by their sum, and are equal by default.
            Leading dimensions broadcast.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    return _of_matrices(geometry.barycenter, ("covariances",), (covariances,), weights, backend=backend)


def pairwise(
    a: Matrices, b: Matrices | None = None, *, squared: bool = True, backend: BackendName = "auto"
) -> Matrices:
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
    return _of_matrices(
        geometry.pairwise, ("a", "b"), (a,) if b is None else (a, b), squared=squared, backend=backend
    )


def call(front: Callable[..., Tensor], inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
    """The operator that `front` implements.

    The dispatcher is as slow as a small problem, so it runs only to convert options and for whoever watches.
    """
    is_plain = tuple(map(type, options.values())) == _KINDS[front] and not getattr(inputs[0], "is_mps", False)
    if is_plain and not compat.is_intercepted(inputs):
        return front(*inputs, **options)
    inputs = [torch.tensor(t, dtype=torch.float64, device="cpu") if type(t) is float else t for t in inputs]
    found: Tensor = getattr(torch.ops.bures, front.__name__).default(*inputs, **options)
    return found


def _of_matrices(
    front: Callable[..., Tensor], names: Sequence[str], given: Sequence[Matrices], *more: Any, **options: Any
) -> Matrices:
    """`more` holds the numbers that go with the matrices, if the operator takes any."""
    inputs = _tensors(names, given)
    numbers = [_numbers("weights" if len(given) == 1 else "t", more[0], inputs[0])] if more else ()
    found: Any = call(front, (*inputs, *numbers), options)
    if inputs is not given and not any(isinstance(t, Tensor) for t in (*given, *more)):
        found = found.numpy()
    result: Matrices = found
    return result


def _tensors(names: Sequence[str], given: Sequence[Any]) -> Sequence[Tensor]:
    """Arrays become tensors. They join any tensor's device, and both take the wider dtype."""
    if not (isinstance(given[0], np.ndarray) or isinstance(given[-1], np.ndarray)):
        return given
    device = next((t.device for t in given if isinstance(t, Tensor)), "cpu")
    found = [
        t if isinstance(t, Tensor) else _from_array(n, t).to(device)
        for n, t in zip(names, given, strict=False)
    ]
    is_double = any(t.dtype.to_real() == torch.float64 for t in found)
    return [t.to(torch.promote_types(t.dtype, torch.float64)) for t in found] if is_double else found


def _from_array(name: str, array: Any) -> Tensor:
    if np.iscomplexobj(array):
        return torch.complex(as_tensor(name, array.real), as_tensor(name, array.imag))
    return as_tensor(name, array)


def _numbers(name: str, given: Any, beside: Tensor) -> Tensor | float | None:
    if given is None or isinstance(given, Tensor) or (type(given) is float and name == "t"):
        return given
    given = given.copy() if isinstance(given, np.ndarray) else given  # torch takes no negative stride
    is_elsewhere = isinstance(beside, Tensor) and not beside.is_mps
    try:
        return torch.tensor(given, dtype=torch.float64, device=beside.device if is_elsewhere else "cpu")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or real numbers, got {type(given).__name__}") from error
