"""Writing files so that a crash never leaves half of one, and naming them so that none is overwritten."""

import io
import itertools
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bures_ops import atomic
from gan.system.errors import Damaged, UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bures-ops"


def write_bytes(path: Path, content: bytes, keep_as: Path | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path, keep_as) as stream:
        stream.write(content)


def write_tensors(path: Path, value: Any, keep_as: Path | None = None) -> None:
    # Through memory, because torch reports a full disk as a RuntimeError that does not say so.
    content = io.BytesIO()
    torch.save(value, content)
    write_bytes(path, content.getvalue(), keep_as)


def read_tensors(path: Path) -> Any:
    """The content of a torch file, read without running any code from it."""
    with path.open("rb") as stream:
        try:
            # torch writes checksums, and never checks them.
            if zipfile.is_zipfile(stream) and (member := zipfile.ZipFile(stream).testzip()):
                raise zipfile.BadZipFile(member)
            stream.seek(0)
            return torch.load(stream, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged file fails in the zip reader or the unpickler, in many ways
            raise Damaged(f"{path} is damaged, or holds more than tensors and plain values.") from error


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def append_bytes(path: Path, content: bytes) -> None:
    with atomic.naming(path), path.open("ab") as stream:
        stream.write(content)


def append_row(path: Path, row: dict[str, Any]) -> None:
    append_bytes(path, json.dumps(row).encode() + b"\n")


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
    write_bytes(path, b"".join(json.dumps(row).encode() + b"\n" for row in rows))


def numbered(stem: Path, suffix: str = "") -> Iterator[Path]:
    """stem, stem-2, stem-3 and so on."""
    for number in itertools.count(1):
        yield stem.with_name(f"{stem.name}{'' if number == 1 else f'-{number}'}{suffix}")


def first_unused(stem: Path, suffix: str = "") -> Path:
    return next(path for path in numbered(stem, suffix) if not path.exists())
