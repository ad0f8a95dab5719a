"""Compiling and launching a Triton kernel, with less work per launch than `kernel[grid](...)`.

A kernel is compiled for its argument types and constants alone, never for the value of a size, so a new batch
size costs no compilation. Integers travel as int32, floats as float64, and named tuples stay named tuples.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from . import compiler, dry_run
from .tape import Bound
from .trees import mapped
from .tuning import Config

# Read once: Triton decides this when a kernel is defined.
INTERPRETED: bool = triton.knobs.runtime.interpret
POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32"}


class Variant(NamedTuple):
    """All that one compiled binary depends on. A constant ALIGN above 1 promises 16-byte pointers."""

    kernel: Any
    config: Config
    constants: tuple[tuple[str, Any], ...]
    dtypes: tuple[torch.dtype, ...]

    def options(self) -> dict[str, int]:
        return {"num_warps": self.config.warps, "num_stages": self.config.stages}

    def all_constants(self) -> dict[str, Any]:
        """In the kernel's own order. They follow its run-time arguments."""
        known = {**self.config.tiles, **dict(self.constants)}
        return {name: known[name] for name in self.kernel.arg_names if name in known}

    def source(self, arguments: tuple[Any, ...]) -> ASTSource:
        constants = self.all_constants()
        types = [*_type(arguments), *["constexpr"] * len(constants)]
        aligned = _pointer_paths(arguments) if constants.get("ALIGN", 1) > 1 else ()
        attributes = {path: [["tt.divisibility", 16]] for path in aligned}
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        return ASTSource(self.kernel, signature, constants, attributes)


Launcher = Callable[..., None]


def launch(kernel: Any, config: Config, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` programs on the current stream of the arguments' device."""
    bind(kernel, config, *arguments, **constants)(programs, *arguments)


def bind(kernel: Any, config: Config, *arguments: Any, **constants: Any) -> Launcher:
    """`run(programs, *arguments)`, for any arguments with the types and alignment of these."""
    tensors = tensors_in(arguments)
    if constants.get("ALIGN", 1) > 1 and any(t.data_ptr() & 15 for t in tensors):
        constants["ALIGN"] = 1
    variant = Variant(kernel, config, tuple(constants.items()), tuple([t.dtype for t in tensors]))
    if (dry := dry_run.current()) is not None:
        return functools.partial(dry.note, variant)
    return launcher(variant, tensors[0].device, arguments)


_launchers: dict[tuple[Variant, torch.device], Launcher] = {}
_interpreter = threading.Lock()


def launcher(variant: Variant, device: torch.device, arguments: tuple[Any, ...]) -> Launcher:
    run = _launchers.get((variant, device))
    if run is None:
        run = functools.partial(_interpret, variant) if INTERPRETED else Compiled(variant, device, arguments)
        _launchers[variant, device] = run
    return run


def _interpret(variant: Variant, programs: int, *arguments: Any) -> None:
    # The interpreter keeps global state, and NumPy would warn about lanes that `tl.where` drops.
    with _interpreter, np.errstate(all="ignore"):
        variant.kernel[(programs,)](*arguments, **variant.all_constants())


@functools.cache
def current_stream() -> Callable[[int], int]:
    return triton.runtime.driver.active.get_current_stream  # type: ignore[no-any-return]


class Compiled:
    """A variant, loaded on one device."""

    def __init__(self, variant: Variant, device: torch.device, arguments: tuple[Any, ...]) -> None:
        self.index, self.constants = device.index, tuple(variant.all_constants().values())
        with torch.cuda.device(self.index):
            self.start, self.prefix, self.packs, self.binary = compiler.load(
                variant.source(arguments),
                variant.options(),
                (*mapped(lambda _: 0, arguments), *self.constants),
            )

    def __call__(self, programs: int, *arguments: Any) -> None:
        if torch.cuda.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self(programs, *arguments)
        given = *arguments, *self.constants
        self.start(
            programs, 1, 1, current_stream()(self.index), *self.prefix, *([given] if self.packs else given)
        )


def bound(launch: dry_run.Launch, device: torch.device) -> Bound | None:
    """For a tape. The interpreter takes no addresses."""
    assert isinstance(launch.build, Variant)
    run = launcher(launch.build, device, launch.arguments)
    return Bound(run.start, run.prefix, run.constants, run.packs) if isinstance(run, Compiled) else None


def tensors_in(arguments: tuple[Any, ...]) -> list[Tensor]:
    """Also refuses an integer that the launch would cut short."""
    tensors = []
    for argument in arguments:
        if type(argument) is int:
            if argument >= 2**31:
                raise ValueError(
                    f"the GPU kernels take sizes below 2^31, got {argument}: use backend='torch'"
                )
        elif isinstance(argument, tuple):
            tensors += tensors_in(argument)
        elif type(argument) is not float:
            tensors.append(argument)
    return tensors


def _type(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_type, argument))
    if isinstance(argument, Tensor):
        return POINTERS[argument.dtype]
    return "fp64" if isinstance(argument, float) else "i32"


def _pointer_paths(arguments: tuple[Any, ...]) -> Iterator[tuple[int, ...]]:
    for position, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from ((position, *path) for path in _pointer_paths(argument))
        elif isinstance(argument, Tensor):
            yield (position,)
