"""Times whichever `bures_ops` it imports. Each line of input, "ROWS FEATURES CALLS", gets one line of JSON.

Zero rows stand for an empty `autograd.Function`.
"""

import ctypes
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import bures_ops

from . import driver

CARD = torch.device("cuda", 0)


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(fake)
        return fake.new_empty(())

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, torch.empty_like(ctx.saved_tensors[0])


def take_the_cpu_for_a_card() -> None:
    """The same selection as on a card, but no trial: the mock computes nothing."""
    backend: Any = importlib.import_module("bures_ops.backends.triton").TritonBackend
    backend.decline = lambda *_: None
    table, trial = (importlib.import_module(f"bures_ops.selection.{name}") for name in ("table", "trial"))
    solvers = importlib.import_module("bures_ops.selection.solvers")
    expression = solvers.expression
    vars(solvers).update(expression=lambda call, asked: expression(call._replace(device=CARD), asked))
    vars(table).update(_is_on_a_card=lambda name, _: name == "triton")
    vars(trial).update(run=lambda *_: None)


@functools.cache
def step(rows: int, features: int) -> Callable[[], object]:
    real, fake = torch.zeros(rows, features), torch.zeros(rows, features, requires_grad=True)
    loss = functools.partial(bures_ops.distance, backend="triton") if rows else Empty.apply
    return lambda: torch.autograd.grad(loss(real, fake), fake)


def main() -> None:
    launches = ctypes.c_long.in_dll(driver.install(), "launches")
    take_the_cpu_for_a_card()
    for line in sys.stdin:
        rows, features, calls = map(int, line.split())
        call = step(rows, features)
        call()
        launches.value, start = 0, time.process_time()
        for _ in range(calls):
            call()
        seconds = (time.process_time() - start) / calls
        print(json.dumps({"seconds": seconds, "launches": launches.value // calls}), flush=True)


if __name__ == "__main__":
    main()
