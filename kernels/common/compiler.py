"""Compiling a Triton kernel and loading it on a card: all that depends on Triton's version."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Triton takes these settings only from the environment, which all threads share.
_environment = threading.RLock()


class Loaded(NamedTuple):
    """Run it by `start(programs, 1, 1, stream, *prefix, *arguments)`, with the constants last."""

    start: Callable[..., None]
    prefix: tuple[Any, ...]
    binary: Any  # collecting it would unload the function


def build(source: ASTSource, options: dict[str, int], target: GPUTarget) -> Any:
    # With tensor memory, older versions fail on float64 products and overrun it in the on-chip kernels.
    avoids_tensor_memory = VERSION < (3, 8) and target.arch >= 100
    with _set({"DISABLE_MMA_V5": "1"} if avoids_tensor_memory else {}):
        return triton.compile(source, target=target, options=options)


def load(source: ASTSource, options: dict[str, int], arguments: tuple[Any, ...]) -> Loaded:
    """On the current device. `arguments` is an example, constants included; nothing runs on it."""
    with _environment, _set(_own_cache()):  # Triton also builds its driver and its launchers
        binary = build(source, options, triton.runtime.driver.active.get_current_target())
        binary[1, 1, 1]  # loads it, or says which resource it lacks
        try:
            return _direct(binary, arguments)
        except Exception:  # any change to Triton's private launcher costs only the short cut
            pass

    def start(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        binary[x, y, z](*arguments, stream=stream)

    return Loaded(start, (), binary)


def _direct(binary: Any, arguments: tuple[Any, ...]) -> Loaded:
    """Triton's private launcher, once its public one is seen to call it just as we would."""
    grid, stream, heard = (2, 3, 5), 7, list[Any]()

    class Listener:
        def __getattr__(self, name: str) -> Any:
            return (lambda *said: heard.extend(said)) if name == "run" else getattr(binary, name)

    type(binary).__getitem__(Listener(), (0, 0, 0))(*arguments, stream=0)  # runs nothing, whoever gets it
    if not heard:
        raise TypeError("the public launcher does not go through `run`")
    heard.clear()
    type(binary).__getitem__(Listener(), grid)(*arguments, stream=stream)
    # The three Nones stand for Triton's profiling hooks.
    prefix = (binary.function, binary.packed_metadata, None, None, None)
    head, tail = heard[:6], heard[4 + len(prefix) :]
    if head != [*grid, stream, *prefix[:2]] or list(map(id, tail)) != list(map(id, arguments)):
        raise TypeError("the private launcher takes other arguments")
    binary.run(0, 1, 1, 0, *prefix, *arguments)  # no programs: only the arguments are parsed
    return Loaded(binary.run, prefix, binary)


def _own_cache() -> dict[str, str]:
    """Inductor points Triton's cache into its own folder, where no earlier build of ours would be found."""
    cache, inductor = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not cache or not inductor or Path(cache).absolute().parent != Path(inductor, "triton").absolute():
        return {}
    usual = triton.knobs.cache.get_triton_dir("cache")
    with contextlib.suppress(OSError):
        os.makedirs(usual, exist_ok=True)
    return {"TRITON_CACHE_DIR": usual} if os.access(usual, os.W_OK) else {}


@contextlib.contextmanager
def _set(variables: dict[str, str]) -> Iterator[None]:
    with _environment:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
