"""Samples from a trainer's state, live or saved."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gan.data.draws import layers_seeded, seed_for
from gan.kinds import kind_of
from gan.kinds.base import Kind
from gan.networks import architecture
from gan.networks.layers import batch_norms, load_weights
from gan.run.checkpoint import Saved
from gan.system.errors import UserError
from gan.system.runtime import Runtime

BATCH_SIZE = 64
SETTLING_ROWS = 1_024


class Sampler:
    """A copy of the generator, with the averaged weights if there are any, and fresh batch-norm statistics.

    The running statistics of training lag some hundred steps behind the weights, and never fit an average.
    """

    def __init__(self, kind: Kind, state: dict[str, Any], settling_rows: int = SETTLING_ROWS) -> None:
        self.kind, self.config, self.device = kind, kind.config, kind.runtime.device
        self.step: int = state["step"]
        self.setup: dict[str, Any] | None = state.get("setup")
        with layers_seeded(0, self.device):
            family = architecture(self.config, kind.runtime.network)
            self.generator = family.generator()
        load_weights(self.generator, state["networks"]["generator"] | state.get("average", {}), "generator")
        self.generator.to(self.device, memory_format=family.memory_format).eval()  # type: ignore[call-overload]
        norms = batch_norms(self.generator)
        tracking = [norm for norm in norms if norm.track_running_stats]
        # A layer that normalises by batch statistics needs whole batches of the size it trained on.
        self.batch_size = BATCH_SIZE if tracking == norms else self.config.batch_size
        # Not by torch's update_bn, which would also switch on dropout and spectral norm's updates.
        if tracking:
            for norm in tracking:
                norm.reset_running_stats()
                norm.train().momentum = None
            for _ in self._outputs(settling_rows, seed_for("statistics", self.config.seed)):
                pass
            self.generator.eval()

    def batches(self, count: int, seed: int) -> Iterator[Tensor]:
        """Points (n, k) or pixels (n, side, side, C), on the CPU. A larger count extends a smaller."""
        for output in self._outputs(count, seed):
            if not output.isfinite().all():
                raise UserError(f"The generator of step {self.step:,} gives values that are not finite.")
            yield self.kind.finished(output)

    def scored(self, count: int) -> Iterator[Tensor]:
        """The samples that scores are computed on."""
        return self.batches(count, seed_for("scores", self.config.seed))

    def view(self, count: int, seed: int) -> NDArray:
        samples = torch.cat([self.kind.finished(output) for output in self._outputs(count, seed)])
        return np.asarray(self.kind.view(samples))

    def _outputs(self, count: int, seed: int) -> Iterator[Tensor]:
        random = torch.Generator().manual_seed(seed)
        for start in range(0, count, self.batch_size):
            latents = torch.randn(self.batch_size, self.config.latent_size, generator=random)
            with torch.no_grad(), layers_seeded(seed_for("layers", seed) + start, self.device):
                output = self.generator(latents.to(self.device))
            yield output[: count - start]


def open_sampler(saved: Saved, device: torch.device, network: str | None = None) -> Sampler:
    """`network` is --network, which a run with its own one needs."""
    return Sampler(kind_of(saved.config, Runtime(device, network=network), saved.state), saved.state)
