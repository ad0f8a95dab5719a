"""All that the rest of the package needs to know about a kind of sample."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from numpy.typing import NDArray
from torch import Tensor

from gan.config import Config, locate_data
from gan.data import table
from gan.data.draws import Source
from gan.data.own import open_data
from gan.data.reading import Reading
from gan.data.sets import ImageSet, Rows
from gan.system.errors import UserError
from gan.system.runtime import Runtime

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Data = TypeVar("Data", ImageSet, Rows)
Scores = dict[str, Any]
Samples = Callable[[int], Iterator[Tensor]]  # the first so many generated samples, in batches


class Kind(ABC):
    picture_count: ClassVar[int]
    most_in_a_picture: ClassVar[int]
    takes_extractor: ClassVar[bool] = False

    def __init__(self, config: Config, runtime: Runtime, frame: dict[str, Any], reading: Reading) -> None:
        self.config, self.runtime, self.reading = config, runtime, reading
        self.frame = frame  # what sampling must know about the data; checkpoints keep it

    # Data

    @cached_property
    def real(self) -> Tensor:
        """The training set, in the form that samples take."""
        return self._read()

    @cached_property
    def digest(self) -> str:
        return table.digest(self.real)

    def load(self) -> Source:
        """Batches to train on. Completes `config` and `frame` from the data."""
        if self.config.channels is None:
            self.config = self.config.changed(channels=self.real.shape[-1])
        return self._source()

    def _own_data(self, wanted: type[Data]) -> Data:
        data = open_data(Path(locate_data(self.config.data)), self.reading)
        if not isinstance(data, wanted):
            raise UserError(f"This run is on {self.config.kind}, which {self.config.data} does not hold.")
        return data

    @abstractmethod
    def _read(self) -> Tensor: ...

    @abstractmethod
    def _source(self) -> Source: ...

    @abstractmethod
    def finished(self, output: Tensor) -> Tensor:
        """A generator's output as users get it, on the CPU."""

    # Pictures

    @abstractmethod
    def view(self, samples: Tensor) -> NDArray:
        """What a picture shows of these samples: a sheet (H, W, C), or points in the plane."""

    @abstractmethod
    def draw(self, axes: Axes, view: NDArray) -> None: ...

    # Scores

    def basis(self) -> Scores:
        """What two scores of a run must share to be compared, beside their data."""
        return {"samples": self.config.score_samples}

    def load_scoring(self) -> None:  # noqa: B027
        """Load what scoring needs beside the data. Raises UserError if that fails."""

    @abstractmethod
    def measures(self) -> list[Callable[[Samples], Scores]]:
        """The parts of a score. Each may fail by itself."""

    @abstractmethod
    def merit(self, scores: Scores) -> tuple[float, ...]:
        """Greater for the better of two scores, and empty if the deciding figure is missing."""
