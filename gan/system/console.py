"""Messages and progress bars. Nothing is read as markup, so paths print as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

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


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    if ranks.index() == 0:
        plain_console().print(message, soft_wrap=True)


def warn(message: str) -> None:
    if ranks.index() == 0:
        plain_console(stderr=True).print(message, style="yellow", soft_wrap=True)


class _BarOverNote(Progress):
    """The note has a line of its own, or on a narrow terminal it would squeeze out the ETA."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield self.make_tasks_table(self.tasks)
        yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, note)`: a bar with an ETA on a terminal, and ten plain lines anywhere else."""
    console = plain_console(stderr=True)
    bar = _BarOverNote(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "ETA",
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal or ranks.index() > 0,
    )
    bar.add_task(title, total=total, completed=done, note="")
    (task,) = bar.tasks

    def report(done: int, note: str) -> None:
        new_tenth = 10 * done // total > 10 * task.completed // total
        bar.update(task.id, completed=done, note=note)
        if new_tenth and not console.is_terminal and ranks.index() == 0:
            left = "?" if task.time_remaining is None else timedelta(seconds=task.time_remaining)
            console.print(f"{title} {done:,}/{total:,}  ETA {left}  {note}".rstrip(), soft_wrap=True)

    with bar:
        yield report
