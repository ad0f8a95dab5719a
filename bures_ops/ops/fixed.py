"""The operators with fixed statistics on one side or both. Only new rows have derivatives."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.formulas import inner
from ..backends.operands import Factor
from ..backends.reference import Backend, Kernel
from ..linalg import covariance, rows
from ..linalg.few_rows import by_triangle
from ..linalg.route import Spec
from ..linalg.running import root_trace
from ..selection.solvers import task_for
from ..tolerances import F64
from . import checks, distance
from .primitives import Options, Rounding, factor, polar, solve
from .registration import Derivatives, Operator, Saved, Signature, Tensors, or_zero, publish


@publish(
    "_running_root_trace(Tensor rows, Tensor past, Tensor r, bool is_double, str backend) -> (Tensor, Tensor)"
)
def running_root_trace(rows: Tensor, past: Tensor, r: Tensor, is_double: bool, backend: str) -> Tensors:
    """Tr G^(1/2) for G = past + R rows^T rows R^T, and G with no gradient: the step of `FrechetLoss`."""
    value, _, g = _RUNNING([rows, past, r], Rounding(backend, is_double))
    return value, g.detach()


class _WithSlope(Operator):
    """Its results begin with a number and that number's gradient, so only a second derivative costs more."""

    @abstractmethod
    def slope(self, backend: str, fixed: Tensors, rows: Tensor) -> Tensor:
        """The second result, in the primitives."""

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        gradient = or_zero(cotangents[0], saved.outputs[0])[..., None, None] * saved.outputs[1]
        return [gradient if cotangents[1] is None else gradient + self._curvature(saved, cotangents[1])]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        along = or_zero(tangents[0], saved.inputs[0])
        return [inner(saved.outputs[1], along), self._curvature(saved, along)]

    def _curvature(self, saved: Saved, along: Tensor) -> Tensor:
        """A product with the Hessian, which is its own adjoint."""
        slope = functools.partial(self.slope, saved.options.backend, saved.inputs[1:])
        product: Tensor = torch.func.vjp(slope, saved.inputs[0])[1](along)[0]
        return product


class _Running(_WithSlope):
    def signature(self, given: Sequence[Spec], options: Rounding) -> Signature:
        rows = checks.leading(given[0])._replace(dtype=F64)
        k, d = checks.leading(given[2]).shape[-2], rows.shape[-1]
        return [rows, rows.each(k, k), rows.each(k, d)], [rows.each(), rows, rows.each(k, k)]

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        task = task_for("FrechetLoss", backend, device, given[1:2], options)
        return lambda inputs: root_trace(task, inputs[0], inputs[1], inputs[2], options.dtype)

    def slope(self, backend: str, fixed: Tensors, rows: Tensor) -> Tensor:
        (past, r), w = fixed, rows @ fixed[1].mT
        own = factor(past + w.mT @ w, backend)
        return w @ solve(own, polar(own.r, backend), backend) @ r

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        rows, _, r = saved.inputs
        growth = r @ rows.mT @ or_zero(tangents[0], rows) @ r.mT
        return [*super().jvp(saved, tangents), growth + growth.mT]


class _Triangle(_WithSlope):
    """The Fréchet distance of a batch from a mean and a factor's triangle. `rows` have its covariance."""

    def signature(self, given: Sequence[Spec], options: covariance.Options) -> Signature:
        m, d = checks.leading(given[0]).shape[-2:]
        batch, rank = Spec((max(m, 2), d), given[0].dtype), min(checks.leading(given[-1]).shape[-2], d)
        triangle = [Spec((d,), torch.int64), batch.wide(1, 1), batch.wide(rank, d)]
        slope = batch if options.keeps else batch.each(0, 0)
        return [batch, batch.wide(2, d), batch.each(d + 1, d), *triangle], [batch.each(), slope]

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        (solver,) = task_for("against_moments", backend, device, given[:1], options).solvers or [by_triangle]
        return lambda inputs: solver(backend, inputs[0], inputs[1], inputs[3:], options.keeps)

    def slope(self, backend: str, fixed: Tensors, batch: Tensor) -> Tensor:
        options = rows.Options(backend, True, True, None, "unbiased", measures=True, means=True)
        spread = functools.partial(distance.definition, None, options, fixed[1] + fixed[0].sum(0))
        found: Tensor = torch.func.grad(spread)(batch)
        return found


class _BetweenFactors(Operator):
    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        r = checks.leading(given[0])
        d = r.shape[-1]
        return [r.wide(d, d), r.each(d, dtype=torch.int32)] * 2, [r.wide()]

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        def kernel(inputs: Tensors) -> Tensors:
            a, b = (covariance.Factored.of(r, Factor(r, pivots)) for r, pivots in (inputs[:2], inputs[2:]))
            return covariance.COVARIANCES.meet(task, a, b)[:1]

        value_only = covariance.Options(options.backend, keeps=False)
        task = task_for("covariance_distance", backend, device, given[::2], value_only)
        return kernel

    def vjp(self, *_: Any) -> Derivatives:
        raise NotImplementedError("the distance between two Moments has no derivative")

    def jvp(self, *_: Any) -> Derivatives:
        return self.vjp()


_RUNNING = _Running("running", ["rows", "past", "r"], ["value", "slope", "g"], [], Rounding)
TRIANGLE = _Triangle(
    "triangle",
    ["batch", "mean", "rows", "order", "size", "panels"],
    ["value", "slope"],
    [],
    covariance.Options,
)
_BETWEEN_FACTORS = _BetweenFactors(
    "between_factors", ["ra", "pivots_a", "rb", "pivots_b"], ["value"], [], Options
)
