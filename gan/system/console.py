"""Messages and progress bars. Nothing is read as markup, so paths print as they are."""

import errno
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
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

FIRST_LINE_SECONDS, LONGEST_GAP = 3.0, 3_600.0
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


class _BarOverNote(Progress):
    """The note has a line of its own, or on a narrow terminal it would squeeze out the ETA."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield self.make_tasks_table(self.tasks)
        yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, note)`: a bar with an ETA on a terminal, and ever rarer lines anywhere else."""
    console = plain_console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "ETA", TimeRemainingColumn()
    bar = _BarOverNote(
        TextColumn("{task.description}", markup=False),
        *columns,
        console=console,
        refresh_per_second=2,
        speed_estimate_period=LONGEST_GAP,
        redirect_stdout=False,
        get_time=monotonic,
    )
    bar.add_task(title, total=total, completed=done, note="")
    (task,), start, due = bar.tasks, monotonic(), FIRST_LINE_SECONDS

    def report(done: int, text: str) -> None:
        nonlocal due
        bar.update(task.id, completed=done, note=text)
        spent = monotonic() - start
        if not console.is_terminal and (done == total or (spent >= due and task.time_remaining is not None)):
            left = timedelta(seconds=task.time_remaining or 0)
            note(f"{title} {done:,}/{total:,}  ETA {left}  {text}".rstrip())
            due = spent + min(2 * spent, LONGEST_GAP)

    with ExitStack() as shown:
        # A job that feeds another leaves the terminal to that one's bar.
        if console.is_terminal and ranks.index() == 0 and not _bars:
            _bars.append(console)
            shown.callback(_bars.pop)
            shown.enter_context(bar)
        yield report


def counted(title: str, total: int, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
    """Passes on `batches`, and shows how many of their `total` rows are done."""
    done = 0
    with progress(title, total) as report:
        for batch in batches:
            yield batch
            report(done := done + len(batch), "")
