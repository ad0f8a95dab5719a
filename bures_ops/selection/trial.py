"""The small problems on which a GPU backend must agree with `torch` before its first use on a device.

They reach the on-chip and the tiled iteration, split reductions, and factors of one panel and of several.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..linalg import covariance, roots, rows
from ..linalg.route import Route

F32, F64 = torch.float32, torch.float64
# n, m, d, route, dtype
DISTANCES = (
    (9, 12, 20, rows.KERNEL, F32),
    (48, 64, 528, rows.KERNEL, F32),
    (144, 160, 528, rows.KERNEL, F32),
    (40, 30, 10, rows.CHOLESKY, F32),
    (80, 70, 40, rows.CHOLESKY, F32),
    (256, 272, 112, rows.CHOLESKY, F32),
    (40, 30, 10, rows.QR, F64),
    (50, 40, 150, rows.KERNEL, F64),
    (70, 66, 200, rows.KERNEL, F64),
)
MEASURED = ((9, 12, 20, rows.KERNEL, F32), (80, 70, 40, rows.CHOLESKY, F32))
LOSS = rows.Options("auto", keeps=True, center=True, eps=1e-6, covariance="sum", measures=False, means=False)
ROOTS = (20, 40, 130)
# Far above rounding on these well-conditioned problems, and below what unsplit TF32 products would give.
TOLERANCE = {F32: 2e-4, F64: 1e-9}


def try_distances(backend: Backend, device: torch.device) -> None:
    for problems, options in ((DISTANCES, LOSS), (MEASURED, LOSS._replace(eps=None, measures=True))):
        for n, m, d, route, dtype in problems:
            x, y = _sample(n, d, dtype), _sample(m, d, dtype)
            # Rows in common keep X Y^T far from singular, so that the gradients are well determined.
            y[: min(n, m)] += 2 * x[: min(n, m)]
            _try(
                f"distance of {n} and {m} rows of {d}", backend, device, route, options, x.new_ones(()), x, y
            )


def try_matrices(backend: Backend, device: torch.device) -> None:
    for d in ROOTS:
        a, g = _covariance(3 * d, d), _sample(d, d, F32)
        _try(f"root of size {d}", backend, device, roots.ROOT, roots.Options("auto", None), g, a)
    a, b, options = _covariance(60, 20), _covariance(200, 20), covariance.Options("auto", keeps=True)
    _try("distance of two covariances", backend, device, covariance.ITERATED, options, a.new_ones(()), a, b)


def _try(
    problem: str, backend: Backend, device: torch.device, route: Route, options: Any, *tensors: Tensor
) -> None:
    found = route.with_gradients(backend, options, *(t.to(device) for t in tensors))
    _compare(problem, found, route.with_gradients(Backend(), options, *tensors))


def _sample(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(rows)  # the caller's random stream is left alone
    return torch.randn(rows, columns, dtype=dtype, device="cpu", generator=generator)


def _covariance(n: int, d: int) -> Tensor:
    x = _sample(n, d, F64)
    return (x.mT @ x).float()


def _compare(problem: str, found: list[Tensor], expected: list[Tensor]) -> None:
    for index, (ours, reference) in enumerate(zip(found, expected, strict=True)):
        error = float((ours.cpu() - reference).norm() / reference.norm())
        if not error <= TOLERANCE[reference.dtype]:
            what = "a gradient" if index else "the value"
            raise ArithmeticError(f"{what} of a {reference.dtype} {problem} is off by {error:.1e}")


TRIALS = (try_distances, try_matrices)
