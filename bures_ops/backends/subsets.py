"""Reading the device, and work on some of a stack's problems.

A check has to wait for a GPU anyway. So its few numbers go to NumPy, where judging them costs no launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Seen = Any  # an array, or for one problem maybe a scalar of NumPy's
Either = Any  # a tensor, or the array that `hosted` made of it
# On a CPU, NumPy is through sooner than torch with a pass over so many entries, or with algebra on so many.
MOST_HOSTED, FEW_ENTRIES = 8192, 256


def seen(t: Either) -> Seen:
    """It may share the memory of `t`."""
    return t.numpy(force=True)[()] if isinstance(t, Tensor) else t


def hosted(t: Either, most: int = MOST_HOSTED) -> Either:
    """A small tensor on a CPU as an array that shares its memory, and any other as it is."""
    return t.numpy(force=True) if isinstance(t, Tensor) and t.is_cpu and t.numel() <= most else t


def every(flags: Seen) -> bool:
    """NumPy's own `all` and `any` take as long as a tiny product."""
    return bool(np.count_nonzero(flags) == flags.size if flags.ndim else flags)


def some(flags: Seen) -> bool:
    return bool(np.count_nonzero(flags) if flags.ndim else flags)


def summed(numbers: Seen) -> Seen:
    """Along the last axis. NumPy's own sum is slow on many short rows."""
    return np.einsum("...i->...", numbers) if numbers.ndim > 1 else np.add.reduce(numbers)


def sent(numbers: Seen, like: Tensor) -> Tensor:
    """To the device of `like`. It may share the memory of `numbers`."""
    t = torch.from_numpy(np.asarray(numbers))
    return t if like.is_cpu else t.to(like.device)


def only_where(
    needed: Tensor, results: Sequence[Tensor], compute: Callable[..., Sequence[Tensor]], *inputs: Tensor
) -> Sequence[Tensor]:
    """`results`, with those of `compute(*inputs)` for the problems where `needed` is true."""
    count = int(needed.count_nonzero() if needed.dim() else needed)
    if count == 0:
        return results
    if count == needed.numel():
        return compute(*inputs)
    amended = compute(*(t[needed] for t in inputs))
    return [old.index_put((needed,), new) for new, old in zip(amended, results, strict=True)]


def live_variables(a: Tensor) -> Tensor:
    """The indices at which one matrix's row or column has more than zeros."""
    is_live = a.diagonal() != 0
    others = (~is_live).nonzero()[:, 0]
    is_live[others] = a.index_select(0, others).any(1) | a.index_select(1, others).any(0)
    return is_live.nonzero()[:, 0]


def among(a: Tensor, live: Tensor) -> Tensor:
    return a.index_select(0, live).gather(1, live.expand(len(live), -1))


def spread(inner: Tensor, live: Tensor, out: Tensor) -> Tensor:
    """The reverse of `among`, with zeros elsewhere."""
    rows = out.new_zeros(len(live), len(out)).scatter_(1, live.expand_as(inner), inner)
    return out.zero_().index_copy_(0, live, rows)


def without_refused(a: Tensor, is_sound: Seen) -> Tensor:
    """A stack that an eigensolver can take, with the identity for each unsound matrix."""
    if every(is_sound):
        return a
    return a.where(
        sent(is_sound, a)[..., None, None], torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)
    )
