"""A route as an operator: fused kernels give the value and the first derivative, and a definition the rest.

The definition is the same function, composed of the primitives. It runs only when a gradient is itself
differentiated, so a first derivative costs the same and has the same bits however it is asked for.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress, product
from typing import Any, cast

import torch
from torch import Tensor

from ..backends.reference import Backend, Kernel
from ..linalg.route import Route, Spec
from ..selection.solvers import task_for
from . import compat
from .checks import leading
from .registration import Derivatives, Operator, Saved, Signature, Tensors, or_zero

# definition(a function that gives the state by name, options, *inputs) -> the result, in any float dtype
Definition = Callable[..., Tensor]


class Fused(Operator):
    keeps_results = False

    def __init__(self, route: Route, options: Any, definition: Definition) -> None:
        self.route, self.definition = route, definition
        self.broadcasts, self.waits = len(route.inputs) == 2, route.waits[0]
        super().__init__(route.name, route.inputs, ["result"], route.state, options)
        # Only the needed sides cost anything, and a fixed number of outputs lets torch batch the call.
        choices = filter(any, product((False, True), repeat=len(route.inputs)))
        self._gradients = {needs: _Gradient(route, needs, options, definition) for needs in choices}

    def signature(self, given: Sequence[Spec], options: Any) -> Signature:
        inputs = _fitting(self.route, given)
        return inputs, self.route.layout(inputs, options)

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        task = task_for(self.route.operator, backend, device, given, options)
        return functools.partial(self.route.planned(task, given).forward, task)

    def restacked(self, inputs: Tensors, options: Any) -> Any:
        return options._replace(keeps=self.route.keeps_state([guessed(t) for t in inputs], options.keeps))

    def state_of(self, inputs: Tensors, options: Any) -> dict[str, Tensor]:
        return dict(zip(self.route.state, self.with_state(inputs, options)[1:], strict=True))

    def vjp(self, saved: Saved, cotangents: Any) -> Derivatives:
        inputs, outputs, options, needs = saved
        found = self._gradients[tuple(needs)]([cotangents[0], *inputs, *outputs], options)
        return found if needs[0] else [None, *found]

    def jvp(self, saved: Saved, tangents: Any) -> Derivatives:
        inputs, outputs, options, _ = saved
        if not self.route.gives_numbers:
            return [self._defined_jvp(saved, tangents)]
        pairs = torch.broadcast_shapes(*(t.shape[:-2] for t in inputs))
        each = [t.expand((*pairs, *t.shape[len(pairs) :])) for t in (*inputs, *outputs)]
        needs = [t is not None for t in tangents]
        slopes = self._gradients[tuple(needs)]([inputs[0].new_ones(pairs), *each], options)
        terms = [(g * t).sum((-2, -1)) for g, t in zip(slopes, compress(tangents, needs), strict=True)]
        return [functools.reduce(torch.add, terms)]

    def _defined_jvp(self, saved: Saved, tangents: Derivatives) -> Tensor:
        if self.route.is_own_adjoint:
            return cast(Tensor, self.vjp(saved._replace(needs=[True]), tangents)[0])
        state = {name: t.detach() for name, t in zip(self.route.state, saved.outputs, strict=True)}
        function = functools.partial(self.definition, lambda: state, saved.options)
        return push_forward(function, saved.inputs, tangents).to(saved.inputs[0].dtype)


class _Gradient(Operator):
    """The gradient of <upstream, f(inputs)>."""

    # Forward has looked at the rest.
    keeps_results, watched = False, 1

    def __init__(self, route: Route, needs: Sequence[bool], options: Any, definition: Definition) -> None:
        self.route, self.needs, self.definition, self.count = route, needs, definition, len(needs)
        self.waits = route.waits[1]
        sides = list(compress(route.inputs, needs))
        name, results = f"{route.name}_gradient_{''.join(sides)}", [f"for_{side}" for side in sides]
        super().__init__(name, ["upstream", *route.inputs, *self.route.state], results, [], options)

    def signature(self, given: Sequence[Spec], options: Any) -> Signature:
        inputs = _fitting(self.route, given[1 : 1 + self.count])
        result, *state = self.route.layout(inputs, self._told(given[-1].shape, options))
        return [result, *inputs, *state], list(compress(inputs, self.needs))

    def is_empty(self, inputs: Sequence[Spec]) -> bool:
        return super().is_empty(inputs[: 1 + self.count])

    def bound(self, backend: Backend, device: torch.device, given: Sequence[Spec], options: Any) -> Kernel:
        options, end = self._told(given[-1].shape, options), 1 + self.count
        task = task_for(self.route.operator, backend, device, given[1:end], options)._replace(
            needs=self.needs
        )
        backward = self.route.planned(task, given[1:end]).backward
        return lambda inputs: backward(task, inputs[0], inputs[1:end], inputs[end:])

    def _told(self, last: Sequence[int], options: Any) -> Any:
        """Under vmap, forward may have dropped the state that the options promised. Its shape shows it."""
        if len(last) and last[-1] == 0:
            return options._replace(keeps=False)
        return options

    def vjp(self, saved: Saved, cotangents: Derivatives) -> Derivatives:
        gradients, pull_back = self._defined(saved.inputs, saved.options)
        return pull_back(tuple(map(or_zero, cotangents, gradients)))

    def jvp(self, saved: Saved, tangents: Derivatives) -> Derivatives:
        """The transpose of `vjp`, which is linear. At a singular matrix the two are not the same map."""
        gradients, pull_back = self._defined(saved.inputs, saved.options)
        transposed = torch.func.vjp(pull_back, tuple(map(torch.zeros_like, gradients)))[1]
        found: Tensors = transposed(tuple(map(or_zero, tangents[: 1 + self.count], saved.inputs)))[0]
        return found

    def _defined(self, inputs: Tensors, options: Any) -> tuple[Tensors, Callable[..., Tensors]]:
        """The gradients by the definition, and their pull-back to the upstream and the operands."""
        state = {name: t.detach() for name, t in zip(self.route.state, inputs[1 + self.count :], strict=True)}
        vjp = vjp_for(inputs)

        def gradients(upstream: Tensor, *operands: Tensor) -> Tensors:
            result, pull_back = vjp(functools.partial(self.definition, lambda: state, options), *operands)
            return tuple(compress(pull_back(upstream.to(result.dtype)), self.needs))

        found: tuple[Tensors, Callable[..., Tensors]] = vjp(gradients, *inputs[: 1 + self.count])
        return found


def vjp_for(inputs: Tensors) -> Any:
    """torch.func refuses to run under saved-tensor hooks, and autograd cannot run under torch.func."""
    return _autograd_vjp if compat.is_unobserved(inputs) else torch.func.vjp


def fresh(saved: Tensors) -> list[Tensor]:
    """A saved tensor may belong to a transform that has ended, which torch.func cannot wrap again."""
    return [t.view_as(t) for t in saved]


def push_forward(function: Callable[..., Tensor], inputs: Tensors, tangents: Derivatives) -> Tensor:
    """As the transpose of the pull-back, because forward mode cannot be entered from inside itself."""
    result, pull_back, *_ = torch.func.vjp(function, *fresh(inputs))
    transposed = torch.func.vjp(pull_back, torch.zeros_like(result))[1]
    found: Tensor = transposed(tuple(map(or_zero, tangents, inputs)))[0]
    return found


def _autograd_vjp(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Callable[..., Tensors]]:
    with torch.enable_grad():
        # Fresh nodes, so that a path from one input to another outside `function` does not count.
        nodes = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        result = function(*nodes)
    return result, functools.partial(
        torch.autograd.grad, result, nodes, create_graph=torch.is_grad_enabled(), materialize_grads=True
    )


def _fitting(route: Route, given: Sequence[Spec]) -> list[Spec]:
    if len({len(spec.shape) for spec in given}) > 1:
        raise ValueError(
            f"the inputs must have one number of dimensions, got {[tuple(s.shape) for s in given]}"
        )
    return route.fitting([leading(spec) for spec in given])


def guessed(t: Tensor) -> Spec:
    """The sizes that a route is chosen by. An exported graph must serve any, so it is tied to none."""
    if torch.compiler.is_exporting():
        return Spec(tuple(map(compat.example_size, t.shape)), t.dtype)
    return Spec(t.shape, t.dtype)
