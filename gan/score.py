"""python -m gan.score"""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from bures_ops import frechet_distance
from bures_ops.statistics import files
from gan import cli
from gan.metrics import extractors, features
from gan.run.sides import Side, open_sides
from gan.system.console import note, say
from gan.system.errors import UserError
from gan.system.runtime import STANDARD_EXTRACTOR, Runtime, choose_device, choose_runtime

SIDE = "A folder of images, an array of images or of features, a statistics file, or a run."
CHOICE = "Which array of {} to take, or for statistics, which two: MEAN,COVARIANCE."


def score(
    a: Annotated[Path, Argument(help=SIDE, show_default=False)],
    b: Annotated[
        Path | None, Argument(help="The same. Leave it out only to --save-a.", show_default=False)
    ] = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
    save_a: Annotated[Path | None, Option(help="A new .npz for A's statistics.")] = None,
    save_b: Annotated[Path | None, Option(help="A new .npz for B's statistics.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one line of JSON.")] = False,
    samples: Annotated[
        int | None, Option(min=2, help="How many samples a run gives.", show_default="the run's own")
    ] = None,
    image_size: Annotated[
        int | None,
        Option(
            min=1,
            help="First crop and resize the images of a folder or an array, as training does.",
            show_default="that of a run, else none",
        ),
    ] = None,
    array_a: Annotated[str | None, Option(metavar="NAME", help=CHOICE.format("A"))] = None,
    array_b: Annotated[str | None, Option(metavar="NAME", help=CHOICE.format("B"))] = None,
    pixel_range: cli.PixelRange = None,
    network: cli.Network = None,
    device: cli.Device = "auto",
) -> None:
    """The Frechet distance between the features of A and B. With the standard Inception, that is FID."""
    if b is None and (save_a is None or save_b or array_b):
        raise UserError("Give two sides to compare, or one with --save-a.")
    saves = [path and path.expanduser() for path in (save_a, save_b)]
    _require_new([path for path in saves if path])
    runtime = Runtime(choose_device(device), network=network)
    given = ((a, array_a, "--array-a"), (b, array_b, "--array-b"))
    sides = open_sides(
        [(path.expanduser(), choice, flag) for path, choice, flag in given if path], runtime, samples
    )
    runs = [side for side in sides if side.sampler]
    if samples and not runs:
        raise UserError("--samples applies only to a run. A folder or an array is taken whole.")
    has_images = any(side.moments is None for side in sides)
    label = None
    if has_images or extractor or extractor_weights:
        setup = runs[0].setup if runs else None
        runtime = choose_runtime(runtime.device, None, extractor, extractor_weights, setup)
        label = extractors.label(runtime.extractor, runtime.extractor_weights)
    _require_one_extractor(sides, label)
    widths = {str(side.path): side.moments.features for side in sides if side.moments}
    if has_images:
        model = extractors.load(runtime.extractor, runtime.extractor_weights, runtime.device)
        widths[str(label)] = _width_of(model, runtime.device)
    if len(set(widths.values())) > 1:
        found = " and ".join(f"{name} has {width:,}" for name, width in widths.items())
        raise UserError(f"The features differ in number: {found}. They are not from one extractor.")

    size = image_size or next((side.sampler.config.image_size for side in sides if side.sampler), None)
    _require_size(sides, size)
    # A folder that cannot be read is refused before the other side's long pass.
    images = [None if side.moments else side.images(samples, size, pixel_range) for side in sides]
    for side, pixels, target in zip(sides, images, saves, strict=False):
        if pixels is not None:
            side.moments = features.moments_of(model, *pixels, runtime.device, f"Features of {side.path}")
        # With no images, --extractor can only mean to name what made the features.
        if pixels is not None or (side.kind == "features" and not has_images):
            side.extractor = label
        _finish(side, target)
    if len({side.image_size for side in sides} - {None}) > 1 and any(s.kind == "statistics" for s in sides):
        found = " and ".join(f"{side.path} of {_sized(side.image_size)}" for side in sides)
        note(f"The sizes differ, which adds to the score: {found}. --image-size makes them alike.")
    _report(sides, label, as_json)


def _require_new(targets: list[Path]) -> None:
    for path in targets:
        if os.path.lexists(path) or [other.resolve() for other in targets].count(path.resolve()) > 1:
            raise UserError(f"{path} would be overwritten. Save the statistics under a new name.")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"Cannot save {path}: {path.parent} is not a folder that can be written.")


def _require_one_extractor(sides: list[Side], label: str | None) -> None:
    known = [side for side in sides if side.extractor]
    for side in known:
        if label not in (None, side.extractor):
            raise UserError(
                f"{side.path} holds statistics of {side.extractor!r}, and this score is with {label!r}. "
                "Give the --extractor (and after an @, the --extractor-weights) that made them."
            )
    if len({side.extractor for side in known}) > 1:
        found = " and ".join(f"{side.path} of {side.extractor!r}" for side in known)
        raise UserError(f"These statistics are from two extractors: {found}.")


def _require_size(sides: list[Side], size: int | None) -> None:
    """Statistics cannot be resized as their images would be."""
    for side in sides:
        if size is None or side.kind != "statistics" or side.image_size == size:
            continue
        if side.image_size is not None:
            raise UserError(
                f"{side.path} holds statistics of {_sized(side.image_size)}, and this score is of "
                f"{_sized(size)}. Save them again with --image-size {size}."
            )
        note(f"{side.path} does not give its image size. The score is right only for {_sized(size)}.")


def _sized(size: int | None) -> str:
    return f"{size} x {size} images" if size else "images that are not squares of one size"


@torch.no_grad()
def _width_of(model: extractors.Extractor, device: torch.device) -> int:
    return int(model(torch.zeros(1, 3, 32, 32, dtype=torch.uint8, device=device))[0].shape[1])


def _finish(side: Side, target: Path | None) -> None:
    moments = side.moments
    if moments is None or moments.count in (0, 1):
        raise UserError(f"{side.path} has fewer than 2 samples, which give no covariance.")
    if target is not None:
        source = files.Source(side.extractor, side.image_size)
        files.write(target, moments.mean, moments.covariance, moments.count, source)
        note(f"Saved the statistics of {side.path} in {target}.")


def _report(sides: list[Side], label: str | None, as_json: bool) -> None:
    label = label or next((side.extractor for side in sides if side.extractor), None)
    moments = [side.moments for side in sides if side.moments]
    result: dict[str, Any] = {}
    if len(moments) == 2:
        distance = float(frechet_distance(moments[0], moments[1]))
        result = {"frechet_distance": distance} | ({"fid": distance} if label == STANDARD_EXTRACTOR else {})
    result |= {"extractor": label, "features": moments[0].features}
    parts = []
    for name, side, count in zip("ab", sides, (each.count for each in moments), strict=False):
        result[name] = {
            "path": str(side.path),
            "kind": side.kind,
            "samples": count,
            "extractor": side.extractor,
        }
        result[name] |= {"step": side.sampler.step} if side.sampler else {}
        parts.append(f"{side.path}: {'count unknown' if count is None else f'{count:,} samples'}")
        if label and not side.extractor:
            note(f"{side.path} does not name its extractor. The score is right only if that was {label}.")
    if as_json:
        say(json.dumps(result))
    elif len(moments) == 2:
        title = f"FID {distance:.2f}" if "fid" in result else f"Frechet distance {distance:.5g}"
        say(f"{title} ({label or 'extractor unknown'}; {'; '.join(parts)})")


app = cli.command(score)

if __name__ == "__main__":
    app()
