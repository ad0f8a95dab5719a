"""Samples that are rows of numbers: Ring, Grid, and the user's own table."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from bures_ops import frechet_distance
from gan.data.draws import Source, seed_for
from gan.data.points import MIXTURE_POINTS, MIXTURES, PointSource
from gan.data.reading import blaming
from gan.data.sets import Rows, require_same_columns
from gan.kinds.base import Kind, Samples, Scores
from gan.metrics.features import moments_of
from gan.metrics.modes import mixture_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_COORDINATES = 4_096


class Points(Kind):
    picture_count = 3_000
    most_in_a_picture = 100_000


def _scatter(axes: Axes, real: NDArray | None, generated: NDArray, reach: float) -> None:
    # Real points lie below and are wider, so that a missed mode shows as green with no blue in it.
    if real is not None:
        axes.scatter(real[:, 0], real[:, 1], s=30, c="#8fd694", linewidths=0, label="real")
    axes.scatter(
        generated[:, 0], generated[:, 1], s=3, c="#1450a0", alpha=0.5, linewidths=0, label="generated"
    )
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach))


class MixturePoints(Points):
    @property
    def digest(self) -> str:
        """The points follow from the name and the seed, up to a rounding that differs between machines."""
        return self.config.data

    def _read(self) -> Tensor:
        return MIXTURES[self.config.data].sample(MIXTURE_POINTS, seed_for("data", self.config.seed))

    def _source(self) -> Source:
        return PointSource(self.real, self.runtime.device)

    def finished(self, output: Tensor) -> Tensor:
        return output.float().cpu()

    def view(self, samples: Tensor) -> NDArray:
        return samples.numpy()

    def draw(self, axes: Axes, view: NDArray) -> None:
        mixture = MIXTURES[self.config.data]
        _scatter(
            axes, mixture.sample(self.picture_count, seed=0).numpy(), view, 1.3 * float(mixture.means.max())
        )

    def measures(self) -> list[Callable[[Samples], Scores]]:
        return [
            lambda samples: mixture_scores(samples(self.config.score_samples), MIXTURES[self.config.data])
        ]

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return (scores["modes"], scores["high_quality"]) if "modes" in scores else ()


class OwnPoints(Points):
    """Samples are in the data's own units. Networks and scores see standardised columns."""

    _real_view: NDArray | None = None  # known once the data is loaded; a checkpoint holds none of its points

    def _read(self) -> Tensor:
        values, self._columns = self._own_data(Rows)
        require_same_columns(self.frame.get("columns"), self._columns)
        with blaming(self.config.data):
            if len(values) < 2 or values.shape[1] > MOST_COORDINATES:
                raise ValueError(
                    f"points are N x k, N at least 2 and k at most {MOST_COORDINATES:,}, not {values.shape}"
                )
            if self.config.channels not in (None, values.shape[1]):
                raise ValueError(f"this run has {self.config.channels} coordinates, not {values.shape[1]}")
            points = np.array(values, np.float64, order="C")
            if not np.isfinite(points).all():
                row, column = np.argwhere(~np.isfinite(points))[0]
                raise ValueError(f"it holds NaN or infinite values, the first at [{row}, {column}]")
        return torch.from_numpy(points)

    def _source(self) -> Source:
        if not self.frame:
            spread, centre = torch.std_mean(self.real, dim=0)
            self.frame = {"centre": centre, "spread": spread, "columns": self._columns}
            rows = self.standardised(self.real)
            plane = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :2]
            self.frame["plane"] = pad(plane, (0, 2 - plane.shape[1]))
            self.frame["reach"] = 1.3 * (rows @ plane).abs().amax(1)[: 10**6].quantile(0.995).clamp_min(1)
        shown = torch.randperm(len(self.real), generator=torch.Generator().manual_seed(0))[
            : self.picture_count
        ]
        self._real_view = self.view(self.real[shown])
        return PointSource(self.standardised(self.real).float(), self.runtime.device)

    @property
    def units(self) -> Tensor:
        return self.frame["spread"].where(self.frame["spread"] > 0, 1)

    def standardised(self, points: Tensor) -> Tensor:
        return (points - self.frame["centre"]) / self.units

    def finished(self, output: Tensor) -> Tensor:
        return output.cpu().double() * self.frame["spread"] + self.frame["centre"]

    def view(self, samples: Tensor) -> NDArray:
        return (self.standardised(samples) @ self.frame["plane"]).numpy()

    def draw(self, axes: Axes, view: NDArray) -> None:
        _scatter(axes, self._real_view, view, float(self.frame["reach"]))
        axes.plot([], [], " ", label="on the first two principal axes")

    def basis(self) -> Scores:
        return super().basis() | {"columns": "standardised"}

    def measures(self) -> list[Callable[[Samples], Scores]]:
        return [self._frechet]

    def _frechet(self, samples: Samples) -> Scores:
        sides = self.real.split(4_096), samples(self.config.score_samples)
        distance = frechet_distance(*(moments_of(map(self.standardised, batches)) for batches in sides))
        return {"frechet_distance": float(distance), "real_samples": len(self.real)}

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["frechet_distance"],) if "frechet_distance" in scores else ()
