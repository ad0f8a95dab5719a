"""From a checked call to the operator that computes it, decided once for each shape and set of options."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..backends.operands import wide_dtype
from ..linalg.route import Route, Spec
from ..linalg.shortcut import Shortcut
from ..selection.table import select
from . import compat
from .fused import Definition, Fused, guessed

# choose(inputs, device, options, *details) -> the careful route
Choose = Callable[..., Route]
Shapes = tuple[tuple[int, ...], ...]

_OPERATORS: dict[Route, tuple[Fused, Fused | None]] = {}


def register(route: Route, options: Any, definition: Definition) -> None:
    """Registers a careful route, and the shortcut that a backend may offer for it."""
    careful, shortcut = Fused(route, options, definition), Shortcut(route)
    _OPERATORS[route] = careful, None
    if not route.has_shortcut:
        return

    def with_careful_state(_: Any, options: Any, *inputs: Tensor) -> Tensor:
        return definition(lambda: careful.state_of([t.detach() for t in inputs], options), options, *inputs)

    _OPERATORS[route] = careful, Fused(shortcut, options, with_careful_state)


def compute(choose: Choose, inputs: Sequence[Tensor], options: Any, *details: Any) -> Tensor:
    first, last = inputs[0], inputs[-1]
    shapes: Shapes = (first.shape,) if len(inputs) == 1 else (first.shape, last.shape)
    # Only a hint: a derivative that comes unannounced costs a second forward pass.
    wanted = (
        torch.is_grad_enabled() and (first.requires_grad or last.requires_grad)
    ) or compat.is_transformed()
    decide = known_choice
    if torch.SymInt in map(type, (*shapes[0], *shapes[-1])):
        decide, shapes = _choice, tuple(guessed(t).shape for t in inputs)  # type: ignore[assignment]
    operator, options = decide(choose, shapes, first.dtype, first.device, options, wanted, *details)
    return operator(inputs, options)[0]


def _choice(
    choose: Choose,
    shapes: Shapes,
    dtype: torch.dtype,
    device: torch.device,
    options: Any,
    wanted: bool,
    *details: Any,
) -> tuple[Fused, Any]:
    inputs = [Spec(shape, dtype) for shape in shapes]
    route = choose(inputs, device, options, *details)
    careful, quick = _OPERATORS[route]
    if quick is not None:
        shortcut = cast(Shortcut, quick.route)
        # A shortcut works at any size, so a traced size is judged by its example, with no guard.
        examples = [Spec(tuple(map(compat.example_size, shape)), dtype) for shape in shapes]
        backend = select(options.backend, device)
        plan = shortcut.plan(backend, examples, wide_dtype(device), options._replace(keeps=False))
        if plan is not None:
            return quick, options._replace(keeps=shortcut.keeps_state(inputs, wanted and plan.needs_state))
    return careful, options._replace(keeps=route.keeps_state(inputs, wanted))


known_choice = functools.lru_cache(maxsize=256)(_choice)
