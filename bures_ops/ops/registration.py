"""The one way to register an operator, so that autograd, torch.func, compile and export all work.

An `Operator` is an opaque kernel with two derivative rules. Rules are written in operators and plain torch,
so they can be differentiated in their turn. `publish` puts a function of operators into `torch.ops.bures`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends.reference import Backend, Kernel
from ..linalg.route import Spec, Tensors, specs_of
from ..selection.table import select
from . import checks, compat

LIBRARY = torch.library.Library("bures", "DEF")
FRONTS: list[Callable[..., Any]] = []  # the functions behind the public operators
_DESCRIBE, _DTYPE = attrgetter("shape", "dtype", "device"), attrgetter("dtype")
SCHEMA_TYPES = {str: "str", bool: "bool", float: "float", float | None: "float?"}

Derivatives = Sequence[Tensor | None]
Signature = tuple[Sequence[Spec], Sequence[Spec]]


class Saved(NamedTuple):
    """What a derivative rule is told of the call."""

    inputs: Tensors
    outputs: Tensors
    options: Any
    needs: Sequence[bool] = ()  # which inputs want a gradient


def publish(schema: str) -> Callable[[compat.Function], compat.Function]:
    """Decorates a function of operators, which becomes the public operator with this schema."""

    def register(front: compat.Function) -> compat.Function:
        @functools.wraps(front)
        def anywhere(*inputs: Any, **options: Any) -> Any:
            if not getattr(inputs[0], "is_mps", False):
                return front(*inputs, **options)
            # Apple's GPUs have no float64, which every solver needs. They share their memory with the CPU.
            found = front(*(t.cpu() if isinstance(t, Tensor) else t for t in inputs), **options)
            return found.to(inputs[0].device)

        FRONTS.append(front)
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, anywhere, "CompositeImplicitAutograd")
        compat.register_before_transforms(LIBRARY, name, anywhere)
        return front

    return register


def opaque(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """An internal operator that a compiler cannot see into. `fake` only allocates its outputs."""
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bures::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.bures, name).default


def or_zero(derivative: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if derivative is None else derivative


class Operator(ABC):
    """`torch.ops.bures._NAME`. Leading dimensions are separate problems.

    Its outputs are `results`, which are differentiable, and then `state`, which only its own rules see.
    `Options` is a named tuple with a field `backend`.
    """

    # Whether the rules are handed the results. If not, a caller may change those in place.
    keeps_results = True
    # How many of the first inputs the rules are handed, if not all. A caller may change the others in place.
    kept_inputs: int | None = None
    # Whether inputs may have leading dimensions of size 1 where others do not.
    broadcasts = False
    # How many of the first inputs may be under a transform or a subclass, if not all of them.
    watched: int | None = None
    # Whether it always waits for a GPU, and so must stay out of a CUDA graph.
    waits = False

    def __init__(
        self, name: str, inputs: Sequence[str], results: Sequence[str], state: Sequence[str], options: Any
    ) -> None:
        self.name, self.inputs, self.results, self.options_type = f"_{name}", inputs, len(results), options
        arguments = [f"Tensor {name}" for name in inputs]
        arguments += [f"{SCHEMA_TYPES[kind]} {name}" for name, kind in options.__annotations__.items()]
        outputs = [f"Tensor {name}" for name in (*results, *state)]
        self._eager, self._general = _functions(self)

        def flat(function: Callable[[Any, Any], Tensors]) -> Callable[..., Any]:
            return lambda *flat: _as_returned(function(flat[: len(inputs)], options(*flat[len(inputs) :])))

        def mapped(info: Any, dims: Any, *flat: Any) -> tuple[Any, Any]:
            tensors, rest = flat[: len(inputs)], options(*flat[len(inputs) :])
            found, found_dims = self._mapped(self._dispatch, info.batch_size, dims, tensors, rest)
            return _as_returned(found), _as_returned(found_dims)

        schema = f"{self.name}({', '.join(arguments)}) -> ({', '.join(outputs)})"
        self._op = opaque(
            schema, flat(self._run), flat(self._allocate), *[torch.Tag.cudagraph_unsafe] * self.waits
        )
        torch.library.register_vmap(self._op, mapped, lib=LIBRARY)
        compat.register_derivative(LIBRARY, self.name, flat(self.with_state))

    @abstractmethod
    def signature(self, given: Sequence[Spec], options: Any) -> Signature:
        """What the inputs must be, judging by those `given`, and what the outputs then are."""

    def kernel(self, backend: Backend, inputs: Tensors, options: Any) -> Tensors:
        """New contiguous outputs. The inputs are contiguous and fit the signature."""
        raise NotImplementedError(f"{self.name} has neither `kernel` nor `bound`")

    @abstractmethod
    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        """A gradient for each of the first inputs. A cotangent may be None, but not all of them."""

    @abstractmethod
    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        """A tangent for each of the first results. An input's tangent may be None, but not all of them."""

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        """`kernel` for such inputs. It is kept, so what depends only on them may be worked out here."""
        return lambda inputs: self.kernel(backend, inputs, options)

    def is_empty(self, inputs: Sequence[Spec]) -> bool:
        """If so, the outputs are zeros and the kernel does not run."""
        return any(0 in spec.shape for spec in inputs)

    def restacked(self, inputs: Tensors, options: Any) -> Any:
        """The options for inputs to which vmap has added a dimension."""
        return options

    def __call__(self, inputs: Tensors, options: Any) -> Tensors:
        """The results."""
        if not compat.is_unobserved(inputs[: self.watched]):
            return self.with_state(inputs, options)[: self.results]
        if torch.is_grad_enabled() and True in [t.requires_grad for t in inputs]:
            found: Tensors = self._eager(options, *inputs)
            return found
        return self._run(inputs, options)[: self.results]

    def with_state(self, inputs: Tensors, options: Any) -> Tensors:
        """All the outputs."""
        found: Tensors = self._general(_Hidden(options), *inputs)
        return found

    def _dispatch(self, inputs: Tensors, options: Any) -> Tensors:
        found = self._op(*inputs, *options)
        return found if isinstance(found, tuple | list) else (found,)

    def _run(self, inputs: Tensors, options: Any) -> Tensors:
        kernel = known_kernel(self, tuple(map(_DESCRIBE, inputs)), options)
        outputs = [*kernel(checks.dense(self.name, self.inputs, inputs))]
        for index in range(self.results):
            outputs[index] = compat.unaliased(outputs[index])
        return outputs

    def _allocate(self, inputs: Tensors, options: Any) -> Tensors:
        outputs = self.signature(specs_of(inputs), options)[1]
        return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs]

    def _mapped(
        self, call: Callable[[Tensors, Any], Tensors], size: int, dims: Any, inputs: Tensors, options: Any
    ) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
        stacked = [
            t.expand(1 if self.broadcasts else size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(inputs, dims, strict=False)
        ]
        outputs = call(stacked, self.restacked(stacked, options))
        found_dims = tuple(0 if t.shape[0] == size else None for t in outputs)
        return tuple(
            t[0] if dim is None else t for t, dim in zip(outputs, found_dims, strict=True)
        ), found_dims


@functools.lru_cache(maxsize=1024)
def known_kernel(operator: Operator, described: Sequence[checks.Description], options: Any) -> Kernel:
    """Raises unless such tensors fit the operator's signature."""
    checks.one_of("backend", options.backend, checks.BACKENDS)
    given, device = [Spec(shape, dtype) for shape, dtype, _ in described], described[0][2]
    checks.fitting(operator.name, operator.inputs, described, operator.signature(given, options)[0])
    if operator.is_empty(given):
        return lambda inputs: [t.zero_() for t in operator._allocate(inputs, options)]
    backend = select(options.backend, device)
    kernel = operator.bound(backend, device, given, options)
    return kernel if operator.waits else backend.repeated(kernel)


class _Hidden:
    """Keeps the options from torch.func, which would look for tensors inside a tuple."""

    def __init__(self, options: Any) -> None:
        self.options = options


def _as_returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _functions(operator: Operator) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The operator under its rules, twice: for ordinary eager calls, and in a slower form for the rest."""
    count, kept = len(operator.inputs), len(operator.inputs[: operator.kept_inputs])

    def remember(ctx: Any, options: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        saved = (*inputs[:kept], *(outputs if operator.keeps_results else outputs[operator.results :]))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.dtypes = options, [*map(_DTYPE, saved)]
        return saved

    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: Derivatives = ()
        if cotangents[0] is not None or any(t is not None for t in cotangents[1 : operator.results]):
            saved = ctx.saved_tensors
            if [*map(_DTYPE, saved)] != ctx.dtypes:  # a saved-tensor hook may hand back another
                saved = [t.to(dtype) for t, dtype in zip(saved, ctx.dtypes, strict=True)]
            told = Saved(saved[:kept], saved[kept:], ctx.options, ctx.needs_input_grad[1:])
            gradients = operator.vjp(told, cotangents[: operator.results])
        return None, *gradients, *[None] * (count - len(gradients))

    class Bures(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            outputs = operator._run(inputs, options)
            remember(ctx, options, inputs, outputs)
            return tuple(outputs[: operator.results])

    class BuresDispatched(torch.autograd.Function):
        @staticmethod
        def forward(hidden: _Hidden, *inputs: Tensor) -> tuple[Tensor, ...]:
            with compat.below_autograd():
                return tuple(operator._dispatch(inputs, hidden.options))

        @staticmethod
        def setup_context(ctx: Any, arguments: Sequence[Any], outputs: Tensors) -> None:
            ctx.save_for_forward(*remember(ctx, arguments[0].options, arguments[1:], outputs))
            ctx.mark_non_differentiable(*outputs[operator.results :])
            ctx.outputs = len(outputs)

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
            with compat.outer_tangents():
                # Without this level's own tangents, or the rule would be differentiated at this level too.
                saved = [forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
                found = operator.jvp(Saved(saved[:kept], saved[kept:], ctx.options), tangents)
            return *found, *[None] * (ctx.outputs - len(found))

        @staticmethod
        def vmap(info: Any, dims: Any, hidden: _Hidden, *inputs: Tensor) -> Any:
            return operator._mapped(operator.with_state, info.batch_size, dims[1:], inputs, hidden.options)

    Bures.backward = BuresDispatched.backward = staticmethod(backward)  # type: ignore[method-assign]
    # Function.apply only adds work for torch.func, which an ordinary call is not under.
    return super(torch.autograd.Function, Bures).apply, BuresDispatched.apply
