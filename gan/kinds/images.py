"""Samples that are 8-bit images (side, side, 1 or 3)."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bures_ops import Moments, frechet_distance
from gan.data import published, table
from gan.data.draws import Source
from gan.data.images import ImageSource, StackedSource, to_pixels
from gan.data.sets import ImageSet
from gan.kinds import pictures
from gan.kinds.base import Kind, Samples, Scores
from gan.metrics import digits, extractors, features, swd
from gan.metrics.modes import stacked_scores
from gan.system.console import counted
from gan.system.errors import UserError
from gan.system.runtime import STANDARD_EXTRACTOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SWD_SAMPLES = 10_000


class Pixels(Kind):
    picture_count = 64
    most_in_a_picture = 4_096

    def finished(self, output: Tensor) -> Tensor:
        return to_pixels(output.nan_to_num()).permute(0, 2, 3, 1).cpu()

    def view(self, samples: Tensor) -> NDArray:
        return pictures.tile(samples.numpy())

    def draw(self, axes: Axes, view: NDArray) -> None:
        axes.imshow(view, cmap="gray", vmin=0, vmax=255)


class StackedDigits(Pixels):
    def _read(self) -> Tensor:
        return published.on_every_rank(published.mnist, self.runtime.data_root)[0]

    def _source(self) -> Source:
        return StackedSource(self.real, self.runtime.device)

    @property
    def digest(self) -> str:
        """The name will do, since torchvision checks its downloads, and scoring then needs no data."""
        return self.config.data

    def basis(self) -> Scores:
        return super().basis() | {"extractor": "mnist-classifier"}

    def measures(self) -> list[Callable[[Samples], Scores]]:
        return [self._modes]

    def _modes(self, samples: Samples) -> Scores:
        classifier, accuracy = digits.cached_classifier(self.runtime.data_root, self.runtime.device)
        count = self.config.score_samples
        channels = (
            batch.permute(0, 3, 1, 2).flatten(0, 1) for batch in counted("Digits", count, samples(count))
        )
        found = (digits.classify(classifier, batch).view(-1, 3) for batch in channels)
        return stacked_scores(found) | {"classifier_accuracy": accuracy}

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["kl"],) if "kl" in scores else ()


class Images(Pixels):
    takes_extractor = True

    def _read(self) -> Tensor:
        config, side = self.config, self.config.sample_shape[-1]
        if config.data not in published.IMAGE_SETS:
            own = self._own_data(ImageSet)
            return table.collect(own.images(side), own.count, side, config.channels)
        images = published.on_every_rank(published.IMAGE_SETS[config.data], self.runtime.data_root)
        if images.shape[1:] == (side, side, config.channels):
            return torch.from_numpy(np.ascontiguousarray(images))
        return table.collect(
            (table.fitted_array(i, side) for i in images), len(images), side, config.channels
        )

    def _source(self) -> Source:
        return ImageSource(self.real, self.runtime.device, self.config.pixel_noise)

    def basis(self) -> Scores:
        return super().basis() | {"extractor": self._label}

    def load_scoring(self) -> None:
        _ = self._label, self._extractor

    def measures(self) -> list[Callable[[Samples], Scores]]:
        return [self._swd, self._feature_scores]

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return tuple(-scores[name] for name in ("fid", "frechet_distance") if name in scores)

    @cached_property
    def _label(self) -> str:
        return extractors.label(self.runtime.extractor, self.runtime.extractor_weights)

    @cached_property
    def _extractor(self) -> extractors.Extractor:
        return extractors.load(self.runtime.extractor, self.runtime.extractor_weights, self.runtime.device)

    @cached_property
    def _real_moments(self) -> Moments:
        rows = features.extracted(self._extractor, [self.real], self.runtime.device)
        batches = counted("Real features", len(self.real), rows)
        return features.cached_moments(self._label, self._extractor, self.digest, batches)

    @property
    def _swd_count(self) -> int:
        """At most half of the real images, so that the other half gives the floor at the same count."""
        if len(self.real) < 2:
            raise UserError("Scores need at least 2 real images.")
        return min(self.config.score_samples, len(self.real) // 2, SWD_SAMPLES)

    @cached_property
    def _swd_reference(self) -> tuple[Tensor, float]:
        order = torch.randperm(len(self.real), generator=torch.Generator().manual_seed(0))
        first, second = (
            self._distributions("Real patches", (self.real[rows] for rows in half.split(64)), seed)
            for seed, half in enumerate(order[: 2 * self._swd_count].chunk(2))
        )
        return first, swd.sliced_wasserstein(first, second)

    def _distributions(self, title: str, batches: Iterable[Tensor], seed: int) -> Tensor:
        return swd.distributions(counted(title, self._swd_count, batches), seed, self.runtime.device)

    def _swd(self, samples: Samples) -> Scores:
        real, floor = self._swd_reference
        generated = self._distributions("Generated patches", samples(self._swd_count), seed=1)
        distance = swd.sliced_wasserstein(real, generated)
        return {"swd": distance, "swd_floor": floor, "swd_samples": self._swd_count}

    def _feature_scores(self, samples: Samples) -> Scores:
        if len(self.real) < 2:
            raise UserError("Scores need at least 2 real images.")
        standard, count = self._label == STANDARD_EXTRACTOR, self.config.score_samples
        distance_name, score_name = ("fid", "is") if standard else ("frechet_distance", "classifier_score")
        real, score = self._real_moments, features.InceptionScore(count, self.config.score_splits)
        rows = features.extracted(self._extractor, samples(count), self.runtime.device, score.add)
        generated = features.moments_of(counted("Generated features", count, rows))
        scores: Scores = {
            distance_name: float(frechet_distance(real, generated)),
            "real_samples": len(self.real),
        }
        if score.seen:
            mean, std = score.mean_and_std()
            scores |= {score_name: mean, f"{score_name}_std": std, "splits": score.splits}
        return scores
