"""The files of one run, and the rules that keep them from being overwritten."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gan.system import ranks
from gan.system.errors import UserError


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pt"
        self.previous = path / "checkpoint-previous.pt"
        self.best = path / "checkpoint-best.pt"
        self.config = path / "config.json"
        self.log = path / "log.jsonl"
        self.scores = path / "scores.json"
        self.score_history = path / "scores.jsonl"
        self.samples_picture = path / "samples.png"
        self.progress_picture = path / "progress.png"
        self.snapshots = path / "snapshots"
        self.tensorboard = path / "tensorboard"

    @property
    def started(self) -> bool:
        return self.checkpoint.is_file() or self.previous.is_file()

    def snapshot_files(self) -> dict[int, Path]:
        return {
            int(path.stem): path for path in self.snapshots.glob("*") if re.fullmatch(r"\d{7,}", path.stem)
        }

    def clear(self) -> None:
        """Remove what a start that saved no step has left, where a new start does not replace it."""
        for path in (self.log, self.scores, self.score_history, self.samples_picture, self.progress_picture):
            path.unlink(missing_ok=True)
        for path in (*self.snapshot_files().values(), *self.tensorboard.glob("events.out.tfevents.*")):
            path.unlink()

    def require_unused(self) -> None:
        if self.started:
            raise UserError(f"{self.path} already holds a run. Continue it with --resume, or change --out.")
        if self.path.is_file():
            raise UserError(f"--out {self.path} is a file, not a folder.")
        for own in vars(self).values():
            if own != self.path and own.exists():
                raise UserError(f"{own} exists and would be overwritten. Change --out.")

    def require_apart_from(self, data: str) -> None:
        """A run folder is left out of the data around it, so it must hold none of that data."""
        here = self.path.resolve()
        if (
            Path(data).is_absolute()
            and here.is_relative_to(data)
            and here.is_dir()
            and any(here.glob("[!.]*"))
        ):
            raise UserError(f"--out {self.path} holds training images. Give the run a folder of its own.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from writing here. The system frees the lock if this one dies."""
        lock = FileLock(self.path / ".lock")

        def acquire() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise UserError(f"Another process is working in {self.path}.") from None
            for leftover in self.path.glob(".checkpoint*.partial"):
                leftover.unlink()

        ranks.from_first(acquire)
        try:
            yield
        finally:
            lock.release()
