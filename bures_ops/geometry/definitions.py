"""The geometry in terms of the primitives. It serves forward mode and every derivative after the first."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.reference import Backend
from ..linalg import covariance
from ..linalg.route import Spec
from ..linalg.symmetric import symmetric_part
from ..ops import checks
from ..ops.covariance import definition as distance
from ..ops.fused import Definition, Fused, vjp_for
from ..ops.primitives import Options, factor, polar, range_projector, solve
from ..ops.registration import Derivatives, Operator, Tensors, or_zero
from . import mean


def transport_map(_: Any, options: covariance.Options, a: Tensor, b: Tensor) -> Tensor:
    of_a, rb = factor(a, options.backend), factor(b, options.backend).r
    projector = range_projector(of_a, options.backend)
    inside = projector @ solve(of_a, _facing(of_a.r, rb, options.backend), options.backend)
    return symmetric_part(2 * inside - inside @ projector)


def cross_term(_: Any, options: covariance.Options, a: Tensor, b: Tensor) -> Tensor:
    ra, rb = factor(a, options.backend).r, factor(b, options.backend).r
    return 2 * symmetric_part(ra.mT @ _facing(ra, rb, options.backend))


def table(_: Any, options: covariance.Options, a: Tensor) -> Tensor:
    upper = distance(None, options, a.unsqueeze(-3), a.unsqueeze(-4)).triu(1)
    return upper + upper.mT


def barycenter(
    state: Callable[[], dict[str, Tensor]], options: covariance.Options, covariances: Tensor, weights: Tensor
) -> Tensor:
    known = state()["r"]
    members = [
        t.expand(*known.shape[:-2], -1, -1, -1) for t in (factor(covariances, options.backend).r, weights)
    ]
    (r,) = _CENTRE([known, *members], Options(options.backend))
    return r.mT @ r


def _facing(r: Tensor, other: Tensor, backend: str) -> Tensor:
    return polar(r @ other.mT, backend) @ other


def _fresh(saved: Tensors) -> list[Tensor]:
    """A saved tensor may belong to a transform that has ended, which torch.func cannot wrap again."""
    return [t.view_as(t) for t in saved]


def _pull_back(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Callable[..., Tensors]]:
    """torch.func refuses to run under saved-tensor hooks, and autograd cannot run under torch.func."""
    vjp = vjp_for(inputs)
    found: tuple[Any, Callable[..., Tensors]] = vjp(function, *_fresh(inputs))
    return found


def _push_forward(function: Callable[..., Tensor], inputs: Tensors, tangents: Derivatives) -> Tensor:
    """As the transpose of the pull-back, because forward mode cannot be entered from inside itself."""
    result, pull_back, *_ = torch.func.vjp(function, *_fresh(inputs))
    transposed = torch.func.vjp(pull_back, torch.zeros_like(result))[1]
    found: Tensor = transposed(tuple(map(or_zero, tangents, inputs)))[0]
    return found


class Defined(Fused):
    """For a route whose derivative is neither a number's nor its own adjoint."""

    def __init__(self, route: Any, definition: Definition) -> None:
        super().__init__(route, covariance.Options, definition)
        self.definition = definition

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Any, options: Any) -> Derivatives:
        state = {name: t.detach() for name, t in zip(self.route.state, outputs, strict=True)}
        found = _push_forward(lambda *x: self.definition(lambda: state, options, *x), inputs, tangents)
        return [found.to(inputs[0].dtype)]


class _FixedPoint(Operator):
    """An x with x = `step(x, *inputs)`, where the step's derivative for x is the J of `mean`.

    So dx is the response to the step's derivative for the inputs, and the response is such an x in its turn.
    J leaves a rotation of R unchanged, but nothing that is asked of R^T R has a part along one.
    """

    def __init__(self, name: str, *more: str) -> None:
        super().__init__(name, ["r", "members", "weights", *more], ["x"], [], Options)

    @abstractmethod
    def step(self, backend: str, x: Tensor, *inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def centre(self, inputs: Tensors, outputs: Tensors) -> Tensor:
        """R, as a function of the members and weights."""

    def signature(
        self, given: Sequence[Spec], wide: torch.dtype, options: Options
    ) -> tuple[list[Spec], list[Spec]]:
        r = checks.leading(given[0])
        r = r.each(r.shape[-1], r.shape[-1], dtype=wide)
        k = given[1].shape[-3:-2] or (1,)
        return [r, r.each(*k, *r.shape[-2:]), r.each(*k, 1, 1), r][: len(given)], [r]

    def vjp(
        self, inputs: Tensors, outputs: Tensors, cotangents: Derivatives, needs: Sequence[bool], options: Any
    ) -> Derivatives:
        given = [self.centre(inputs, outputs), *inputs[1:3], or_zero(cotangents[0], outputs[0])]
        pull_back = _pull_back(lambda *x: self.step(options.backend, *x), *outputs, *inputs)[1]
        return pull_back(_RESPONSE(given, options)[0])[1:]

    def jvp(self, inputs: Tensors, outputs: Tensors, tangents: Derivatives, options: Any) -> Derivatives:
        moved = _push_forward(
            lambda *x: self.step(options.backend, *x), [*outputs, *inputs], [None, *tangents]
        )
        return _RESPONSE([self.centre(inputs, outputs), *inputs[1:3], moved], options)


def _averaged(backend: str, r: Tensor, members: Tensor, weights: Tensor) -> Tensor:
    return (weights * _facing(r.unsqueeze(-3), members, backend)).sum(-3)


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
        unit = members / sizes.masked_fill(sizes == 0, 1)[..., None, None]
        found = mean.response(backend, mean.Members.of(unit, sizes, weights[..., 0, 0]), r, g, r.dtype)
        return [found[0].view_as(r)]

    def step(self, backend: str, x: Tensor, *inputs: Tensor) -> Tensor:
        r, members, weights, g = inputs
        return g + torch.func.vjp(lambda r: _averaged(backend, r, members, weights), r)[1](x)[0]

    def centre(self, inputs: Tensors, outputs: Tensors) -> Tensor:
        return inputs[0]


_CENTRE, _RESPONSE = _Centre("centre"), _Response("response", "g")
