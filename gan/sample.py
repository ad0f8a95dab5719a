"""python -m gan.sample"""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image
from typer import Option

from bures_ops import atomic
from gan import cli
from gan.data import sheets
from gan.kinds import pictures
from gan.run import checkpoint
from gan.run.sampling import open_sampler
from gan.system.console import counted, say
from gan.system.errors import UserError
from gan.system.files import first_unused, write_bytes
from gan.system.runtime import choose_device

# With Pillow's, the endings of files that someone may hope for. Any other is part of a folder's name.
OTHER_FORMATS = (".npy", ".pt", ".pth", ".csv", ".txt", ".json", ".zip", ".svg")


def sample(
    run: cli.RunArgument,
    out: Annotated[
        Path | None,
        Option(
            help="A .png for one picture, an .npz for the array, a .csv for points, or a folder name for one "
            "file per image. It must not exist yet.",
            show_default="a new .png in the run folder",
        ),
    ] = None,
    count: Annotated[
        int | None,
        Option(min=1, max=10**6, help="How many samples.", show_default="64 images or 3000 points"),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the latents.")] = 0,
    network: cli.Network = None,
    device: cli.Device = "auto",
) -> None:
    """Draw samples from a run."""
    run = run.expanduser()
    sampler = open_sampler(checkpoint.load(run), choose_device(device), network)
    kind, folder = sampler.kind, run if run.is_dir() else run.parent
    count = count or kind.picture_count
    out = out.expanduser() if out else first_unused(folder / f"sample-seed{seed}", ".png")
    ending = out.suffix.lower()
    is_points = sampler.config.kind == "points"
    is_file = ending in (".png", ".npz") or (is_points and ending == ".csv")
    if is_points and not is_file:
        raise UserError(f"--out must end in .png, .npz or .csv: {out}")
    if not is_file and not out.is_dir() and ending in (*OTHER_FORMATS, *Image.registered_extensions()):
        raise UserError(f"--out takes a .png, an .npz or a folder's name, not a {ending} file: {out}")
    if out.is_file() or (out.is_dir() and (is_file or any(out.iterdir()))):
        raise UserError(f"{out} exists and would be overwritten. Change --out.")
    data = sampler.config.data
    if (
        Path(data).is_absolute()
        and out.resolve().is_relative_to(data)
        and not out.resolve().is_relative_to(folder.resolve())
    ):
        raise UserError(
            f"{out} is inside the training data, where samples would pass for real. Change --out."
        )
    if ending == ".png" and count > kind.most_in_a_picture:
        raise UserError(
            f"One picture holds at most {kind.most_in_a_picture:,} {sampler.config.kind}. Use an .npz."
        )

    (out.parent if is_file else out).mkdir(parents=True, exist_ok=True)
    batches = (batch.numpy() for batch in counted("Sampling", count, sampler.batches(count, seed)))
    if ending == ".png":
        write_bytes(out, pictures.picture(kind.draw, sampler.step, sampler.view(count, seed)))
    elif ending == ".npz":
        _write_array(out, sampler.config.kind, count, batches)
    elif ending == ".csv" and is_points:
        sheets.write(out, kind.frame.get("columns"), batches)
    else:
        images = (image for batch in batches for image in batch)
        for number, image in enumerate(images):
            with atomic.naming(path := out / f"{number:06d}.png"):
                path.write_bytes(pictures.png(image))
    averaged = " (averaged weights)" if sampler.config.ema else ""
    say(f"{count:,} samples from step {sampler.step:,}{averaged}: {out}")


def _write_array(path: Path, name: str, count: int, batches: Iterator[NDArray]) -> None:
    """What `np.savez` would write, one batch at a time."""
    with (
        atomic.replacing(path) as stream,
        zipfile.ZipFile(stream, "w") as archive,
        archive.open(f"{name}.npy", "w", force_zip64=True) as member,
    ):
        for number, batch in enumerate(batches):
            if number == 0:
                layout = {
                    "descr": batch.dtype.str,
                    "fortran_order": False,
                    "shape": (count, *batch.shape[1:]),
                }
                npy.write_array_header_1_0(member, layout)
            member.write(batch.tobytes())


app = cli.command(sample)

if __name__ == "__main__":
    app()
