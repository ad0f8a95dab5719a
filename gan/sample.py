"""python -m gan.sample"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from typer import Option

from gan import cli
from gan.run import checkpoint, pictures
from gan.run.folder import RunFolder
from gan.run.sampling import generate, restore_generator
from gan.system.console import say
from gan.system.errors import UserError
from gan.system.files import first_unused, replacing
from gan.system.runtime import choose_device

MOST_IN_A_SHEET = 4_096


def sample(
    run: cli.RunArgument,
    out: Annotated[
        Path | None,
        Option(
            help="A .png for one picture, an .npz for the array, or a folder name for one file per image. "
            "It must not exist yet.",
            show_default="a new .png in the run folder",
        ),
    ] = None,
    count: Annotated[
        int | None,
        Option(min=1, max=10**6, help="How many samples.", show_default="64 images or 3000 points"),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the latents.")] = 0,
    device: cli.Device = "auto",
) -> None:
    """Draw samples from a run's latest checkpoint."""
    config, state = checkpoint.load(RunFolder(run).checkpoint)
    count = count or pictures.picture_count(config)
    out = out.expanduser() if out else first_unused(run / f"sample-seed{seed}", ".png")
    kind = out.suffix.lower()
    if kind not in (".png", ".npz") and (kind or config.is_points):
        raise UserError(f"--out must end in .png or .npz, or for images have no ending: {out}")
    if out.is_file() or (out.is_dir() and (kind or any(out.iterdir()))):
        raise UserError(f"{out} exists and would be overwritten. Change --out.")
    among_data = Path(config.data).is_absolute() and out.resolve().is_relative_to(config.data)
    if among_data and not out.resolve().is_relative_to(run.resolve()):
        raise UserError(
            f"{out} is inside the training data, where samples would pass for real. Change --out."
        )
    if kind == ".png" and not config.is_points and count > MOST_IN_A_SHEET:
        raise UserError(f"One picture holds at most {MOST_IN_A_SHEET:,} images. Use an .npz or a folder.")

    samples = generate(restore_generator(config, state, choose_device(device)), config, count, seed).numpy()
    (out.parent if kind else out).mkdir(parents=True, exist_ok=True)
    if kind == ".png":
        pictures.draw_samples(out, config, state["step"], samples)
    elif kind == ".npz":
        arrays: dict[str, Any] = {"points" if config.is_points else "images": samples}
        with replacing(out) as stream:
            np.savez(stream, **arrays)
    else:
        for number, image in enumerate(samples):
            Image.fromarray(image).save(out / f"{number:06d}.png")
    say(f"{count:,} samples from step {state['step']:,}: {out}")


app = cli.command(sample)

if __name__ == "__main__":
    app()
