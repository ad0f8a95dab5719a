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

# Triton takes these settings only from the environment, which all threads share.
_environment = threading.RLock()


class Loaded(NamedTuple):
    """Run it by `start(programs, 1, 1, stream, *prefix, *arguments)`, with the constants last."""

    start: Callable[..., None]
    prefix: tuple[Any, ...]
    packs: bool  # whether the arguments go as one tuple instead
    binary: Any  # collecting it would unload the function


def build(source: ASTSource, options: dict[str, int], target: GPUTarget) -> Any:
    # MMA v5 has given wrong results for products chained in a loop, as ours are (Triton issue 10821).
    with _set({"DISABLE_MMA_V5": "1"} if target.arch >= 100 else {}):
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

    return Loaded(start, (), False, binary)


def _direct(binary: Any, arguments: tuple[Any, ...]) -> Loaded:
    """Triton's launcher in C, once the two layers of Python above it are seen to add only constants."""
    launcher = binary.run
    if (
        launcher.global_scratch_size
        or launcher.profile_scratch_size
        or getattr(launcher, "gsan_enabled", False)
    ):
        raise TypeError("each launch needs memory of its own")

    def public(listener: Any, x: int, y: int, z: int, stream: int) -> None:
        type(binary).__getitem__(listener, (x, y, z))(*arguments, stream=stream)

    prefix, packs = _overheard(binary, "run", public, arguments)
    if packs or len(prefix) != 5 or prefix[:2] != (binary.function, binary.packed_metadata):
        raise TypeError("the private launcher takes other arguments")
    unhooked = (*prefix[:2], None, None, None)  # the rest are Triton's profiling hooks

    def private(listener: Any, *where: int) -> None:
        type(launcher).__call__(listener, *where, *unhooked, *arguments)

    prefix, packs = _overheard(launcher, "launch", private, arguments)
    # No programs: only the arguments are parsed.
    launcher.launch(0, 1, 1, 0, *prefix, *([arguments] if packs else arguments))
    return Loaded(launcher.launch, prefix, packs, binary)


def _overheard(
    owner: Any, method: str, call: Callable[..., None], arguments: tuple[Any, ...]
) -> tuple[tuple[Any, ...], bool]:
    """What `call` hands that method between the stream and `arguments`, and whether those come as a tuple."""
    where, heard = (2, 3, 5, 7), list[Any]()

    class Listener:
        def __getattr__(self, name: str) -> Any:
            return (lambda *said: heard.extend(said)) if name == method else getattr(owner, name)

    call(Listener(), 0, 0, 0, 0)  # runs nothing, whoever gets it
    if not heard:
        raise TypeError(f"a launch does not go through `{method}`")
    empty = heard.copy()
    heard.clear()
    call(Listener(), *where)
    packs = type(heard[-1]) is tuple and list(map(id, heard[-1])) == list(map(id, arguments))
    end = len(heard) - (1 if packs else len(arguments))
    ends_so = packs or list(map(id, heard[end:])) == list(map(id, arguments))
    # A launch's description for the hooks is the one thing that may be made anew each time.
    varying = sum(first != second for first, second in zip(empty[4:end], heard[4:end], strict=True))
    if tuple(heard[:4]) != where or not ends_so or varying > (method == "run"):
        raise TypeError(f"`{method}` takes other arguments")
    return tuple(heard[4:end]), packs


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
