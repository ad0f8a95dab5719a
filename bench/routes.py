"""Which way this package computes a problem, and how many operations that takes."""

import torch
from torch import Tensor

from bures_ops.backends import select
from bures_ops.linalg.covariance import SPECTRAL_LATER
from bures_ops.linalg.distance import cheaper_expression
from bures_ops.linalg.factor import takes_spectral_route
from bures_ops.linalg.schedule import polar_schedule


def of_distance(real: Tensor, fake: Tensor) -> str:
    expression = cheaper_expression(real.shape[-2], *fake.shape[-2:])
    return f"{select('auto', real.device).name}, {expression}, Newton-Schulz"


def of_sqrtm(a: Tensor) -> str:
    backend = select("auto", a.device)
    return f"{backend.name}, {'eigh' if takes_spectral_route(backend, a, a.dtype) else 'Newton-Schulz'}"


def of_covariance_distance(a: Tensor) -> str:
    backend = select("auto", a.device)
    spectral = takes_spectral_route(backend, a, a.dtype, SPECTRAL_LATER)
    return f"{backend.name}, Cholesky, {'eigvalsh' if spectral else 'Newton-Schulz'}"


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
