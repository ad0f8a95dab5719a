"""A call's launches, worked out once per shape and then replayed with one workspace and almost no Python.

A replay fills one list: the stream, the addresses, all that never changes, and the nested tuples, which are
picked from those. Each launch then picks its whole argument list from it in one step.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dry_run import Launch, dry_run
from .trees import outlined, tensors_of

# Temporaries begin on such boundaries, in bytes.
ALIGNMENT = 256
# The torch functions that start no kernel, as long as they return no new tensor.
LOOKS = {"__get__", "__getitem__", "__len__", "contiguous", "data_ptr", "dim", "element_size"}
LOOKS |= {"is_contiguous", "numel", "stride", "view"}
ALLOCATORS = {"new_empty", "empty_like"}


class Bound(NamedTuple):
    """Run it by `start(programs, 1, 1, stream, *before, *arguments, *after)`, with addresses for tensors."""

    start: Callable[..., None]
    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()
    packs: bool = False  # whether the arguments and `after` go as one tuple instead


class _NeedsTorchError(Exception):
    """The call asks torch for work of its own, which a tape cannot hold."""


class _Allocations(torch.overrides.TorchFunctionMode):
    """Notes the tensors that are made."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = {id(t.untyped_storage()): t for t in given}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.__name__ not in LOOKS | ALLOCATORS:
            raise _NeedsTorchError
        result = function(*arguments, **options or {})
        if function.__name__ in ALLOCATORS:
            self.tensors[id(result.untyped_storage())] = result
        elif any(self.owner(t) is None for t in tensors_of(result)):
            raise _NeedsTorchError
        return result

    def owner(self, view: Tensor) -> Tensor | None:
        return self.tensors.get(id(view.untyped_storage()))


class Tape:
    """Call it with the tensors in the call's arguments, in order, and their addresses."""

    def __init__(
        self,
        given: Sequence[Tensor],
        made: _Allocations,
        launches: Sequence[tuple[Launch, Bound]],
        result: Any,
        device: torch.device,
        current_stream: Callable[[Any], int],
    ) -> None:
        self.index, self.current_stream = device.index, current_stream
        returned = _new_in(result, given)
        self.allocators = [_allocator(t.shape, t.stride(), t.dtype, device) for t in returned]
        # By the tensor that owns the memory: which of a replay's allocations it is in, and where.
        homes = {id(t): (number, 0) for number, t in enumerate([*given, *map(made.owner, returned)])}
        workspace, workspace_number = 0, len(given) + len(returned)
        for t in made.tensors.values():
            if id(t) not in homes:
                homes[id(t)] = workspace_number, workspace
                workspace += -(-t.nbytes // ALIGNMENT) * ALIGNMENT
        self.allocate_workspace = _allocator((workspace,), (1,), torch.uint8, device) if workspace else None

        def place(view: Tensor) -> tuple[int, int]:
            owner = made.owner(view)
            assert owner is not None
            number, offset = homes[id(owner)]
            return number, offset + view.data_ptr() - owner.data_ptr()

        self.places = list({place(t): None for launch, _ in launches for t in tensors_of(launch.arguments)})
        self.fixed: list[Any] = []
        self.tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []
        slots: dict[Hashable, int] = {("place", where): 1 + i for i, where in enumerate(self.places)}

        def slot(item: Any) -> int:
            """Where a replay's list holds `item`."""
            if isinstance(item, Tensor):
                return slots["place", place(item)]
            parts = tuple(map(slot, item)) if tensors_of(item) else None
            key = ("fixed", id(item)) if parts is None else ("tuple", parts)
            if key not in slots:
                slots[key] = 1 + len(slots)
                self.fixed.append(item if parts is None else None)
                if parts is not None:
                    self.tuples.append((slots[key], operator.itemgetter(*parts)))
            return slots[key]

        self.launches = []
        for (_, programs, arguments), (start, before, after, packs) in launches:
            last = [(*arguments, *after)] if packs else (*arguments, *after)
            picks = [*map(slot, (programs, 1, 1)), 0, *map(slot, (*before, *last))]
            self.launches.append((start, operator.itemgetter(*picks)))
        numbers = {id(t): number for number, t in enumerate([*given, *returned])}
        is_flat = type(result) is list and list(map(id, result)) == list(map(id, returned))
        self.assemble = None if is_flat else _assembler(result, numbers)

    def __call__(self, tensors: Sequence[Tensor], addresses: list[int]) -> Any:
        if torch.cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self(tensors, addresses)
        results = [allocate() for allocate in self.allocators]
        addresses += map(Tensor.data_ptr, results)
        if self.allocate_workspace is not None:
            workspace = self.allocate_workspace()
            addresses.append(workspace.data_ptr())
        values = [self.current_stream(self.index), *[addresses[i] + at for i, at in self.places], *self.fixed]
        for position, pick in self.tuples:
            values[position] = pick(values)
        for start, pick in self.launches:
            start(*pick(values))
        return results if self.assemble is None else self.assemble([*tensors, *results])


def record(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    device: torch.device,
    bind: Callable[[Launch, torch.device], Bound | None],
    streams: Callable[[], Callable[[Any], int]],
) -> Tape | None:
    """None unless the call does nothing but allocate and launch. Only then need `streams` find a driver."""
    arguments = outlined(arguments)
    given = tensors_of(arguments)
    try:
        with dry_run(device) as launches, _Allocations(given) as made:
            result = function(*arguments)
    except _NeedsTorchError:
        return None
    if any(made.owner(t) is None for t in tensors_of(result)):  # torch's work went unseen
        return None
    returned = _new_in(result, given)
    owners = {id(made.owner(t)): t for t in returned}
    are_new = len(owners) == len(returned) and not owners.keys() & set(map(id, given))
    if not (
        are_new and all(t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in returned)
    ):
        return None
    bound = [(launch, found) for launch in launches if (found := bind(launch, device)) is not None]
    return Tape(given, made, bound, result, device, streams()) if len(bound) == len(launches) else None


def _allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=device)


def _new_in(result: Any, given: Sequence[Tensor]) -> list[Tensor]:
    return [t for t in tensors_of(result) if id(t) not in map(id, given)]


def _assembler(tree: Any, numbers: dict[int, int]) -> Callable[[list[Any]], Any]:
    """From a replay's tensors to a result with the structure of `tree`."""
    if isinstance(tree, Tensor):
        return operator.itemgetter(numbers[id(tree)])
    if not tensors_of(tree):
        return lambda _: tree
    make, branches = getattr(tree, "_make", type(tree)), [_assembler(branch, numbers) for branch in tree]
    return lambda results: make([branch(results) for branch in branches])
