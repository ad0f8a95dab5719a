"""What a run records as it goes: the loss log, TensorBoard events and snapshots. Only rank 0 writes."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gan.config import Config
from gan.data.draws import seed_for
from gan.run import pictures
from gan.run.folder import RunFolder
from gan.run.sampling import generate
from gan.system.files import append_row, read_rows, replacing, write_rows


class Logbook:
    def __init__(self, run: RunFolder, config: Config, step: int) -> None:
        """Open the records at `step`, dropping rows that a run which never stopped would not have."""
        self.run = run
        self.config = config
        self.suffix = ".npy" if config.is_points else ".png"
        kept = [
            row for row in read_rows(run.log) if row["step"] <= step and row["step"] % config.log_every == 0
        ]
        write_rows(run.log, kept)
        self.events = SummaryWriter(str(run.tensorboard.resolve()), purge_step=step + 1 if step else None)

    def losses(self, step: int, means: dict[str, float]) -> None:
        append_row(self.run.log, {"step": step} | {name: float(f"{v:.7g}") for name, v in means.items()})
        self.scalars("loss", step, means)

    def scalars(self, group: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.events.add_scalar(f"{group}/{name}", value, step)

    def snapshot(self, step: int, generator: nn.Module) -> None:
        """Keep the samples of the run's fixed latents."""
        samples = self._fixed_samples(generator)
        with replacing(self.run.snapshots / f"{step:07d}{self.suffix}") as stream:
            if self.config.is_points:
                np.save(stream, samples)
            else:
                sheet = pictures.tile(samples)
                Image.fromarray(sheet).save(stream, "PNG")
                self.events.add_image("samples", sheet, step, dataformats="HWC")

    def draw(self, step: int, generator: nn.Module) -> None:
        pictures.draw_samples(self.run.samples_picture, self.config, step, self._fixed_samples(generator))
        pictures.draw_progress(self.run.progress_picture, self.config, self._snapshots())

    def close(self) -> None:
        self.events.close()

    def _fixed_samples(self, generator: nn.Module) -> np.ndarray:
        count, seed = pictures.picture_count(self.config), seed_for("pictures", self.config.seed)
        return generate(generator, self.config, count, seed).numpy()

    def _snapshots(self) -> dict[int, Path]:
        paths = self.run.snapshots.glob(f"*{self.suffix}")
        return {int(path.stem): path for path in paths if path.stem.isdecimal()}
