"""Writing files so that a crash never leaves half of one, and naming them so that none is overwritten."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from bures_ops import atomic
from gan.system.errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bures-ops"


def replacing(path: Path) -> AbstractContextManager[IO[bytes]]:
    """The library's atomic write, into a folder that may not exist yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return atomic.replacing(path)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as stream:
        stream.write(json.dumps(value, indent=2).encode() + b"\n")


def append_row(path: Path, row: dict[str, Any]) -> None:
    with atomic.naming(path), path.open("a", encoding="utf-8") as stream:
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
