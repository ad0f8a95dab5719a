"""A whole training step, with our loss, with the paper's method in its place, and with no Bures term."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from ..baselines import familiar
from ..contests import OURS

NO_TERM = "no Bures term"
PROBLEMS = ("Grid", "DCGAN, 32x32")
ROUTES = (OURS, "paper", NO_TERM)


def seconds_per_step(problem: str, route: str, device: torch.device, rehearsal: bool) -> float:
    from gan.config import configure
    from gan.methods.bures import BuresTerm
    from gan.paper.timing import milliseconds_per_step
    from gan.system.runtime import Runtime, choose_device

    with contextlib.ExitStack() as stack:
        data = "grid"
        if problem != PROBLEMS[0]:  # a step takes as long on noise as on photographs
            data = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "noise.npz"))
            np.savez(
                data, images=np.random.default_rng(0).integers(0, 256, (1024, 32, 32, 3), dtype=np.uint8)
            )
        if route == "paper":
            stack.enter_context(mock.patch.object(BuresTerm, "diversity", staticmethod(familiar.paper)))
        config = configure(
            data, method="gan" if route == NO_TERM else "bures", batch_size=4 if rehearsal else 256
        )
        return (
            milliseconds_per_step(config, Runtime(choose_device(device.type)), steps=1 if rehearsal else 50)
            / 1e3
        )
