"""Which way this package computes a problem, and how many operations that takes."""

import torch
from torch import Tensor

from bures_ops.linalg import covariance, spectral
from bures_ops.linalg.schedule import polar_schedule
from bures_ops.selection.routes import cheaper_expression, for_covariances, for_root
from bures_ops.selection.table import select


def of_distance(real: Tensor, fake: Tensor) -> str:
    expression = cheaper_expression(real.shape[-2], *fake.shape[-2:])
    return f"{select('auto', real.device).name}, {expression}, Newton-Schulz"


def of_sqrtm(a: Tensor) -> str:
    backend = select("auto", a.device)
    route = for_root("sqrtm", a.shape[-1], a.dtype, a.device, "auto")
    return f"{backend.name}, {'eigh' if route is spectral.ROOT else 'Newton-Schulz'}"


def of_covariance_distance(a: Tensor) -> str:
    backend = select("auto", a.device)
    route = for_covariances(a.shape[-1], a.dtype, a.device, "auto")
    return f"{backend.name}, Cholesky, {'eigvalsh' if route is covariance.SPECTRAL else 'Newton-Schulz'}"


def distance_operations(n: int, d: int) -> float:
    """float32 operations in the products of one forward + backward on two n x d batches of full rank.

    Symmetric products count half and float64 ones double.
    """
    k = n if cheaper_expression(n, n, d) == "kernel" else d
    iteration = sum(4 if c else 3 for _, _, c in polar_schedule(torch.float32, k)) * k**3
    if k == n:
        return iteration + 4 * n * n * d
    covariances, factors, solve, gradient = 2 * n * d * d, 2 * d**3 / 3, d**3, 2 * n * d * d
    return iteration + 4 * d**3 + 2 * (covariances + factors + solve + gradient)
