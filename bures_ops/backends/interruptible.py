"""Long library calls that still let Ctrl-C through."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

# An eigendecomposition of this many d^3 takes a few tenths of a second.
LONG_WORK = 2**30


def interruptible(call: Callable[..., Result], work: int, *tensors: Tensor) -> Result:
    """`call(*tensors)`. LAPACK hears no signal, so a long call gets a thread while this one listens.

    After an interrupt that thread runs to the end of its call, and its result is dropped.
    """
    if work <= LONG_WORK or not tensors[0].is_cpu:
        return call(*tensors)

    mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad

    def run() -> Result:
        torch.get_num_threads()  # a new thread learns torch's thread count only by asking
        with mode():
            return call(*tensors)

    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(run).result()
    finally:
        pool.shutdown(wait=False)


def qr(m: Tensor) -> tuple[Tensor, Tensor]:
    q, r = interruptible(torch.linalg.qr, m.numel() * min(m.shape[-2:]), m)
    return q, r
