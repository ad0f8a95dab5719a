"""Every private name of torch that this package uses.

A torch that lacks one loses speed or the one feature that needs it, and still imports.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


_below_autograd = _find("torch._C", "_AutoDispatchBelowAutograd")
_keys_of_thread = _find("torch._C", "_dispatch_tls_local_include_set")
_keys_of_tensor = _find("torch._C", "_dispatch_keys")
_no_transforms = _find("torch._C", "_DisableFuncTorch")
_no_modes = _find("torch.utils._python_dispatch", "_disable_current_modes")
_forward_mode = _find("torch.autograd.forward_ad", "_set_fwd_grad_enabled")
_transforms_are_active = _find("torch._C", "_are_functorch_transforms_active")
_is_tracing, _is_profiling = _find("torch._C", "_is_tracing"), _find("torch.autograd", "_profiler_enabled")
_backward_task = _find("torch._C", "_current_graph_task_id")
_copy_each = _find("torch", "_foreach_copy_")
_no_dynamo = _find("torch", "_disable_dynamo")


def _ordinary_keys() -> tuple[int, int, set[int]] | None:
    """The dispatch keys of a thread, of one in inference mode, and of dense tensors that nothing watches.

    Subclasses, transforms, lazy negation, zero tensors, modes and tracers each add a key to one of these.
    """

    def bits(*names: str) -> int:
        first, *rest = (getattr(torch._C.DispatchKey, name) for name in names)
        return functools.reduce(torch._C.DispatchKeySet.add, rest, torch._C.DispatchKeySet(first)).raw_repr()

    if None in (_keys_of_thread, _keys_of_tensor) or not hasattr(forward_ad, "_current_level"):
        return None
    try:
        dense = {
            bits(kind, f"Autocast{kind}", *autograd)
            for kind in ("CPU", "CUDA")
            for autograd in ((), ("ADInplaceOrView", f"Autograd{kind}"))
        }
        return bits("BackendSelect", "ADInplaceOrView"), bits("BackendSelect"), dense
    except (AttributeError, TypeError):
        return None


_ORDINARY = _ordinary_keys()


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """True only if the dispatcher would just find the kernel, which takes longer than a small problem."""
    if _ORDINARY is None or torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    (usual, inferring, dense), thread = _ORDINARY, _keys_of_thread().raw_repr()
    if thread != usual and (thread != inferring or torch.is_grad_enabled()):
        return False
    return dense.issuperset([_keys_of_tensor(t).raw_repr() for t in tensors])


def is_intercepted(inputs: Sequence[Any]) -> bool:
    """Whether a subclass, a mode, a tracer or the profiler expects to see a public operator by its name."""
    return (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(inputs)
        or _is_tracing is None
        or _is_profiling is None
        or _is_tracing()
        or _is_profiling()
    )


def is_in_backward() -> bool:
    """Whether autograd is running this code, as it does when it repeats a checkpointed forward pass."""
    return not torch.compiler.is_compiling() and _backward_task is not None and _backward_task() != -1


def is_transformed() -> bool:
    """Whether a transform of torch.func is running, which may hide that a tensor needs a gradient."""
    return _transforms_are_active is not None and bool(_transforms_are_active())


def register_derivative(library: torch.library.Library, name: str, apply: Callable[..., Any]) -> None:
    """Lets a graph that holds the internal operator `name` be differentiated."""
    if _below_autograd is not None:
        library.impl(name, apply, "Autograd")


def below_autograd() -> Any:
    """A context in which an operator goes past what `register_derivative` registered."""
    return contextlib.nullcontext() if _below_autograd is None else _below_autograd()


def register_before_transforms(library: torch.library.Library, name: str, front: Callable[..., Any]) -> None:
    """torch.func cannot see an autograd.Function below the dispatcher, so `front` must run before it."""
    with contextlib.suppress(RuntimeError):  # torch.func then says that it cannot transform the operator
        library.impl(name, front, "FuncTorchDynamicLayerFrontMode")


def outer_tangents() -> Any:
    """A context for a jvp rule. torch turns forward mode off there, so a nested jvp would silently get 0."""
    if _forward_mode is None:
        raise NotImplementedError(f"bures_ops has no forward-mode derivatives on torch {torch.__version__}")
    return _forward_mode(True)


@contextlib.contextmanager
def outside_transforms() -> Iterator[bool]:
    """Makes ordinary tensors whatever mode or transform the caller is under. Yields whether it could."""
    if torch.compiler.is_dynamo_compiling():  # it replays the caller's bookkeeping with real tensors
        yield True
    elif None in (_no_modes, _no_transforms):
        yield False
    else:
        with _no_modes(), _no_transforms(), torch.inference_mode(False), below_autograd():
            yield True


def not_compiled(function: Function) -> Function:
    """The public `torch.compiler.disable` would import the whole compiler with this package."""
    wrapped: Function = (_no_dynamo or torch.compiler.disable)(function)
    return wrapped


def copy_each(places: list[Tensor], tensors: list[Tensor]) -> None:
    """In one launch."""
    if _copy_each is not None and not torch.compiler.is_compiling():
        _copy_each(places, tensors)
        return
    for place, t in zip(places, tensors, strict=True):
        place.copy_(t)


def unaliased(t: Tensor) -> Tensor:
    """Autograd takes a result that is a view for a view of an input, and then refuses much."""
    return t if getattr(t, "_base", t) is None else t.clone()


def example_size(size: Any) -> int:
    """The size that a traced one had in the example, without tying the graph to it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return int(getattr(getattr(size, "node", None), "hint", None) or 1)
