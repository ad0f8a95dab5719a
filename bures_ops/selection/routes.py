"""The route of each operator. Every route works at any size, so a traced size may be only a guess."""

import torch

from ..backends.operands import wide_dtype
from ..linalg import covariance, roots, rows, spectral
from ..linalg.pairs import PairRoute
from ..linalg.route import Route
from .table import LONG_SIDE, TABLE, select


def for_root(operator: str, d: int, dtype: torch.dtype, device: torch.device, backend: str) -> Route:
    if _by_eigensolver(operator, d, dtype, device, backend):
        return spectral.ROOT if operator == "sqrtm" else spectral.INVERSE_ROOT
    return roots.ROOT if operator == "sqrtm" else roots.INVERSE_ROOT


def for_covariances(d: int, dtype: torch.dtype, device: torch.device, backend: str) -> PairRoute:
    return (
        covariance.SPECTRAL
        if _by_eigensolver("covariance_distance", d, dtype, device, backend)
        else covariance.ITERATED
    )


def _by_eigensolver(operator: str, d: int, dtype: torch.dtype, device: torch.device, backend: str) -> bool:
    """Eigensolvers wait for a GPU and are slow on it, but win on a CPU at large sizes."""
    if device.type != "cpu":
        return False
    crossover = TABLE[select(backend, device).name].crossovers.get((operator, dtype))
    return crossover is not None and d >= crossover


def for_rows(
    n: int, m: int, d: int, dtype: torch.dtype, device: torch.device, expression: str, measures: bool
) -> PairRoute:
    if measures and d <= min(n, m):  # only a factor holds columns whose units are far apart
        expression = "feature"
    elif expression == "auto":
        expression = cheaper_expression(n, m, d)
    if expression == "kernel":
        is_long = measures and device.type == "cpu" and max(n, m) >= LONG_SIDE * min(n, m)
        return rows.LONG_KERNEL if is_long else rows.KERNEL
    return rows.QR if dtype == wide_dtype(device) else rows.CHOLESKY


def cheaper_expression(n: int, m: int, d: int) -> str:
    """By operation count, with the feature expression's float64 work counted twice."""

    def iteration(height: int, width: int) -> int:
        short = min(height, width)
        return 14 * short * short * (3 * max(height, width) + short)

    if d < min(n, m):
        return "feature"
    kernel = 4 * n * m * d + iteration(n, m)
    feature = 6 * (n + m) * d * d + 16 * d * d * d + iteration(d, d)
    return "feature" if feature < kernel else "kernel"
