"""python -m gan.score"""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bures_ops import frechet_distance
from bures_ops.statistics import files
from gan import cli
from gan.data.reading import Range, Reading, checked
from gan.data.sets import require_same_columns
from gan.metrics import extractors
from gan.run import comparison
from gan.run.sides import Side, open_sides
from gan.system.console import note, say
from gan.system.errors import UserError
from gan.system.runtime import STANDARD_EXTRACTOR, choose_device, choose_runtime

SIDE = "Images, features or points as for gan.train --data, a statistics file, or a run."
SIZE = "Crop and resize images to this, as training does. Else to a run's size, or the smaller side's."
CHOICE = "Which array of {} to take, or for statistics, which two: MEAN,COVARIANCE."


def score(
    a: Annotated[str, Argument(help=SIDE, show_default=False)],
    b: Annotated[str | None, Argument(help="The same. Leave it out only to --save-a.")] = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
    save_a: Annotated[Path | None, Option(help="A new .npz for A's statistics.")] = None,
    save_b: Annotated[Path | None, Option(help="A new .npz for B's statistics.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one line of JSON.")] = False,
    samples: Annotated[int | None, Option(min=2, help="How many a run gives, if not its own count.")] = None,
    image_size: Annotated[int | None, Option(min=1, help=SIZE)] = None,
    keep_sizes: Annotated[bool, Option("--keep-sizes", help="Score images at their own sizes.")] = False,
    array_a: Annotated[str | None, Option(metavar="NAME", help=CHOICE.format("A"))] = None,
    array_b: Annotated[str | None, Option(metavar="NAME", help=CHOICE.format("B"))] = None,
    pixel_range: cli.PixelRange = None,
    pixel_range_a: Annotated[Range | None, Option(metavar="LOW HIGH", help="The same for A alone.")] = None,
    pixel_range_b: Annotated[Range | None, Option(metavar="LOW HIGH", help="The same for B alone.")] = None,
    fourth_channel: cli.FourthChannel = None,
    header: cli.Header = None,
    network: Annotated[list[str] | None, Option(help=f"{cli.NETWORK} Once for each such run.")] = None,
    data_root: cli.DataRoot = None,
    device: cli.Device = "auto",
) -> None:
    """The Frechet distance between the features of A and B. With the standard Inception, that is FID."""
    if b is None and (save_a is None or save_b or array_b or pixel_range_b):
        raise UserError("Give two sides to compare, or one with --save-a.")
    if image_size and keep_sizes:
        raise UserError("Give --image-size or --keep-sizes, not both.")
    saves = [path and path.expanduser() for path in (save_a, save_b)]
    _require_new([path for path in saves if path])
    shared: dict[str, Any] = {"fourth_channel": fourth_channel, "header": header}
    given = [(os.path.expanduser(a), Reading(side="-a", array=array_a, pixel_range=pixel_range_a, **shared))]
    if b is not None:
        given += [
            (os.path.expanduser(b), Reading(side="-b", array=array_b, pixel_range=pixel_range_b, **shared))
        ]
    runtime = choose_runtime(choose_device(device), data_root, None, None)
    sides = open_sides(given, runtime, network or [], samples)

    unsettled = [side for side, (_, reading) in zip(sides, given, strict=True) if not reading.pixel_range]
    comparison.settle_scale(unsettled, checked(pixel_range))
    require_same_columns(sides[0].columns, sides[-1].columns)
    size = None if keep_sizes else comparison.common_size(sides, image_size)
    setup = next((side.run.setup for side in sides if side.run), None)
    runtime = choose_runtime(runtime.device, None, extractor, extractor_weights, setup)
    has_images, label = any(side.images for side in sides), None
    if has_images or extractor or extractor_weights:
        label = extractors.label(runtime.extractor, runtime.extractor_weights)
    comparison.require_one_extractor(sides, label)

    for side, target in zip(comparison.with_features(sides, runtime, size), saves, strict=False):
        # With no images, --extractor can only mean to name what made the features.
        if side.images or (side.kind == "features" and not has_images):
            side.extractor = label
        if target:
            source = files.Source(side.extractor, size if size and side.images else side.image_size)
            files.write(target, side.moments.mean, side.moments.covariance, side.moments.count, source)
            note(f"Saved the statistics of {side.name} in {target}.")
    _report(sides, label or sides[0].extractor or sides[-1].extractor, size, as_json)


def _require_new(targets: list[Path]) -> None:
    for path in targets:
        if os.path.lexists(path) or [other.resolve() for other in targets].count(path.resolve()) > 1:
            raise UserError(f"{path} would be overwritten. Save the statistics under a new name.")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"Cannot save {path}: {path.parent} is not a folder that can be written.")


def _report(sides: list[Side], label: str | None, size: int | None, as_json: bool) -> None:
    result: dict[str, Any] = {"extractor": label, "features": sides[0].moments.features, "image_size": size}
    basis = [label or "extractor unknown"]
    if comparison.standardise(sides):
        result["columns"], basis = "standardised", ["standardised columns"]
    for key, side in zip("ab", sides, strict=False):
        count, resized = side.moments.count, bool(side.images and size not in (None, side.image_size))
        result[key] = {"path": side.name, "kind": side.kind, "samples": count, "extractor": side.extractor}
        result[key] |= {"resized": resized} | ({"step": side.run.step} if side.run else {})
        samples = f"{count:,} samples" if count else "count unknown"
        basis.append(f"{side.name}: {samples}" + f", resized to {size} x {size}" * resized)
        if label and not side.images and (not side.extractor or (size and side.image_size is None)):
            note(
                f"{side.name} does not say how it was made. The score is right only if that was with "
                f"{label}, from images of the same size, resized in the same way. pytorch-fid's way differs."
            )
    lines = []
    if len(sides) == 2:
        distance, is_fid = (
            float(frechet_distance(sides[0].moments, sides[1].moments)),
            label == STANDARD_EXTRACTOR,
        )
        result = {"frechet_distance": distance} | ({"fid": distance} if is_fid else {}) | result
        title, form = ("FID", ".2f") if is_fid else ("Frechet distance", ".5g")
        lines = [f"{title} {distance:{form}} ({'; '.join(basis)})"]
        if distance > 0 and (found := comparison.estimate(sides)):  # it needs two samples, not one twice
            result["estimate"] = found._asdict()
            lines += [f"Without the sample size's bias: {found.value:{form}} +- {found.standard_error:.3g}"]
    for line in [json.dumps(result)] if as_json else lines:
        say(line)


app = cli.command(score)

if __name__ == "__main__":
    app()
