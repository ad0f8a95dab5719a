"""From a checked call to the operator that computes it, decided once for each shape and set of options."""

import functools
import math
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

# Broadcast pairs whose copies hold up to this many elements are quicker as copies, which a shortcut can take.
COPIED_ELEMENTS = 2**16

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
            return (
                quick,
                options._replace(keeps=shortcut.keeps_state(inputs, wanted and plan.needs_state)),
                None,
            )
        if is_sized and (copies := _copies(shapes)) is not None:
            operator, told, _ = _choice(choose, copies, dtype, device, options, wanted, False, *details)
            if isinstance(operator.route, Shortcut):
                return operator, told, copies[0][:-2]
    return careful, options._replace(keeps=route.keeps_state(inputs, wanted)), None


def _copies(shapes: Shapes) -> Shapes | None:
    """The shapes of one copy for each pair, if the pairs broadcast and are few and small."""
    x, y = shapes[0], shapes[-1]
    if x[:-2] == y[:-2]:
        return None
    pairs = torch.broadcast_shapes(x[:-2], y[:-2])
    copies = tuple((*pairs, *shape[-2:]) for shape in shapes)
    return copies if sum(map(math.prod, copies)) <= COPIED_ELEMENTS else None


known_choice = functools.lru_cache(maxsize=256)(_choice)
