"""The Triton kernels of `kernels/`: the default on CUDA, and on CPU tensors under TRITON_INTERPRET=1."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.common import tape
from ..kernels.common.dry_run import Launch
from ..tolerances import Cutoff
from .formulas import frobenius, reciprocal_or_zero
from .operands import Batch, Factor, Preparation, Schedule
from .plans import Plan, Problem
from .reasons import summary
from .reference import Backend

try:
    from ..kernels.batch import (
        combine,
        covariance,
        cross,
        feature_gradient,
        kernel_gradient,
        rows,
        statistics,
    )
    from ..kernels.common import launch, matmul, tuning
    from ..kernels.factor import cholesky, matrix_input, panels, solve
    from ..kernels.iteration import polar_on_chip, polar_tiled, sylvester
    from . import triton_plans

    IMPORT_PROBLEM = None
except Exception as error:  # a broken installation raises more than ImportError
    IMPORT_PROBLEM = f"Triton cannot be imported ({summary(error)})"


class TritonBackend(Backend):
    name = "triton"

    def decline(self, device: torch.device) -> str | None:
        if device.type == "cuda":
            return None
        if device.type == "cpu" and IMPORT_PROBLEM is None and launch.INTERPRETED:
            return None
        return IMPORT_PROBLEM or f"it needs CUDA tensors (or TRITON_INTERPRET=1), and these are on {device}"

    def obstacle(self, device: torch.device) -> str | None:
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA card of compute capability 8.0 or later"
        return IMPORT_PROBLEM

    def describe(self) -> str:
        return f"Triton {launch.triton.__version__}" + ", interpreted on the CPU" * launch.INTERPRETED

    def own_plan(self, kernel: str, problem: Problem) -> Plan | None:
        return triton_plans.plan(problem, self)

    def taped(
        self, function: Callable[..., Any], arguments: Sequence[Any], device: torch.device
    ) -> tape.Tape | None:
        """A quicker way to repeat this call, if all its work is done by this backend's kernels."""
        return tape.record(function, arguments, device, self.bound, launch.current_stream)

    def bound(self, asked: Launch, device: torch.device) -> tape.Bound | None:
        return launch.bound(asked, device)

    def matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        transposed = matmul.layout(a, b) if dtype == torch.float32 else None
        return super().matmul(a, b, dtype) if transposed is None else matmul.matmul(a, b, transposed)

    def prepare(self, x: Tensor, y: Tensor, how_x: Preparation, how_y: Preparation) -> tuple[Batch, Batch]:
        batches = _new_batch(x, how_x), _new_batch(y, how_y)
        statistics.statistics(*map(_rows, batches))
        return batches

    def cross(self, x: Batch, y: Batch, dtype: torch.dtype) -> Tensor:
        return cross.cross(_rows(x), _rows(y), dtype)

    def factor(self, x: Batch, y: Batch, cutoff: Cutoff) -> tuple[Factor, Factor]:
        first, second = self.factor_stack(covariance.covariances(_rows(x), _rows(y)), cutoff, expendable=True)
        return first, second

    def cholesky(self, a: Tensor, cutoff: Cutoff) -> Factor:
        return self.factor_stack(a.contiguous()[None], cutoff, expendable=False)[0]

    def checked_cholesky(self, a: Tensor, cutoff: Cutoff, lift: float, limit: float) -> Factor:
        if a.shape[-1] > tuning.MISFIT_ALONE:
            return super().checked_cholesky(a, cutoff, lift, limit)
        a = a.contiguous()
        balanced, sizes = matrix_input.balance(a, float(lift))
        (factor,) = self.factor_stack(balanced[None], cutoff, expendable=True)
        r = factor.r.mul_(sizes)
        matrix_input.reject_misfits(a, r.mT @ r, r, float(limit))
        return factor

    def factor_stack(self, a: Tensor, cutoff: Cutoff, expendable: bool) -> list[Factor]:
        """The factors of a[0] and, if there is one, a[1]. An expendable `a` may be overwritten."""
        sides = panels.factor_by_panels(
            self.run_panel, a, float(cutoff.own), float(cutoff.largest), expendable
        )
        return [Factor(*side) for side in sides]

    def run_panel(self, matrices: int, panel: "panels.Panel") -> None:
        cholesky.run_panel(matrices, panel)

    def solve(self, factor: Factor, b: Tensor) -> Tensor:
        return solve.solve(panels.Pivoted(*factor), b.contiguous())

    def polar(self, m: Tensor, schedule: Schedule) -> Tensor:
        size = max(m.shape[-2:])
        if size > tuning.LONGEST_FLOAT32_SIDE:
            return polar_tiled.polar_tiled(m.double().contiguous(), schedule).to(m.dtype)
        config = tuning.polar_on_chip(m.dtype, size, m.device)
        if config is None:
            return polar_tiled.polar_tiled(m.contiguous(), schedule)
        return polar_on_chip.polar_on_chip(m.contiguous(), schedule, config)

    def sylvester(self, s: Tensor, g: Tensor, schedule: Schedule) -> Tensor:
        s, g = s.contiguous(), g.contiguous()
        config = tuning.sylvester_on_chip(s.dtype, s.shape[-1], s.device)
        if config is not None:
            return sylvester.sylvester_on_chip(s, g, schedule, config)
        shrink = reciprocal_or_zero(frobenius(s))
        return torch.where(
            shrink == 0, 0, sylvester.sign_corner(s * shrink, g, shrink, schedule) * (0.5 * shrink)
        )

    def combine(self, x: Batch, y: Batch, p: Tensor, m: Tensor) -> Tensor:
        if m.shape[-2] * m.shape[-1] > tuning.OVERLAP_ALONE:
            return super().combine(x, y, p, m)
        return combine.combine(_rows(x), _rows(y), p, m)

    def kernel_gradients(
        self, x: Batch, y: Batch, p: Tensor, m: Tensor, upstream: Tensor, needs: Sequence[bool]
    ) -> list[Tensor]:
        return kernel_gradient.kernel_gradients(_rows(x), _rows(y), p, m, upstream, needs)

    def feature_gradients(
        self,
        x: Batch,
        y: Batch,
        p: Tensor,
        factors: Sequence[Factor],
        upstream: Tensor,
        needs: Sequence[bool],
    ) -> list[Tensor]:
        pivoted = [panels.Pivoted(*factor) for factor in factors]
        return feature_gradient.feature_gradients(_rows(x), _rows(y), p, pivoted, upstream, needs)


def _new_batch(values: Tensor, how: Preparation) -> Batch:
    *leading, n, d = values.shape
    mean, norms, trace = (
        values.new_empty((*leading, *size), dtype=torch.float64) for size in ((d,), (n,), ())
    )
    return Batch(values, mean, norms, trace, how)


def _rows(x: Batch) -> "rows.Rows":
    center, eps, weight = x.how
    return rows.Rows(*x[:4], x.values.shape[-2], int(center), float(eps or 0), float(weight))
