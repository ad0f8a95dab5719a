"""The trial of a family of kernels: a small, well-conditioned problem on which they must agree with `torch`.

A family is the set of builds that one call of a primitive launches. Its problem has that call's dtypes and
layouts, at the smallest sizes that still launch every one of them.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.operands import Batch, Factor, Preparation
from ..backends.reference import Backend
from ..kernels.common.dry_run import dry_run
from ..kernels.common.trees import META, laid_out, mapped, outlined, tensors_of
from ..tolerances import F32, F64, Cutoff

Arguments = Sequence[Any]
Family = frozenset[Hashable]

# Far above rounding on these problems, and below what unsplit TF32 products would give.
TOLERANCE = {F32: 2e-4, F64: 1e-9, torch.int32: 0}
# A multiple of 4 just past each power of two, where the kernels change. Under 8, results may be all rounding.
LEAST_SIZE, SIZE_LIMITS = 8, [2**power + 4 for power in range(4, 17)]
CUTOFF, HOW = Cutoff(1e-10, 1e-12), Preparation(center=True, eps=1e-6, weight=1.5)
REFERENCE = Backend()


def family(backend: Backend, primitive: str, arguments: Arguments, device: torch.device) -> Family:
    with dry_run(device) as launches:
        getattr(backend, primitive)(*outlined(arguments))
    return frozenset(launch.build for launch in launches)


def run(backend: Backend, primitive: str, arguments: Arguments, device: torch.device) -> None:
    """Raises unless the family that these arguments need works. Their values are not read."""
    outlines = _smallest(backend, primitive, arguments, device)
    problem = PROBLEMS[primitive](*outlines)
    layouts = iter(tensors_of(outlines))

    def placed(values: Tensor) -> Tensor:
        return laid_out(next(layouts), values.shape, device).copy_(values)

    found = getattr(backend, primitive)(*mapped(placed, problem))
    compare(found, getattr(REFERENCE, primitive)(*problem))


def compare(found: Any, expected: Any) -> None:
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
        error, size = (ours.cpu() - theirs).double().norm(), theirs.double().norm()
        if not error <= TOLERANCE[theirs.dtype] * size:
            shape = tuple(theirs.shape)
            raise ArithmeticError(f"a {theirs.dtype} result of shape {shape} is off by {error / size:.1e}")


def _smallest(backend: Backend, primitive: str, arguments: Arguments, device: torch.device) -> Arguments:
    """As meta tensors."""
    wanted, leading = family(backend, primitive, arguments, device), tensors_of(arguments)[0].dim() - 2

    def resized(limit: int) -> Arguments:
        def outline(t: Tensor) -> Tensor:
            sizes = [min(n + LEAST_SIZE * (n < LEAST_SIZE), limit + n % 4) for n in t.shape[leading:]]
            return laid_out(t, (*[1] * leading, *sizes), META)

        smaller: Arguments = mapped(outline, arguments)
        return smaller

    for smaller in map(resized, SIZE_LIMITS):
        if family(backend, primitive, smaller, device) >= wanted:
            return smaller
    whole: Arguments = outlined(arguments)  # only many problems get it
    return whole


def sample(like: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)  # the caller's random stream is left alone
    return torch.randn(like.shape, dtype=F64, device="cpu", generator=generator).to(like.dtype)


def _conditioned(like: Tensor, symmetric: bool = False) -> Tensor:
    """With singular values from 0.3 to 1."""
    u, _, vh = torch.linalg.svd(sample(like).double(), full_matrices=False)
    m: Tensor = u * torch.linspace(0.3, 1, u.shape[-1], dtype=F64, device="cpu") @ (u.mT if symmetric else vh)
    return ((m + m.mT) / 2 if symmetric else m).to(like.dtype)


def _rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Preparation, Preparation]:
    return sample(x) + 3, sample(y, seed=1) - 2, HOW, HOW


def _batches(x: Batch, y: Batch) -> tuple[Batch, Batch]:
    return REFERENCE.prepare(*_rows(x.values, y.values))


def _kernel_gradients(
    x: Batch, y: Batch, p: Tensor, m: Tensor, upstream: Tensor, needs: Sequence[bool]
) -> Arguments:
    x, y = _batches(x, y)
    return x, y, _conditioned(p), REFERENCE.cross(x, y, m.dtype), sample(upstream), (True, True)


def _feature_gradients(
    x: Batch, y: Batch, p: Tensor, factors: Sequence[Factor], upstream: Tensor, needs: Sequence[bool]
) -> Arguments:
    x, y = _batches(x, y)
    return x, y, _conditioned(p), REFERENCE.factor(x, y, CUTOFF), sample(upstream), (True, True)


def _sylvester(s: Tensor, g: Tensor, schedule: Any) -> Arguments:
    return _conditioned(s, symmetric=True), sample(g, seed=1) + sample(g, seed=1).mT, schedule


# For each primitive that has kernels: from arguments without values, a problem on the CPU.
PROBLEMS: dict[str, Callable[..., Arguments]] = {
    "matmul": lambda a, b, dtype: (sample(a), sample(b, seed=1), dtype),
    "prepare": lambda x, y, *_: _rows(x, y),
    "cross": lambda x, y, dtype: (*_batches(x, y), dtype),
    "factor": lambda x, y, _: (*_batches(x, y), CUTOFF),
    "cholesky": lambda a, _: (_conditioned(a, symmetric=True), CUTOFF),
    "checked_cholesky": lambda a, *_: (_conditioned(a, symmetric=True), CUTOFF, 1e-4, 1e-4),
    "solve": lambda factor, b: (REFERENCE.cholesky(_conditioned(factor.r, True), CUTOFF), sample(b)),
    "polar": lambda m, schedule: (_conditioned(m), schedule),
    "sylvester": _sylvester,
    "combine": lambda x, y, p, m: (*_batches(x, y), _conditioned(p), _conditioned(m) / (2 * m.shape[-1])),
    "kernel_gradients": _kernel_gradients,
    "feature_gradients": _feature_gradients,
}
