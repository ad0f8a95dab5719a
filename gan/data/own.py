"""The one reader of the user's own data, for training and for both sides of a score."""

import zipfile
from pathlib import Path

from gan.data import sheets
from gan.data.arrays import Archive
from gan.data.folder import Folder
from gan.data.reading import Reading, blaming
from gan.data.sets import ArraySet, ImageSet, Rows
from gan.system.errors import UserError

_IMAGES, _SHEETS = (".zip", ".tif", ".tiff"), (".csv", ".tsv")
_ARRAYS = (".npy", ".npz", ".pt", ".pth", ".ckpt")


def archive_at(path: Path) -> Archive | None:
    """None for images in files, and for a .csv. Any other format is refused."""
    ending = path.suffix.lower()
    if path.is_dir() or ending in _IMAGES + _SHEETS:
        return None
    # Statistics and checkpoints are zip archives, and may be saved under any name.
    if ending in _ARRAYS or zipfile.is_zipfile(path):
        archive = Archive(path)
        if ending in _ARRAYS or archive.entries:
            return archive
    raise UserError(
        f"The format of {path} is not supported. Give a folder or a .zip of images, a TIFF, a .csv, "
        "or an .npy, .npz or .pt."
    )


def holds_rows(path: Path, reading: Reading) -> bool:
    archive = archive_at(path)
    return archive.holds_rows(archive.choose(reading)) if archive else _is_sheet(path)


def open_data(path: Path, reading: Reading, archive: Archive | None = None) -> Rows | ImageSet:
    """`archive` is `archive_at(path)`, if that is already open."""
    if archive := archive or archive_at(path):
        values = archive.read(archive.choose(reading))
        return Rows(values) if values.ndim == 2 else ArraySet(str(path), reading, values)
    if reading.array:
        raise UserError(
            f"--array{reading.side} does not apply to {path}, which has no arrays to choose from."
        )
    if _is_sheet(path):
        return sheets.read(path, reading.header)
    with blaming(path):
        return Folder(path, reading)


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in _SHEETS and not path.is_dir()
