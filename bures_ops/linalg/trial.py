"""The small problems on which a GPU backend must agree with `torch` before its first use on a device.

They reach the on-chip and the tiled iteration, split reductions, and factors of one panel and of several.
"""

import torch
from torch import Tensor

from ..backends.first_use import TRIALS
from ..backends.reference import Backend
from . import covariance, distance, roots

F32, F64 = torch.float32, torch.float64
# n, m, d, expression, dtype
DISTANCES = (
    (9, 12, 20, "kernel", F32),
    (48, 64, 528, "kernel", F32),
    (144, 160, 528, "kernel", F32),
    (40, 30, 10, "feature", F32),
    (80, 70, 40, "feature", F32),
    (256, 272, 112, "feature", F32),
    (40, 30, 10, "feature", F64),
    (50, 40, 150, "kernel", F64),
    (70, 66, 200, "kernel", F64),
)
ROOTS = (20, 40, 130)
# Far above rounding on these well-conditioned problems, and below what unsplit TF32 products would give.
TOLERANCE = {F32: 2e-4, F64: 1e-9}


def try_distances(backend: Backend, device: torch.device) -> None:
    for n, m, d, expression, dtype in DISTANCES:
        x, y = _sample(n, d, dtype), _sample(m, d, dtype)
        # Rows in common keep X Y^T far from singular, so that the gradients are well determined.
        y[: min(n, m)] += 2 * x[: min(n, m)]
        options = distance.Options(center=True, eps=1e-6, covariance="sum", expression=expression)
        found = _distance(backend, x.to(device), y.to(device), options)
        _compare(f"distance of {n} and {m} rows of {d}", found, _distance(Backend(), x, y, options))


def try_matrices(backend: Backend, device: torch.device) -> None:
    for d in ROOTS:
        a, g = _covariance(3 * d, d), _sample(d, d, F32)
        _compare(f"root of size {d}", _root(backend, a.to(device), g.to(device)), _root(Backend(), a, g))
    a, b = _covariance(60, 20), _covariance(200, 20)
    found = _covariance_distance(backend, a.to(device), b.to(device))
    _compare("distance of two covariances", found, _covariance_distance(Backend(), a, b))


def _sample(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(rows)  # the caller's random stream is left alone
    return torch.randn(rows, columns, dtype=dtype, device="cpu", generator=generator)


def _covariance(n: int, d: int) -> Tensor:
    rows = _sample(n, d, F64)
    return (rows.mT @ rows).float()


def _distance(backend: Backend, x: Tensor, y: Tensor, options: distance.Options) -> list[Tensor]:
    value, *saved = distance.forward(backend, x, y, options)
    return [value, *distance.backward(backend, torch.ones_like(value), x, y, saved, (True, True), options)]


def _root(backend: Backend, a: Tensor, g: Tensor) -> list[Tensor]:
    saved = roots.forward(backend, a, inverse=False, rtol=None)
    return [saved[0], roots.backward(backend, g, saved, inverse=False)]


def _covariance_distance(backend: Backend, a: Tensor, b: Tensor) -> list[Tensor]:
    value, *saved = covariance.forward(backend, a, b)
    return [value, *covariance.backward(backend, torch.ones_like(value), saved, (True, True))]


def _compare(problem: str, found: list[Tensor], expected: list[Tensor]) -> None:
    for index, (ours, reference) in enumerate(zip(found, expected, strict=True)):
        error = float((ours.cpu() - reference).norm() / reference.norm())
        if not error <= TOLERANCE[reference.dtype]:
            what = "a gradient" if index else "the value"
            raise ArithmeticError(f"{what} of a {reference.dtype} {problem} is off by {error:.1e}")


TRIALS.extend((try_distances, try_matrices))
