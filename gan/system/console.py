"""Messages and progress bars. Nothing is read as markup, so paths print as they are."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import IO, Any, TypeVar, cast

from rich.console import Console, RenderableType
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from gan.system import ranks

Batch = TypeVar("Batch", bound=Sized)

FIRST_LINE_SECONDS = 10.0
LONG_SECONDS = 60.0  # a job that takes longer says so first
_bars: list[Console] = []  # text printed through the console of a live bar goes above the bar


class _Detachable:
    """A stream whose reader may go away, as a closed terminal does, without ending a run before its save."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def plain_console(stderr: bool = False) -> Console:
    stream = cast(IO[str], _Detachable(sys.stderr if stderr else sys.stdout))
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    if ranks.index() == 0:
        plain_console().print(message, soft_wrap=True)


def note(message: str, style: str | None = None) -> None:
    """A message beside a command's result: on stderr."""
    if ranks.index() == 0:
        (_bars[-1] if _bars else plain_console(stderr=True)).print(message, style=style, soft_wrap=True)


def warn(message: str) -> None:
    note(message, "yellow")


def duration(seconds: float) -> str:
    """Roughly, as in `3.5 hours`."""
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{seconds < 10 * size:d}f} {unit}"
    return f"{seconds:.0f} seconds"


class _BarOverNote(Progress):
    """The note has a line of its own, or on a narrow terminal it would squeeze out the ETA."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield self.make_tasks_table(self.tasks)
        yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, note)`: a bar with an ETA on a terminal, and a few plain lines anywhere else."""
    if ranks.index() > 0 or not plain_console(stderr=True).is_terminal:
        yield _Lines(title, total, done).report
    elif _bars:  # the work feeds another job, whose bar shows it
        yield lambda done, note: None
    else:
        console = plain_console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "ETA", TimeRemainingColumn()
        bar = _BarOverNote(
            TextColumn("{task.description}", markup=False),
            *columns,
            console=console,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        task = bar.add_task(title, total=total, completed=done, note="")
        _bars.append(console)
        try:
            with bar:
                yield lambda done, note: bar.update(task, completed=done, note=note)
        finally:
            _bars.pop()


def counted(title: str, total: int, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
    """Passes on `batches`, and shows how many of their `total` rows are done."""
    done = 0
    with progress(title, total) as report:
        for batch in batches:
            yield batch
            report(done := done + len(batch), "")


class _Lines:
    """A line soon after the start, then at ever longer gaps, at each tenth and at the end."""

    def __init__(self, title: str, total: int, done: int) -> None:
        self.title, self.total, self.first, self.shown = title, total, done, done
        self.start = self.last_line = monotonic()

    def report(self, done: int, text: str) -> None:
        now = monotonic()
        new_tenth = 10 * done // self.total > 10 * self.shown // self.total
        gap = 1 if new_tenth else min(max(FIRST_LINE_SECONDS, 2 * (self.last_line - self.start)), 3_600)
        if done > self.shown and (done == self.total or now - self.last_line >= gap):
            left = timedelta(seconds=round((now - self.start) * (self.total - done) / (done - self.first)))
            note(f"{self.title} {done:,}/{self.total:,}  ETA {left}  {text}".rstrip())
            self.shown, self.last_line = done, now
