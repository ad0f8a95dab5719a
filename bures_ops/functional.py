"""Typed, documented fronts of the operators in `torch.ops.bures`."""

from typing import Literal

import torch
from torch import Tensor

from .ops import compat, roots
from .ops import distance as batches

BackendName = Literal["auto", "torch", "cpp", "triton", "cupy"]
Covariance = Literal["sum", "mean", "unbiased"]
Expression = Literal["auto", "feature", "kernel"]


def distance(
    phi_real: Tensor,
    phi_fake: Tensor,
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
    # The dispatcher takes a tenth of a small step. It is needed to convert options, and by whoever watches.
    is_plain = type(center) is type(normalize) is type(squared) is bool and type(eps) is float
    is_direct = is_plain and not (compat.is_intercepted(phi_real) or compat.is_intercepted(phi_fake))
    result: Tensor = (batches.distance if is_direct else torch.ops.bures.distance.default)(
        phi_real,
        phi_fake,
        center=center,
        normalize=normalize,
        covariance=covariance,
        eps=eps,
        expression=expression,
        squared=squared,
        backend=backend,
    )
    return result


def covariance_distance(
    a: Tensor, b: Tensor, *, squared: bool = True, backend: BackendName = "auto"
) -> Tensor:
    """The squared Bures distance Tr A + Tr B - 2 Tr (A^(1/2) B A^(1/2))^(1/2).

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        b: Likewise. Leading dimensions broadcast, and each matrix is factored once.
        squared: False gives the metric itself, whose gradient at 0 is zero.
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (...); NaN where a matrix is not near such a one.
    """
    result: Tensor = torch.ops.bures.covariance_distance.default(a, b, squared=squared, backend=backend)
    return result


def sqrtm(a: Tensor, *, backend: BackendName = "auto") -> Tensor:
    """The positive semi-definite S with S S = A.

    At a singular matrix the gradient is the finite one along matrices of the same rank.

    Args:
        a: Symmetric or Hermitian, and positive semi-definite, shape (..., d, d).
        backend: "auto" takes the fastest that works on the device.

    Returns:
        Shape (..., d, d); NaN where a matrix is not near such a one.
    """
    if not compat.is_intercepted(a):  # the dispatcher would take as long as a small root
        return roots.sqrtm(a, backend=backend)
    result: Tensor = torch.ops.bures.sqrtm.default(a, backend=backend)
    return result


def inv_sqrtm(a: Tensor, *, rtol: float | None = None, backend: BackendName = "auto") -> Tensor:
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
    result: Tensor = torch.ops.bures.inv_sqrtm.default(a, rtol=rtol, backend=backend)
    return result
