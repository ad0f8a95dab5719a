"""What a run records as it goes: the loss log, TensorBoard events, snapshots and pictures."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gan.data.draws import seed_for
from gan.kinds import pictures
from gan.kinds.base import Kind
from gan.run.events import Events
from gan.run.folder import RunFolder
from gan.run.sampling import Sampler
from gan.system.console import warn
from gan.system.files import append_row, read_rows, write_bytes, write_json, write_rows

PANELS = 6
SETTLING_ROWS = 256  # fewer than for a score: enough for the eye, and a save stays quick


class Logbook:
    def __init__(self, run: RunFolder, kind: Kind, step: int) -> None:
        """Open the records at `step`, dropping rows that a run which never stopped would not have."""
        self.run, self.kind = run, kind
        every = kind.config.log_every
        write_json(run.config, kind.config.settings())
        write_rows(
            run.log, [row for row in read_rows(run.log) if row["step"] <= step and row["step"] % every == 0]
        )
        for later, path in run.snapshot_files().items():
            if later > step:
                path.unlink()
        self.events = Events(run.tensorboard, step)

    def losses(self, step: int, means: dict[str, float]) -> None:
        append_row(self.run.log, {"step": step} | {name: float(f"{v:.7g}") for name, v in means.items()})
        self.events.scalars("loss", step, means)

    def snapshot(self, state: dict[str, Any]) -> None:
        """Keep the samples of the run's fixed latents, for a trainer's `state`."""
        kind, step = self.kind, state["step"]
        seed = seed_for("pictures", kind.config.seed)
        view = Sampler(kind, state, SETTLING_ROWS).view(kind.picture_count, seed)
        path = self.run.snapshots / f"{step:07d}"
        if kind.config.kind == "images":
            write_bytes(path.with_suffix(".png"), sheet := pictures.png(view))
            self.events.image(step, sheet, *view.shape[:2])
        else:
            np.save(points := io.BytesIO(), view)
            write_bytes(path.with_suffix(".npy"), points.getvalue())

    def draw(self) -> None:
        """The last snapshot, and up to six from first to last, closer together early on."""
        files = self.run.snapshot_files()
        steps = sorted(files)
        if len(steps) > PANELS:
            steps = [steps[max(i, round((len(steps) - 1) * (i / (PANELS - 1)) ** 2))] for i in range(PANELS)]
        views: dict[int, NDArray] = {}
        for step in steps:
            try:
                with files[step].open("rb") as file:
                    is_sheet = files[step].suffix == ".png"
                    views[step] = np.asarray(Image.open(file) if is_sheet else np.load(file))
            except (OSError, ValueError, EOFError):
                warn(f"{files[step]} is damaged, and left out of the pictures.")
        write_bytes(self.run.samples_picture, pictures.picture(self.kind.draw, max(views), views[max(views)]))
        write_bytes(self.run.progress_picture, pictures.panels(self.kind.draw, views))
