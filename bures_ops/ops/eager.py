"""Telling ordinary eager calls, which may skip the dispatcher, from calls that something is watching."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes


def _keys(*names: str) -> int:
    keys = DispatchKeySet(getattr(DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(DispatchKey, name))
    return keys.raw_repr()


# Subclasses, transforms, lazy negation, zero tensors, modes and tracers each add a key to one of these.
_DENSE = {_keys(kind, "ADInplaceOrView", f"Autograd{kind}", f"Autocast{kind}") for kind in ("CPU", "CUDA")}
_THREAD = _keys("BackendSelect", "ADInplaceOrView")


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """True only if the dispatcher would just find the kernel, which takes longer than a small problem."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    if torch._C._dispatch_tls_local_include_set().raw_repr() != _THREAD:
        return False
    return all(torch._C._dispatch_keys(t).raw_repr() in _DENSE for t in tensors)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Makes ordinary tensors, fit to be kept, whatever mode or transform the caller is under."""
    if torch.compiler.is_dynamo_compiling():  # it replays the caller's bookkeeping with real tensors
        yield
    else:
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
            yield
