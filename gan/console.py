"""Messages and progress bars. Nothing is read as markup, so paths print as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from gan import ranks


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    if ranks.index() == 0:
        plain_console().print(message, soft_wrap=True)


def warn(message: str) -> None:
    if ranks.index() == 0:
        plain_console(stderr=True).print(message, style="yellow", soft_wrap=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `report(done, note)`: a bar with an ETA on a terminal, and ten plain lines anywhere else."""
    console = plain_console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "ETA",
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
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
