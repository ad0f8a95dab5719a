"""Writing files so that a crash never leaves half of one, and naming them so that none is overwritten."""

from __future__ import annotations

import itertools
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gan.errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bures-ops"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` only once all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as stream:
        stream.write(json.dumps(value, indent=2).encode() + b"\n")


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(row) + "\n")


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file, less a last one that a kill cut short."""
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise UserError(f"Line {number} of {path} is damaged. Delete that line and try again.") from None
    return rows


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as stream:
        stream.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def numbered(stem: Path, suffix: str = "") -> Iterator[Path]:
    """stem, stem-2, stem-3 and so on."""
    for number in itertools.count(1):
        yield stem.with_name(f"{stem.name}{'' if number == 1 else f'-{number}'}{suffix}")


def first_unused(stem: Path, suffix: str = "") -> Path:
    return next(path for path in numbered(stem, suffix) if not path.exists())
