"""Finding and reading the training array of an .npy or .npz file."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gan.system.console import note
from gan.system.errors import UserError, listed

_CHANNELS = (1, 3, 4)
_LABELS = re.compile(r"(?<![a-z])(y|labels?|targets?|masks?)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile("train", re.IGNORECASE)


class Entry(NamedTuple):
    name: str | None  # None: the whole of an .npy file
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.name or 'its array'} {self.shape}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports what is wrong with the file's content under its name."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot take data from {path}: {error}.") from error


def choose(path: Path, name: str | None = None) -> Entry:
    """The array `name`, else the one that is plainly for training: points or images. Reads no values."""
    with reading(path):
        entries = _entries(path)
        fitting = [entry for entry in entries if entry.name == (name or "images")]
        if not fitting and name is None:
            fitting = _likeliest(entries)
        if len(fitting) != 1:
            problem = f"no array '{name}'" if name else "no array of images or points"
            problem = "several arrays that would do, so choose one with --array" if fitting else problem
            raise ValueError(f"it has {problem}. It holds {listed([str(entry) for entry in entries])}")
        (entry,) = fitting
        if entry.dtype.kind not in "buif":
            raise ValueError(f"the values of {entry} are {entry.dtype}, not real numbers")
        if len(entry.shape) != 2 or entry.name == "images":
            _image_axes(entry.shape)
        if 0 in entry.shape:
            raise ValueError(f"{entry} is empty")
    return entry


def read(path: Path, name: str | None = None) -> NDArray:
    """The values of the array that `choose` finds: (N, k), or (N, H, W, C) with 1, 3 or 4 channels."""
    entry = choose(path, name)
    try:
        with reading(path):
            if entry.name is None:
                values = np.load(path, mmap_mode="c", allow_pickle=False)
            else:
                with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
                    values = archive[entry.name]
    except MemoryError:
        raise UserError(
            f"{path} does not fit in memory. An .npy or a folder would stream from disk."
        ) from None
    note(f"Taking {entry} from {path} as {'points' if values.ndim == 2 else 'images'}.")
    if values.ndim == 4:
        values = values.transpose(_image_axes(values.shape))
    return np.asarray(values[..., None] if values.ndim == 3 else values)


def _entries(path: Path) -> list[Entry]:
    with path.open("rb") as stream:
        if stream.peek().startswith(npy.MAGIC_PREFIX):
            return [_header(None, stream)]
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is not a complete .npz or .npy file. Give one, or a folder of images.")
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        if not members:
            raise ValueError("it holds no NumPy arrays. If it holds images, unpack it and give the folder")
        return [_header(member.removesuffix(".npy"), archive.open(member)) for member in members]


def _header(name: str | None, stream: IO[bytes]) -> Entry:
    with stream:
        reader = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = reader(stream)
    return Entry(name, shape, dtype)


def _likeliest(entries: list[Entry]) -> list[Entry]:
    """Each preference narrows the choice, unless it would leave nothing."""
    fitting = [entry for entry in entries if 2 <= len(entry.shape) <= 4]
    for preferred in (
        lambda entry: len(entry.shape) > 2,
        lambda entry: not _LABELS.search(entry.name or ""),
        lambda entry: _TRAINING.search(entry.name or ""),
    ):
        fitting = list(filter(preferred, fitting)) or fitting
    return fitting


def _image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The order of axes that puts the channels last."""
    first = len(shape) == 4 and shape[-1] not in _CHANNELS and shape[1] in _CHANNELS
    axes = (0, 2, 3, 1) if first else tuple(range(len(shape)))
    sizes = [shape[axis] for axis in axes]
    # Sides of 4 or less are channels: one colour image, or rows of flattened ones.
    if len(sizes) < 3 or sizes[3:] not in ([], [1], [3], [4]) or min(sizes[1:3]) <= 4:
        raise ValueError(
            f"its shape {shape} is not N x H x W, N x H x W x C or N x C x H x W (C = 1, 3 or 4)"
        )
    return axes
