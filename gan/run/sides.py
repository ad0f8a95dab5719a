"""Opening what gan.score compares: each side is images, rows of features, statistics or a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bures_ops import Moments
from bures_ops.statistics import files
from gan.data import own, published, table
from gan.data.arrays import Archive
from gan.data.points import MIXTURE_POINTS, MIXTURES
from gan.data.reading import Reading, blaming
from gan.data.sets import ArraySet, ImageSet, Pixels, Rows, parts
from gan.networks import is_flag_for
from gan.presets import NAMED_DATA
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.sampling import Sampler, open_sampler
from gan.system.console import counted
from gan.system.errors import UserError
from gan.system.runtime import Runtime


@dataclass
class Side:
    name: str
    kind: str  # images, features, statistics or run
    moments: Moments  # empty until the features of images are taken
    extractor: str | None = None  # the label of the one behind `moments`, where that is known
    image_size: int | None = None  # as in `files.Source`
    images: ImageSet | None = None
    rows: NDArray | None = None
    columns: list[str] | None = None
    run: Sampler | None = None


class _Generated(ImageSet):
    def __init__(self, name: str, run: Sampler, count: int) -> None:
        super().__init__(name, Reading())
        self.run, self.count, self.sizes = run, count, {run.config.sample_shape[1:]}

    def images(self, side: int | None = None) -> Iterator[Pixels]:
        return (table.fitted_array(i, side) for batch in self.run.scored(self.count) for i in batch.numpy())


def open_sides(
    given: Sequence[tuple[str, Reading]], runtime: Runtime, networks: Sequence[str], samples: int | None
) -> list[Side]:
    """Runs come first, since they say how their own data is read. `networks` are the --network flags."""
    archives = {name: own.archive_at(Path(name)) for name, _ in given if Path(name).exists()}
    runs = {}
    for name, archive in archives.items():
        if "config.method" in archive.entries if archive else RunFolder(Path(name)).started:
            saved = checkpoint.load(Path(name))
            network = next((flag for flag in networks if is_flag_for(saved.config, flag)), None)
            runs[name] = open_sampler(saved, runtime.device, network)
    if unused := set(networks) - {run.kind.runtime.network for run in runs.values()}:
        raise UserError(f"Neither side is a run with --network {min(unused)}.")
    if samples and not runs:
        raise UserError("--samples applies only to a run. A folder or an array is taken whole.")

    def opened(name: str, reading: Reading) -> Side:
        if name in archives and name not in runs:
            for run in runs.values():
                reading = run.config.reading_of(str(Path(name).resolve()), reading)
            return _from_file(name, archives[name], reading)
        if name not in (*runs, *NAMED_DATA):
            raise UserError(f"{name} does not exist, and is not one of {', '.join(NAMED_DATA)}.")
        if reading.array or reading.pixel_range:
            raise UserError(f"--array{reading.side} and --pixel-range{reading.side} do not apply to {name}.")
        if name in runs:
            return replace(_side(name, _samples(name, runs[name], samples)), kind="run", run=runs[name])
        if name in MIXTURES:
            return _side(name, Rows(MIXTURES[name].sample(MIXTURE_POINTS, seed=0).numpy()))
        load = published.IMAGE_SETS.get(name, published.stacked_digits)
        return _side(name, ArraySet(name, reading, load(runtime.data_root)))

    return [opened(*each) for each in given]


def _samples(name: str, run: Sampler, count: int | None) -> Rows | ImageSet:
    count = count or run.config.score_samples
    if run.config.kind == "images":
        return _Generated(name, run, count)
    return Rows(table.gather(run.scored(count), count), run.kind.frame.get("columns"))


def _from_file(name: str, archive: Archive | None, reading: Reading) -> Side:
    keys = reading.array.split(",") if reading.array else None
    if archive is None or (len(keys) == 1 if keys else not files.pairs_in(archive.entries)):
        side = _side(name, own.open_data(Path(name), reading, archive))
        if reading.pixel_range and not side.images:
            raise UserError(f"--pixel-range{reading.side} does not apply to {name}, which holds no images.")
        return side
    try:
        return Side(name, "statistics", Moments.load(name, keys), *files.read(name, keys).source)
    except files.UnclearPair as error:
        raise UserError(
            f"{name} has several pairs of a mean and a covariance. "
            f"Give --array{reading.side} MEAN,COVARIANCE of {files.listed(error.keys)}."
        ) from None
    except ValueError as error:
        raise UserError(f"{error}.") from None


def _side(name: str, data: Rows | ImageSet) -> Side:
    if isinstance(data, ImageSet):
        (short, long), *others = data.sizes
        return Side(
            name, "images", Moments(), image_size=0 if others or short != long else short, images=data
        )
    rows, moments = data.values, Moments()
    with blaming(name):
        if len(rows) < 2:
            raise ValueError("it has fewer than 2 samples, which give no covariance")
        # Times 1.0, since booleans have no difference.
        if len(rows) == rows.shape[1] and abs(rows * 1.0 - rows.T).max() <= 1e-4 * np.abs(rows).max():
            raise ValueError("it is a symmetric matrix, not features. Name statistics by --array-a or -b")
        for part in counted(f"Rows of {name}", len(rows), parts(rows)):
            moments.update(part)
    return Side(name, "features", moments, rows=rows, columns=data.columns)
