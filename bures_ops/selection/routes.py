"""The route of each operator. Every route works at any size, so a traced size may be only a guess."""

import torch

from ..backends.operands import wide_dtype
from ..linalg import covariance, roots, rows, spectral
from ..linalg.pairs import PairRoute
from ..linalg.route import Route
from .table import FEW_PAIRS, LONG_SIDE, TABLE, select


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
    n: int,
    m: int,
    d: int,
    dtype: torch.dtype,
    device: torch.device,
    expression: str,
    measures: bool,
    pairs: int = 1,
    backend: str = "torch",
) -> PairRoute:
    if measures and d <= min(n, m):  # only a factor holds columns whose units are far apart
        expression = "feature"
    elif expression == "auto" and device.type == "cuda" and dtype == torch.float32 and not measures:
        expression = quicker_expression(n, m, d, pairs)
    elif expression == "auto" and _spares_a_qr(n, m, d, dtype, device, backend):
        expression = "kernel"
    elif expression == "auto":
        expression = cheaper_expression(n, m, d)
    if expression == "kernel":
        is_long = measures and device.type == "cpu" and max(n, m) >= LONG_SIDE * min(n, m)
        return rows.LONG_KERNEL if is_long else rows.KERNEL
    return rows.QR if dtype == wide_dtype(device) else rows.CHOLESKY


def _spares_a_qr(n: int, m: int, d: int, dtype: torch.dtype, device: torch.device, backend: str) -> bool:
    """A singular float64 covariance needs a QR, which costs more than any rational function of X Y^T."""
    is_singular = dtype == torch.float64 and d >= min(n, m)
    return is_singular and device.type == "cpu" and select(backend, device).is_rational


def cheaper_expression(n: int, m: int, d: int) -> str:
    """By operation count."""
    if d < min(n, m):
        return "feature"
    kernel, feature = _operations(n, m, d)
    return "feature" if feature < kernel else "kernel"


def quicker_expression(n: int, m: int, d: int, pairs: int) -> str:
    """For the float32 training loss on a card, where a few small problems are bound by latency.

    The microseconds are estimates for an H100, from instruction counts. No card has tuned them.
    """

    def iteration(side: int) -> int:  # in one program, in strips, or in three launches a step
        return 15 if side <= 32 else 30 if side <= 64 else 70 if side <= 128 else 150 if side <= 256 else 170

    if pairs > FEW_PAIRS:
        return cheaper_expression(n, m, d)
    kernel, feature = (pairs * count / 1e8 for count in _operations(n, m, d))
    kernel += 35 + iteration(max(n, m))
    feature += 50 + iteration(d) + 1.9 * d  # the factor and its solve go one pivot after another
    return "feature" if feature < kernel else "kernel"


def _operations(n: int, m: int, d: int) -> tuple[int, int]:
    """Of the kernel and of the feature expression, whose float64 work counts twice."""

    def iteration(height: int, width: int) -> int:
        short = min(height, width)
        return 14 * short * short * (3 * max(height, width) + short)

    return 4 * n * m * d + iteration(n, m), 6 * (n + m) * d * d + 16 * d * d * d + iteration(d, d)
