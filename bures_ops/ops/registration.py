"""One way to register an operator so that autograd, vmap, torch.func, compile and export all work.

A public operator checks its arguments and calls an opaque `_NAME_forward`, whose derivative is an opaque
`_NAME_backward`. Differentiating that one raises, so a second derivative is never silently wrong.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import LIBRARY, Kernel, define, with_derivative
from .eager import is_unobserved

Gradients = tuple[Tensor | None, ...]

# Broadcast inputs with more elements than this are made contiguous a part at a time.
LARGEST_COPY = 2**24


class Differentiable:
    """A forward and a backward kernel as a pair of operators.

    `forward(inputs, *options)` and its `fake` return the result, then the tensors to save.
    `backward(upstream, inputs, saved, needs, *options)` returns the gradients that `needs` asks for.
    Kernels get contiguous tensors, none of them empty. All share their number of leading dimensions.
    """

    def __init__(
        self,
        name: str,
        options: str,
        forward: Kernel,
        fake: Kernel,
        backward: Kernel,
        saves_result: bool = False,
    ) -> None:
        self._name, self._forward, self._fake, self._backward = name, forward, fake, backward
        self._first_saved = 0 if saves_result else 1
        self._forward_op = define(f"_{name}_forward", options, self._run_forward, fake)
        self._backward_op = define(
            f"_{name}_backward", f"bool[] needs, {options}", self._run_backward, _fake_backward
        )

        guard, transformed_guard = with_derivative(self._backward_op, lambda *_: None, _refusal(name))
        dispatched, _ = with_derivative(self._forward_op, self._remember, _derivative(self._backward_op))
        _, self.transformed = with_derivative(
            self._forward_op, self._remember, _derivative(transformed_guard)
        )
        LIBRARY.impl(f"_{name}_forward", dispatched, "Autograd")
        LIBRARY.impl(f"_{name}_backward", guard, "Autograd")

        class Bures(torch.autograd.Function):
            """Ordinary eager calls: no dispatch, and one output."""

            @staticmethod
            def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
                outputs = self._run_forward(tensors, *options)
                self._save(ctx, options, tensors, outputs)
                return outputs[0]

            backward = staticmethod(_derivative(self._eager_backward))

        self._eager = Bures.apply

    def publish(self, schema: str, front: Callable[..., Tensor]) -> None:
        """Define a public operator as `front(kernel, *arguments)`."""
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, functools.partial(front, self.plain), "CompositeImplicitAutograd")
        # torch.func cannot see an autograd.Function below the dispatcher, so it is handed one up front.
        LIBRARY.impl(name, functools.partial(front, self.transformed), "FuncTorchDynamicLayerFrontMode")

    def plain(self, tensors: list[Tensor], *options: Any) -> list[Tensor]:
        if is_unobserved(tensors):
            return [self._eager(options, *tensors)]
        return self._forward_op(tensors, *options)

    def _eager_backward(self, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
        if not torch.is_grad_enabled() and is_unobserved(tensors[:1]):
            return self._run_backward(tensors, *rest)
        return self._backward_op(tensors, *rest)

    def _run_forward(self, inputs: Sequence[Tensor], *options: Any) -> list[Tensor]:
        sizes = [t.numel() for t in inputs]
        if min(sizes) == 0:
            return [t.zero_() for t in self._fake(inputs, *options)]
        if max(sizes) > LARGEST_COPY and _is_broadcast_stack(inputs):
            parts = -(-max(sizes) // LARGEST_COPY)
            results = [
                self._run_forward(part, *options)
                for part in zip(*(t.chunk(parts) for t in inputs), strict=True)
            ]
            return [torch.cat(outputs) for outputs in zip(*results, strict=True)]
        return self._forward([t.contiguous() for t in inputs], *options)

    def _run_backward(self, tensors: list[Tensor], needs: list[bool], *options: Any) -> list[Tensor]:
        if tensors[0].numel() == 0:
            return [t.zero_() for t in _fake_backward(tensors, needs)]
        upstream, *kept = [t.contiguous() for t in tensors]
        return self._backward(upstream, kept[: len(needs)], kept[len(needs) :], needs, *options)

    def _save(self, ctx: Any, options: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        saved = (*inputs, *outputs[self._first_saved :])
        ctx.save_for_backward(*saved)
        ctx.options, ctx.dtypes = options, [t.dtype for t in saved]

    def _remember(self, ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self._save(ctx, arguments[0], arguments[1:], outputs)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)


def _derivative(backward: Kernel) -> Callable[..., Gradients]:
    def derivative(ctx: Any, upstream: Tensor | None, *_: Any) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        if upstream is None:
            return (None,) * (1 + len(needs))
        # Kernels read raw memory, and a saved-tensor hook may hand back another dtype.
        saved = [
            t if t.dtype == dtype else t.to(dtype)
            for t, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        gradients = iter(backward([upstream, *saved], list(needs), *ctx.options))
        return None, *[next(gradients) if needed else None for needed in needs]

    return derivative


def _refusal(name: str) -> Callable[..., None]:
    def refuse(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(f"bures_ops has no second derivative of {name}")

    return refuse


def _is_broadcast_stack(inputs: Sequence[Tensor]) -> bool:
    first = inputs[0]
    is_stack = first.dim() > 2 and len(first) > 1 and all(len(t) == len(first) for t in inputs)
    return is_stack and any(0 in t.stride() for t in inputs)


def _fake_backward(tensors: list[Tensor], needs: list[bool], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip(tensors[1:], needs, strict=False) if needed]
