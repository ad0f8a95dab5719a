"""Bringing the sides of gan.score to one scale, one image size, one extractor and one frame."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from bures_ops import Estimate, Moments, frechet_estimate
from bures_ops.estimate import rows_needed
from gan.data import table
from gan.data.reading import Range
from gan.data.sets import Pixels, parts
from gan.kinds.points import OwnPoints
from gan.metrics import extractors, features
from gan.run.sides import Side
from gan.system.console import counted, note
from gan.system.errors import UserError
from gan.system.runtime import Runtime

_BATCH_BYTES = 1 << 20


def settle_scale(sides: Sequence[Side], pixel_range: Range | None) -> None:
    """--pixel-range holds for two sides as for one folder. Without it, like values must agree on a range."""
    sets = [side.images for side in sides if side.images and not side.run]
    if pixel_range and not sets:
        raise UserError("--pixel-range applies to neither side.")
    if pixel_range:
        for images in [each for each in sets if each.wide] or sets:
            images.reading = replace(images.reading, pixel_range=pixel_range)
    elif len(sets) == 2:
        first, second = (images.scales() for images in sets)
        if any(first[kind] != second[kind] for kind in first.keys() & second.keys()):
            raise UserError(
                f"{sets[0].name} and {sets[1].name} have one type of value, and seem to have two scales. "
                "Give black and white as --pixel-range LOW HIGH, or as --pixel-range-a and --pixel-range-b."
            )


def common_size(sides: Sequence[Side], given: int | None) -> int | None:
    """What images are cropped and resized to: the given size, else a run's, else the smaller square."""
    squares = [side.image_size for side in sides if side.image_size]
    of_runs = [side.image_size for side in sides if side.image_size and side.run]
    size = given or min(of_runs or squares, default=None)
    if not size and len({frozenset(side.images.sizes) for side in sides if side.images}) > 1:
        raise UserError(
            "The two sides' images differ in size, which would add to the score, and neither has squares of "
            "one size. Give --image-size N to crop and resize both, or --keep-sizes."
        )
    for side in sides:
        if size and not side.images and side.image_size not in (None, size):
            found = f"{side.image_size} pixels a side" if side.image_size else "other shapes"
            raise UserError(
                f"{side.name} holds statistics of images of {found}, and this score is at {size}. "
                f"Save them again with --image-size {size}, or give --keep-sizes."
            )
    return size


def require_one_extractor(sides: Sequence[Side], label: str | None) -> None:
    labels = {side.name: side.extractor for side in sides if side.extractor}
    if len({*labels.values(), label} - {None}) > 1:
        found = [f"{name} holds statistics of {each!r}" for name, each in labels.items()]
        found += [f"this score is with {label!r}"] * bool(label)
        raise UserError(
            f"{', and '.join(found)}. Give the --extractor (and after an @, the --extractor-weights) that "
            "made them, or save them again."
        )


def with_features(sides: Sequence[Side], runtime: Runtime, size: int | None) -> Iterator[Side]:
    """Each side once it has its moments. What can be refused quickly is, before the first long pass."""
    streams = [side.images.images(size) if side.images else None for side in sides]
    widths = {side.name: side.moments.features for side in sides if not side.images}
    if any(streams):
        model = extractors.load(runtime.extractor, runtime.extractor_weights, runtime.device)
        blank = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
        widths[runtime.extractor] = next(features.extracted(model, [blank], runtime.device)).shape[1]
    if len(set(widths.values())) > 1:
        found = " and ".join(f"{name} has {width:,}" for name, width in widths.items())
        raise UserError(f"The features differ in number: {found}. They are not from one extractor.")
    for side, images in zip(sides, streams, strict=True):
        if side.images and images:
            rows = features.extracted(model, _stacked(images), runtime.device)
            rows = counted(f"Features of {side.name}", side.images.count, rows)
            if len(sides) == 2:  # the estimate reads them again
                side.rows = table.gather(rows, side.images.count)
                rows = map(torch.from_numpy, parts(side.rows))
            side.moments = features.moments_of(rows)
            if side.moments.count in (0, 1):
                raise UserError(f"{side.name} has fewer than 2 samples, which give no covariance.")
        yield side


def standardise(sides: Sequence[Side]) -> bool:
    """If a side is a run on the user's points, goes over to the frame in which that is scored."""
    kind = next((side.run.kind for side in sides if side.run and isinstance(side.run.kind, OwnPoints)), None)
    if kind is None:
        return False
    for side in sides:
        mean, covariance = kind.standardised(side.moments.mean), side.moments.covariance
        side.moments = Moments.from_statistics(
            mean, covariance / kind.units.outer(kind.units), side.moments.count
        )
        if side.rows is not None:
            rows = (kind.standardised(torch.from_numpy(part.astype(float))) for part in parts(side.rows))
            side.rows = table.gather(rows, len(side.rows))
    return True


def estimate(sides: Sequence[Side]) -> Estimate | None:
    """The score without the bias of the sample size, if there are enough rows for that."""
    if all(side.rows is None for side in sides):
        return None
    needed = rows_needed(sides[0].moments.features)
    if any((side.moments.count or needed) < needed for side in sides):
        note(f"With {needed:,} samples a side, the score would also be given without its bias.")
        return None
    x, y = (side.moments if side.rows is None else side.rows for side in sides)
    return frechet_estimate(x, y, generator=torch.Generator().manual_seed(0))


def _stacked(images: Iterator[Pixels]) -> Iterator[Tensor]:
    for shape, alike in groupby(images, np.shape):
        while batch := list(islice(alike, max(1, _BATCH_BYTES // int(np.prod(shape))))):
            yield torch.from_numpy(np.stack(batch))
