"""The geometry in terms of the primitives. It serves forward mode and every derivative after the first."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.formulas import reciprocal_or_zero
from ..backends.plans import Weights
from ..backends.reference import Backend
from ..geometry import leftover, mean, transport
from ..linalg import covariance
from ..linalg.route import Spec
from ..linalg.symmetric import identity, symmetric_part
from ..tolerances import F64, LEFTOVER_FLOOR
from . import checks
from .covariance import definition as distance
from .fused import fresh, push_forward, vjp_for
from .primitives import Options, factor, measured_polar, polar, range_projector, solve
from .registration import Derivatives, Operator, Saved, Signature, Tensors, or_zero

State = Callable[[], dict[str, Tensor]]


def transport_map(state: State, options: transport.Options, a: Tensor, b: Tensor) -> Tensor:
    """A ridge makes sense only in float64, and the rank only in the input's dtype."""

    def solved(a: Tensor, b: Tensor) -> Tensor:
        x, y = factor(a, options.backend), factor(b, options.backend)
        projector = range_projector(x, options.backend)
        p = measured_polar(x, y, a.dtype, options.backend)[1]
        (left, right), has_more = leftover.unpaired(p), leftover.count(x, y, p.detach()) > 0
        rest = left @ x.r @ leftover.mixing(a, b) @ y.r.mT @ right * has_more[..., None, None]
        whole = p + polar(rest, options.backend, LEFTOVER_FLOOR)
        inside = projector @ solve(x, whole @ y.r, options.backend)
        return symmetric_part(2 * inside - inside @ projector)

    ridges = transport.ridges_in(state()["state"])
    has_ridge = ridges.flatten(-2).any(-1)[..., None, None]
    raised = [torch.where(has_ridge, t, identity(t)) for t in transport.raised(ridges, a, b)]
    return torch.where(has_ridge, solved(*raised), solved(a, b))


def cross_term(_: Any, options: transport.Options, a: Tensor, b: Tensor) -> Tensor:
    x, y = factor(a, options.backend), factor(b, options.backend)
    half = x.r.mT @ measured_polar(x, y, a.dtype, options.backend)[1] @ y.r
    return 2 * symmetric_part(Weights.at(options.t).halved(half, a, b))


def table(_: Any, options: covariance.Options, a: Tensor) -> Tensor:
    upper = distance(None, options, a.unsqueeze(-3), a.unsqueeze(-4)).triu(1)
    return upper + upper.mT


def barycenter(state: State, options: covariance.Options, covariances: Tensor, weights: Tensor) -> Tensor:
    known = state()["r"]
    members = [
        t.expand(*known.shape[:-2], -1, -1, -1) for t in (factor(covariances, options.backend).r, weights)
    ]
    (r,) = _CENTRE([known, *members], Options(options.backend))
    return r.mT @ r


class _FixedPoint(Operator):
    """An x with x = `step(x, *inputs)`, where the step's derivative for x is the J of `mean`.

    So dx is the response to the step's derivative for the inputs, and the response is such an x in its turn.
    J leaves a rotation of R unchanged, but nothing that is asked of R^T R has a part along one.
    """

    waits = True

    def __init__(self, name: str, *more: str) -> None:
        super().__init__(name, ["r", "members", "weights", *more], ["x"], [], Options)

    @abstractmethod
    def step(self, backend: str, x: Tensor, *inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def centre(self, inputs: Tensors, outputs: Tensors) -> Tensor:
        """R, as a function of the members and weights."""

    def signature(self, given: Sequence[Spec], options: Options) -> Signature:
        r = checks.leading(given[0])
        r = r.each(r.shape[-1], r.shape[-1], dtype=F64)
        k = given[1].shape[-3:-2] or (1,)
        return [r, r.each(*k, *r.shape[-2:]), r.each(*k, 1, 1), r][: len(given)], [r]

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        given = [
            self.centre(saved.inputs, saved.outputs),
            *saved.inputs[1:3],
            or_zero(cotangents[0], saved.outputs[0]),
        ]
        step, operands = functools.partial(self.step, saved.options.backend), [*saved.outputs, *saved.inputs]
        pull_back = vjp_for(operands)(step, *fresh(operands))[1]
        return pull_back(_RESPONSE(given, saved.options)[0])[1:]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        moved = push_forward(
            lambda *x: self.step(saved.options.backend, *x),
            [*saved.outputs, *saved.inputs],
            [None, *tangents],
        )
        return _RESPONSE([self.centre(saved.inputs, saved.outputs), *saved.inputs[1:3], moved], saved.options)


def _averaged(backend: str, r: Tensor, members: Tensor, weights: Tensor) -> Tensor:
    return (weights * (polar(r.unsqueeze(-3) @ members.mT, backend) @ members)).sum(-3)


class _Centre(_FixedPoint):
    """The R that is already known, with its derivatives."""

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        return [inputs[0].clone()]

    def step(self, backend: str, x: Tensor, *inputs: Tensor) -> Tensor:
        return _averaged(backend, x, *inputs[1:])

    def centre(self, inputs: Tensors, outputs: Tensors) -> Tensor:
        return outputs[0]


class _Response(_FixedPoint):
    """The u with u = g + J u."""

    def kernel(self, backend: Backend, inputs: Tensors, options: Options) -> Tensors:
        r, members, weights, g = inputs
        sizes = torch.linalg.matrix_norm(members)
        unit = members * reciprocal_or_zero(sizes)[..., None, None]
        scaled, total = mean.Members.of(unit, sizes, weights[..., 0, 0])
        x = r.reshape(-1, *r.shape[-2:]) * reciprocal_or_zero(total)
        return [mean.response(backend, scaled, x, g.view_as(x), F64)[0].view_as(r).clone()]

    def step(self, backend: str, x: Tensor, *inputs: Tensor) -> Tensor:
        r, members, weights, g = inputs
        return g + torch.func.vjp(lambda r: _averaged(backend, r, members, weights), r)[1](x)[0]

    def centre(self, inputs: Tensors, outputs: Tensors) -> Tensor:
        return inputs[0]


_CENTRE, _RESPONSE = _Centre("centre"), _Response("response", "g")
