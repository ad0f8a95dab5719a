"""One way to register an operator so that autograd, vmap, torch.func, compile and export all work.

A public operator checks its arguments and calls an opaque `_NAME_forward`, whose derivative is an opaque
`_NAME_backward`. Differentiating that one raises, so a second derivative is never silently wrong.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .eager import is_unobserved

LIBRARY = torch.library.Library("bures", "DEF")

Kernel = Callable[..., list[Tensor]]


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
        def run_forward(inputs: Sequence[Tensor], *rest: Any) -> list[Tensor]:
            if any(t.numel() == 0 for t in inputs):
                return [t.zero_() for t in fake(inputs, *rest)]
            return forward([t.contiguous() for t in inputs], *rest)

        def run_backward(tensors: list[Tensor], needs: list[bool], *rest: Any) -> list[Tensor]:
            if tensors[0].numel() == 0:
                return [t.zero_() for t in _fake_backward(tensors, needs)]
            upstream, *kept = [t.contiguous() for t in tensors]
            return backward(upstream, kept[: len(needs)], kept[len(needs) :], needs, *rest)

        forward_op = _define(f"_{name}_forward", options, run_forward, fake)
        backward_op = _define(f"_{name}_backward", f"bool[] needs, {options}", run_backward, _fake_backward)
        first_saved = 0 if saves_result else 1

        def remember(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
            ctx.options = inputs[0]
            ctx.save_for_backward(*inputs[1:], *outputs[first_saved:])
            ctx.mark_non_differentiable(*outputs[1:])
            ctx.set_materialize_grads(False)

        def differentiate(
            call: Kernel, ctx: Any, upstream: Tensor | None, *_: Any
        ) -> tuple[Tensor | None, ...]:
            needs = ctx.needs_input_grad[1:]
            if upstream is None:
                return (None,) * (1 + len(needs))
            gradients = iter(call([upstream, *ctx.saved_tensors], list(needs), *ctx.options))
            return None, *[next(gradients) if needed else None for needed in needs]

        def refuse(ctx: Any, *_: Any) -> None:
            raise NotImplementedError(f"bures_ops has no second derivative of {name}")

        def eager_backward(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
            is_final = not torch.is_grad_enabled() and is_unobserved(tensors[:1])
            return (run_backward if is_final else backward_op)(tensors, *rest)

        class Bures(torch.autograd.Function):
            """Ordinary eager calls: no dispatch, and one output."""

            @staticmethod
            def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
                outputs = run_forward(tensors, *options)
                ctx.options = options
                ctx.save_for_backward(*tensors, *outputs[first_saved:])
                return outputs[0]

            backward = staticmethod(functools.partial(differentiate, eager_backward))

        def plain(tensors: list[Tensor], *options: Any) -> list[Tensor]:
            return (
                [Bures.apply(options, *tensors)] if is_unobserved(tensors) else forward_op(tensors, *options)
            )

        dispatched_guard, transformed_guard = _functions(backward_op, lambda *_: None, refuse)
        dispatched, _ = _functions(forward_op, remember, functools.partial(differentiate, backward_op))
        _, transformed = _functions(forward_op, remember, functools.partial(differentiate, transformed_guard))
        LIBRARY.impl(f"_{name}_forward", dispatched, "Autograd")
        LIBRARY.impl(f"_{name}_backward", dispatched_guard, "Autograd")
        self.plain: Kernel = plain
        self.transformed: Kernel = transformed

    def publish(self, schema: str, front: Callable[..., Tensor]) -> None:
        """Define a public operator as `front(kernel, *arguments)`."""
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, functools.partial(front, self.plain), "CompositeImplicitAutograd")
        # torch.func cannot see an autograd.Function below the dispatcher, so it is handed one up front.
        LIBRARY.impl(name, functools.partial(front, self.transformed), "FuncTorchDynamicLayerFrontMode")


def _define(name: str, options: str, kernel: Kernel, fake: Kernel) -> Kernel:
    LIBRARY.define(f"{name}(Tensor[] tensors, {options}) -> Tensor[]")
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bures::{name}", fake, lib=LIBRARY)
    op: Kernel = getattr(torch.ops.bures, name).default

    def batched(info: Any, dims: Any, tensors: list[Tensor], *rest: Any) -> tuple[list[Tensor], list[int]]:
        stacked = [
            t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(tensors, dims[0], strict=True)
        ]
        outputs = op(stacked, *rest)
        return outputs, [0] * len(outputs)

    torch.library.register_vmap(f"bures::{name}", batched, lib=LIBRARY)
    return op


def _fake_backward(tensors: list[Tensor], needs: list[bool], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip(tensors[1:], needs, strict=False) if needed]


class _Options:
    """Hides the options from torch.func, which would look for tensors inside a tuple."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values

    def __iter__(self) -> Any:
        return iter(self.values)


def _functions(
    op: Kernel, remember: Callable[..., None], derivative: Callable[..., Any]
) -> tuple[Kernel, Kernel]:
    """`op` under a derivative rule, twice: for the Autograd key, and in the slower form torch.func needs."""

    class BuresDispatched(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: _Options, *tensors: Tensor) -> tuple[Tensor, ...]:
            with torch._C._AutoDispatchBelowAutograd():
                outputs = tuple(op(tensors, *options))
            remember(ctx, (options, *tensors), outputs)
            return outputs

        backward = staticmethod(derivative)

    class BuresTransformed(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(options: _Options, *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(op(tensors, *options))

        setup_context = staticmethod(remember)
        backward = staticmethod(derivative)

    def through(function: type[torch.autograd.Function]) -> Kernel:
        return lambda tensors, *options: list(function.apply(_Options(options), *tensors))

    return through(BuresDispatched), through(BuresTransformed)
