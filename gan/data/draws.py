"""All the randomness of training, as a function of the seed and the step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gan.system import ranks
from gan.system.errors import UserError

_PURPOSES = ("weights", "data", "training", "host", "pictures", "scores", "layers", "statistics")


def seed_for(purpose: str, seed: int) -> int:
    """Unrelated seeds for the separate uses of one run's seed."""
    return int(np.random.SeedSequence([seed, _PURPOSES.index(purpose)]).generate_state(1)[0])


def seed_layers(seed: int, device: torch.device) -> None:
    """Seed what initialisation, dropout and noise layers draw from."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def layers_seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_layers(seed, device)
        yield


class Source(Protocol):
    def batch(self, draws: Draws) -> Tensor:
        """This rank's rows of a random batch, in float32 on the training device."""


class Draws:
    """Each rank draws the whole batch and keeps its own rows, so ranks together see what one process sees.

    Reseeding at each step leaves no generator state for a checkpoint to hold.
    """

    def __init__(
        self, source: Source, batch_size: int, latent_size: int, seed: int, device: torch.device
    ) -> None:
        rows, rest = divmod(batch_size, ranks.count())
        if rest or rows < 2:
            raise UserError(
                f"--batch-size {batch_size} is the global batch: it must split evenly over "
                f"{ranks.count()} ranks, with at least 2 samples for each."
            )
        self.device = device
        self._source = source
        self._batch_size = batch_size
        self._latent_size = latent_size
        self._rows = slice(ranks.index() * rows, (ranks.index() + 1) * rows)
        self._generator = torch.Generator(device)
        self._host_generator = torch.Generator()
        self._seeds = seed_for("training", seed), seed_for("host", seed)
        self._layer_seed = seed_for("layers", seed + ranks.index())

    def seek(self, step: int) -> None:
        self._generator.manual_seed(self._seeds[0] + step)
        self._host_generator.manual_seed(self._seeds[1] + step)
        seed_layers(self._layer_seed + step, self.device)

    def real(self) -> Tensor:
        return self._source.batch(self)

    def latents(self) -> Tensor:
        size = (self._batch_size, self._latent_size)
        return torch.randn(size, generator=self._generator, device=self.device)[self._rows]

    def uniform(self, *shape: int) -> Tensor:
        size = (self._batch_size, *shape)
        return torch.rand(size, generator=self._generator, device=self.device)[self._rows]

    def indices(self, table: Tensor, *shape: int) -> Tensor:
        """Row numbers of `table`, with replacement, on the table's own device."""
        generator = self._host_generator if table.is_cpu else self._generator
        size = (self._batch_size, *shape)
        return torch.randint(len(table), size, generator=generator, device=table.device)[self._rows]
