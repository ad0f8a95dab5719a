"""`torch.ops.bures._running_root_trace`: the step of `FrechetLoss`, differentiable for the new rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..linalg.route import Spec
from ..linalg.running import root_trace
from . import checks
from .primitives import factor, polar, solve
from .registration import Derivatives, Operator, Tensors, or_zero, publish


class Options(NamedTuple):
    is_double: bool  # whether the features were
    backend: str


@publish(
    "_running_root_trace(Tensor rows, Tensor past, Tensor r, bool is_double, str backend) -> (Tensor, Tensor)"
)
def running_root_trace(
    rows: Tensor, past: Tensor, r: Tensor, is_double: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """Tr G^(1/2) for G = past + R rows^T rows R^T, and G with no gradient."""
    value, _, g = _RUNNING([rows, past, r], Options(is_double, backend))
    return value, g.detach()


class _Running(Operator):
    """The trace's gradient is a result too, so only a second derivative needs the primitives."""

    def signature(
        self, given: Sequence[Spec], wide: torch.dtype, options: Options
    ) -> tuple[list[Spec], list[Spec]]:
        rows = checks.leading(given[0])._replace(dtype=wide)
        k, d = checks.leading(given[2]).shape[-2], rows.shape[-1]
        return [rows, rows.each(k, k), rows.each(k, d)], [rows.each(), rows, rows.each(k, k)]

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        dtype = torch.float64 if options.is_double else torch.float32
        return root_trace(backend, inputs[0], inputs[1], inputs[2], dtype)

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
        growth = inputs[2] @ inputs[0].mT @ along @ inputs[2].mT
        return [(outputs[1] * along).sum((-2, -1)), _curvature(inputs, along, options), growth + growth.mT]


def _slope(past: Tensor, r: Tensor, backend: str, rows: Tensor) -> Tensor:
    w = rows @ r.mT
    own = factor(past + w.mT @ w, backend)
    return w @ solve(own, polar(own.r, backend), backend) @ r


def _curvature(inputs: Tensors, along: Tensor, options: Options) -> Tensor:
    """A product with the Hessian, which is its own adjoint."""
    rows, past, r = inputs
    product: Tensor = torch.func.vjp(functools.partial(_slope, past, r, options.backend), rows)[1](along)[0]
    return product


_RUNNING = _Running("running", ["rows", "past", "r"], ["value", "slope", "g"], [], Options)
