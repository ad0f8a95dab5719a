"""The time of a training step, measured as for the paper's Table 6."""

import time

import torch

from gan.config import Config
from gan.kinds import kind_of
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer

WARM_UP_STEPS = 5
TIMED_STEPS = 50


def hardware(runtime: Runtime) -> str:
    """What a timing depends on, apart from the run's config."""
    if runtime.device.type == "cuda":
        name = torch.cuda.get_device_name(runtime.device)
    else:
        name = f"cpu x {torch.get_num_threads()}"
    return f"{name}, compiled" if runtime.compile else name


def milliseconds_per_step(config: Config, runtime: Runtime, steps: int) -> float:
    kind = kind_of(config, runtime)
    source = kind.load()
    trainer = Trainer(kind.config, source, runtime.device)
    if runtime.compile:
        trainer.compile()

    def clock_after(count: int) -> float:
        for _ in range(count):
            trainer.advance()
        if runtime.device.type == "cuda":
            torch.cuda.synchronize(runtime.device)
        return time.perf_counter()

    start = clock_after(WARM_UP_STEPS)
    return (clock_after(steps) - start) * 1e3 / steps
