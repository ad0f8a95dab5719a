"""Reading the device, and work on some of a stack's problems.

A check has to wait for a GPU anyway. So its few numbers go to NumPy, where judging them costs no launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Seen = Any  # an array, or for one problem maybe a scalar of NumPy's


def seen(t: Tensor) -> Seen:
    """It may share the memory of `t`."""
    return t.numpy(force=True)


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


def without_refused(a: Tensor, is_sound: Seen) -> Tensor:
    """A stack that an eigensolver can take, with the identity for each unsound matrix."""
    if is_sound.all():
        return a
    return a.where(
        sent(is_sound, a)[..., None, None], torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)
    )
