"""From a checked call to the operator that computes it, decided once for each shape and set of options."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..linalg.route import Route, Spec
from ..linalg.shortcut import Shortcut
from ..selection.solvers import Call, task_for
from ..selection.table import select
from . import compat
from .fused import Definition, Fused, guessed

# choose(call, *details) -> the general route, and the options for it
Choose = Callable[..., tuple[Route, Any]]
Shapes = tuple[tuple[int, ...], ...]

_OPERATORS: dict[Route, tuple[Fused, Fused]] = {}


def register(route: Route, options: Any, definition: Definition) -> None:
    """Registers a general route, and the same behind a backend's kernel."""

    def with_general_state(_: Any, options: Any, *inputs: Tensor) -> Tensor:
        return definition(lambda: general.state_of([t.detach() for t in inputs], options), options, *inputs)

    general = Fused(route, options, definition)
    _OPERATORS[route] = general, Fused(Shortcut(route), options, with_general_state)


def compute(choose: Choose, inputs: Sequence[Tensor], options: Any, *details: Any) -> Tensor:
    first, last = inputs[0], inputs[-1]
    shapes: Shapes = (first.shape,) if len(inputs) == 1 else (first.shape, last.shape)
    is_transformed, decide = compat.is_transformed(), known_choice
    # Only a hint: a derivative that comes unannounced costs a second forward pass.
    wanted = is_transformed or (torch.is_grad_enabled() and (first.requires_grad or last.requires_grad))
    if is_traced := torch.SymInt in map(type, (*shapes[0], *shapes[-1])):
        decide, shapes = _choice, tuple(guessed(t).shape for t in inputs)  # type: ignore[assignment]
    is_sized = not (is_traced or is_transformed)  # vmap hides dimensions
    operator, options, pairs = decide(
        choose, shapes, first.dtype, first.device, options, wanted, is_sized, *details
    )
    if pairs is not None:
        inputs = [t.expand(*pairs, *t.shape[-2:]) for t in inputs]
    return operator(inputs, options)[0]


def _choice(
    choose: Choose,
    shapes: Shapes,
    dtype: torch.dtype,
    device: torch.device,
    options: Any,
    wanted: bool,
    is_sized: bool,
    *details: Any,
) -> tuple[Fused, Any, tuple[int, ...] | None]:
    """The operator, its options, and any leading dimensions to which the inputs are first expanded."""
    backend = select(options.backend, device)
    call = Call(backend.name, device, [Spec(shape, dtype) for shape in shapes], options, backend.is_threaded)
    route, options = choose(call, *details)
    general, quick = _OPERATORS[route]
    # A kernel is chosen again when it runs, so a traced size is judged by its example, with no guard.
    examples = [Spec(tuple(map(compat.example_size, shape)), dtype) for shape in shapes]
    tries = [(call.inputs, examples)]
    if is_sized and call.broadcasts and call.is_cheap_to_copy:
        pairs = torch.broadcast_shapes(*(shape[:-2] for shape in shapes))
        copies = [Spec((*pairs, *shape[-2:]), dtype) for shape in shapes]
        tries.append((copies, copies))
    for inputs, sized in tries if all(0 not in spec.shape for spec in examples) else ():
        task = task_for(route.operator, backend, device, sized, options._replace(keeps=False))
        if (plan := task.plan(route.problem(sized, task.options))) is not None:
            keeps = quick.route.keeps_state(inputs, wanted and plan.needs_state)
            return quick, options._replace(keeps=keeps), None if inputs is call.inputs else pairs
    return general, options._replace(keeps=route.keeps_state(call.inputs, wanted)), None


known_choice = functools.lru_cache(maxsize=256)(_choice)
