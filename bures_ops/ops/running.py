"""`torch.ops.bures._running_distance`: the step of `FrechetLoss`, differentiable for the new rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.operands import Factor
from ..backends.reference import Backend
from ..linalg.route import Spec
from ..linalg.running import distance_and_slope
from . import checks
from .primitives import factor, polar, solve
from .registration import Derivatives, Operator, Tensors, or_zero, publish


class Options(NamedTuple):
    is_double: bool  # whether the features were
    backend: str


@publish(
    "_running_distance(Tensor rows, Tensor past, Tensor r, Tensor pivots, bool is_double, str backend) "
    "-> (Tensor, Tensor)"
)
def running_distance(
    rows: Tensor, past: Tensor, r: Tensor, pivots: Tensor, is_double: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The squared Bures distance between C = past + rows^T rows and R^T R, and C with no gradient."""
    value, _, covariance = _RUNNING([rows, past, r, pivots], Options(is_double, backend))
    return value, covariance.detach()


class _Running(Operator):
    """The distance's gradient is a result too, so only a second derivative needs the primitives."""

    def signature(
        self, given: Sequence[Spec], wide: torch.dtype, options: Options
    ) -> tuple[list[Spec], list[Spec]]:
        rows = checks.leading(given[0])._replace(dtype=wide)
        d = rows.shape[-1]
        square = rows.each(d, d)
        return [rows, square, square, rows.each(d, dtype=torch.int32)], [rows.each(), rows, square]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        dtype = torch.float64 if options.is_double else torch.float32
        return distance_and_slope(backend, inputs[0], inputs[1], Factor(*inputs[2:]), dtype)

    def vjp(
        self,
        inputs: Tensors,
        outputs: Tensors,
        cotangents: Derivatives,
        needs: Sequence[bool],
        options: Options,
    ) -> Derivatives:
        gradient = or_zero(cotangents[0], outputs[0])[..., None, None] * outputs[1]
        return [gradient if cotangents[1] is None else gradient + _curvature(inputs, cotangents[1], options)]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Options) -> Derivatives:
        along = or_zero(tangents[0], inputs[0])
        growth = inputs[0].mT @ along
        return [(outputs[1] * along).sum((-2, -1)), _curvature(inputs, along, options), growth + growth.mT]


def _slope(past: Tensor, r: Tensor, backend: str, rows: Tensor) -> Tensor:
    own = factor(past + rows.mT @ rows, backend)
    return 2 * (rows - rows @ solve(own, polar(own.r @ r.mT, backend) @ r, backend))


def _curvature(inputs: Tensors, along: Tensor, options: Options) -> Tensor:
    """A product with the Hessian, which is its own adjoint."""
    rows, past, r, _ = inputs
    product: Tensor = torch.func.vjp(functools.partial(_slope, past, r, options.backend), rows)[1](along)[0]
    return product


_RUNNING = _Running("running", ["rows", "past", "r", "pivots"], ["value", "slope", "covariance"], [], Options)
