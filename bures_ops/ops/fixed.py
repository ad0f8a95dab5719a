"""The operators with fixed statistics on one side or both. Only new rows have derivatives."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..backends.formulas import centred, inner
from ..backends.operands import Factor
from ..backends.reference import Backend, Kernel
from ..linalg import average, covariance, rows
from ..linalg.few_rows import by_triangle
from ..linalg.route import Spec
from ..selection.solvers import task_for
from ..tolerances import F64
from . import checks, distance
from .primitives import Options, factor, polar, solve
from .registration import Derivatives, Operator, Saved, Signature, Tensors, or_zero, publish


@publish(
    "_frechet_step(Tensor features, Tensor[] state, str backend, float decay, bool training) -> Tensor[]"
)
def frechet_step(features: Tensor, state: Tensors, backend: str, decay: float, training: bool) -> Tensors:
    """The value of `FrechetLoss`, and then its next weight, mean, trace, G and doubt."""
    value, _, mean, gram, numbers = _STEP.with_state(
        [features, *state], average.Options(backend, decay, training)
    )
    return [value.clone(), numbers[0], mean, numbers[1], gram, numbers[2]]  # a caller may scale it in place


class _WithSlope(Operator):
    """Its results begin with a number and that number's gradient, so only a second derivative costs more."""

    @abstractmethod
    def slope(self, backend: str, fixed: Tensors, rows: Tensor) -> Tensor:
        """The second result, in the primitives. `fixed` is the other inputs, and then the state."""

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        gradient = or_zero(cotangents[0], saved.outputs[0])[..., None, None] * saved.outputs[1]
        return [gradient if cotangents[1] is None else gradient + self._curvature(saved, cotangents[1])]

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        along = or_zero(tangents[0], saved.inputs[0])
        return [inner(saved.outputs[1], along), self._curvature(saved, along)]

    def _curvature(self, saved: Saved, along: Tensor) -> Tensor:
        """A product with the Hessian, which is its own adjoint."""
        slope = functools.partial(self.slope, saved.options.backend, [*saved.inputs[1:], *saved.outputs[2:]])
        product: Tensor = torch.func.vjp(slope, saved.inputs[0])[1](along)[0]
        return product


class _Step(_WithSlope):
    """Its slope steers a generator, and is the gradient of its value only where there is no average."""

    kept_inputs = 2

    def signature(self, given: Sequence[Spec], options: average.Options) -> Signature:
        rows, (k, d) = checks.leading(given[0]), (checks.leading(given[1]).shape[-2], given[0].shape[-1])
        mean, gram = rows.wide(d), rows.wide(k, k)
        inputs = [
            rows.each(cast(int, torch.sym_max(rows.shape[-2], 2)), d),
            rows.wide(k, d),
            mean,
            mean,
            gram,
            *[rows.wide()] * 4,
        ]
        return inputs, [rows.each(), rows, mean, gram, rows.wide(6)]

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        def kernel(inputs: Tensors) -> Tensors:
            if inputs[0].dim() == 2:
                return average.step(task, *inputs)
            each = map(kernel, zip(*inputs, strict=True))
            return [torch.stack(outputs) for outputs in zip(*each, strict=True)]

        task = task_for("FrechetLoss", backend, device, [Spec(given[4].shape[-2:], F64)], options)
        return kernel

    def slope(self, backend: str, fixed: Tensors, features: Tensor) -> Tensor:
        """But for terms that do not move with the features."""
        (r, _, gram, numbers), n = fixed, features.shape[-2]
        share, gain = numbers[..., 3, None, None], numbers[..., 4, None, None]
        rows = centred(features)[0]
        w = rows @ r.mT
        moved = w.mT @ w * (share / (n - 1))
        own = factor(gram + (moved - moved.detach()), backend)
        spread = rows * (1 - (1 - share) / n) - w @ solve(own, polar(own.r, backend), backend) @ r
        return (2 * gain * (spread / (n - 1) + features.mean(-2, keepdim=True) / n)).to(features.dtype)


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


_STEP = _Step(
    "step",
    ["features", "r", "target_mean", "mean", "gram", "target_trace", "weight", "trace", "doubt"],
    ["value", "slope"],
    ["next_mean", "next_gram", "numbers"],
    average.Options,
)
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
