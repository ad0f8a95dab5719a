"""What gan.score compares: each side is images, whose features are yet to be taken, or statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bures_ops import Moments
from bures_ops.statistics import files
from gan.config import Config
from gan.data import arrays
from gan.data.levels import Range
from gan.data.own import open_images
from gan.kinds import kind_of
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.sampling import Sampler
from gan.system.console import progress
from gan.system.errors import Damaged, UserError
from gan.system.files import read_tensors
from gan.system.runtime import Runtime

ROWS_AT_ONCE = 4_096


@dataclass
class Side:
    path: Path
    kind: str  # images, features, statistics or run
    moments: Moments | None = None
    extractor: str | None = None  # the label of the one that made `moments`, where that is known
    image_size: int | None = None  # of the images behind `moments`, as in `files.Source`
    array: str | None = None
    pixel_range: Range | None = None  # that of a run which trained on these images
    sampler: Sampler | None = None
    setup: dict[str, Any] | None = None  # of a run

    def images(
        self, samples: int | None, size: int | None, pixel_range: Range | None
    ) -> tuple[Iterable[Tensor], int]:
        """Batches of pixels, and about how many images they hold."""
        if self.sampler is not None:
            count = samples or self.sampler.config.score_samples
            return self._measured(self.sampler.scored(count)), count
        stream = open_images(self.path, size, self.array, pixel_range or self.pixel_range)
        return self._measured(stream.batches()), stream.most

    def _measured(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in batches:
            height, width = batch.shape[1:3]
            self.image_size = height if height == width and self.image_size in (None, height) else 0
            yield batch


def open_sides(
    given: Sequence[tuple[Path, str | None, str]], runtime: Runtime, samples: int | None
) -> list[Side]:
    """Each as `open_side` does. A run's own data is read as the run read it, unless options say otherwise."""
    sides: dict[int, Side] = {}

    def trained_on(path: Path) -> Config | None:
        configs = (side.sampler.config for side in sides.values() if side.sampler)
        return next((config for config in configs if Path(config.data).resolve() == path.resolve()), None)

    # An archive waits for the run that may name its array.
    for index, (path, choice, flag) in sorted(enumerate(given), key=lambda each: _is_archive(each[1][0])):
        config = trained_on(path) if _is_archive(path) else None
        sides[index] = open_side(path, choice or (config.array if config else None), flag, runtime, samples)
    for side in sides.values():
        if config := trained_on(side.path):
            side.pixel_range = config.pixel_range
    return [sides[index] for index in sorted(sides)]


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def open_side(path: Path, choice: str | None, flag: str, runtime: Runtime, samples: int | None) -> Side:
    """`choice` is what the option `flag` says: an array's name, or those of a mean and a covariance."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    names = choice.split(",") if choice else []
    with arrays.reading(path):
        is_from_torch = path.is_file() and files.is_from_torch(path)
    stored = None
    with suppress(Damaged):  # reading it as statistics says more
        stored = read_tensors(path) if is_from_torch else None
    if RunFolder(path).started or (isinstance(stored, dict) and {"networks", "config"} <= stored.keys()):
        side = _run(path, runtime, samples)
    elif path.is_dir():
        side = Side(path, "images")
    elif isinstance(stored, Tensor):
        side = _features(path, stored.detach())
    else:
        return _from_arrays(path, names, flag, is_from_torch)
    if names:
        raise UserError(f"{flag} does not apply to {path}, which has no arrays to choose from.")
    return side


def _run(path: Path, runtime: Runtime, samples: int | None) -> Side:
    _, config, state = checkpoint.load(path)
    sampler = Sampler(kind_of(config, runtime, state), state)
    side = Side(path, "run", sampler=sampler, setup=state.get("setup"))
    if config.kind == "points":
        side.moments = Moments()
        for batch in sampler.scored(samples or config.score_samples):
            side.moments.update(batch)
    return side


def _from_arrays(path: Path, names: list[str], flag: str, is_from_torch: bool) -> Side:
    if is_from_torch and len(names) == 1:
        return _torch_features(path, names[0], flag)
    if len(names) > 1 or not (names or path.suffix.lower() == ".npy"):
        try:
            source = files.read(path, names or None).source
            return Side(path, "statistics", Moments.load(path, names or None), *source)
        except files.UnclearPair as error:
            if error.pairs:
                raise UserError(
                    f"{path} has {error.trouble}. Give {flag} MEAN,COVARIANCE of {error.keys}."
                ) from None
            if is_from_torch:
                return _torch_features(path, None, flag)
        except ValueError as error:
            raise UserError(f"{error}.") from None
    name = names[0] if names else None
    try:
        entry = arrays.choose(path, name)
    except UserError as error:
        raise UserError(str(error).replace("with --array.", f"with {flag}.")) from None
    if len(entry.shape) == 2:
        return _features(path, arrays.read(path, name))
    return Side(path, "images", array=name)


def _torch_features(path: Path, name: str | None, flag: str) -> Side:
    """The array `name` of a .pt, else its only one."""
    with arrays.reading(path):
        entries = {key: each for key, each in files.torch_entries(path).items() if getattr(each, "ndim", 0)}
    chosen = [each for key, each in entries.items() if name in (None, key)]
    if len(chosen) != 1:
        trouble = f"no array {name!r}" if name else "no plain features or statistics"
        raise UserError(
            f"{path} has {trouble}. Give {flag} NAME or MEAN,COVARIANCE of {files.listed(list(entries))}."
        )
    return _features(path, chosen[0].detach() if isinstance(chosen[0], Tensor) else chosen[0])


def _is_symmetric(square: Any) -> bool:
    square = square * 1.0  # booleans have no difference, and that of unsigned integers wraps
    return bool((abs(square - square.T) <= 1e-4 * abs(square).max()).all())


def _features(path: Path, rows: Tensor | np.ndarray) -> Side:
    if rows.ndim != 2:
        raise UserError(
            f"{path} has shape {tuple(rows.shape)}, and features are N x d. Give images as an .npy."
        )
    if rows.shape[0] == rows.shape[1] and _is_symmetric(rows):
        raise UserError(f"{path} holds a symmetric matrix, not features. Statistics need 'mu' and 'sigma'.")
    moments = Moments()
    with arrays.reading(path), progress(f"Features of {path.name}", len(rows)) as report:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            moments.update(rows[start : start + ROWS_AT_ONCE])
            report(moments.count or 0, "")
    return Side(path, "features", moments)
