"""The arrays of an .npy, .npz or .pt file, and the choice among them."""

import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from bures_ops.statistics import files
from gan.data.reading import Reading, blaming
from gan.system.console import note
from gan.system.errors import UserError, listed

# Ours, then those of Keras's and MedMNIST's files.
STANDARD_NAMES = ("images", "points", "features", "x_train", "train_images")
_CHANNELS = (1, 3, 4)


class Header(NamedTuple):
    shape: tuple[int, ...]


class Archive:
    """Opening reads only the headers, except of a .pt. A file's one unnamed array is called ''."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Any]
        with blaming(path), path.open("rb") as stream:
            if stream.peek().startswith(npy.MAGIC_PREFIX):
                self.entries = {"": _header(stream)}
            elif files.is_from_torch(path):
                self.entries = files.torch_entries(path)
            elif zipfile.is_zipfile(stream):
                archive = zipfile.ZipFile(stream)
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                self.entries = {name.removesuffix(".npy"): _header(archive.open(name)) for name in members}
            else:
                raise ValueError(f"it is not a complete {path.suffix} file")
        self.shapes = {
            name: tuple(each.shape) for name, each in self.entries.items() if hasattr(each, "shape")
        }

    def choose(self, reading: Reading) -> str:
        candidates = [name for name, shape in self.shapes.items() if len(shape) > 1]
        name = reading.array or files.plain_choice(candidates, STANDARD_NAMES)
        if name in candidates:
            return name
        trouble = f"no array '{name}' of images or points" if name else "no array of images or points"
        if candidates and not name:
            pair = ", or statistics as MEAN,COVARIANCE" * bool(reading.side)
            trouble = f"several arrays that would do, so choose one with --array{reading.side} NAME{pair}"
        held = listed([f"{name or 'one of shape'} {shape}" for name, shape in self.shapes.items()])
        raise UserError(f"{self.path} has {trouble}. It holds {held or 'no arrays'}.")

    def holds_rows(self, name: str) -> bool:
        """(N, k), or that with further axes of length 1, as a pooled feature map has."""
        return name != "images" and sum(size > 1 for size in self.shapes[name][1:]) <= 1

    def read(self, name: str) -> NDArray:
        """Rows (N, k), or images (N, H, W, 1, 3 or 4). An .npy stays on disk."""
        with blaming(self.path):
            values = self._values(name)
            if values.dtype.kind not in "buif":
                raise ValueError(f"its values are {values.dtype}, not real numbers")
            if not values.size:
                raise ValueError(f"its array of shape {values.shape} is empty")
            if name:
                note(f"Taking {name} {values.shape} from {self.path}.")
            return values.reshape(len(values), -1) if self.holds_rows(name) else _channels_last(values)

    def _values(self, name: str) -> NDArray:
        entry = self.entries[name]
        if isinstance(entry, Tensor):  # NumPy lacks torch's narrowest floats
            is_narrow = entry.is_floating_point() and entry.itemsize < 4
            return (entry.float() if is_narrow else entry).to_dense().numpy(force=True)
        if not isinstance(entry, Header):
            return np.asarray(entry)
        try:
            loaded = np.load(self.path, mmap_mode="r", allow_pickle=False)
            return np.asarray(loaded[name] if name else loaded)
        except MemoryError:
            raise ValueError(
                "it does not fit in memory. An .npy or a folder would stream from disk"
            ) from None


def _header(stream: IO[bytes]) -> Header:
    reader = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return Header(reader(stream)[0])


def _channels_last(values: NDArray) -> NDArray:
    shape = values.shape
    if len(shape) == 3:
        values = values[..., None]
    elif len(shape) == 4 and shape[3] not in _CHANNELS:
        values = values.transpose(0, 2, 3, 1)
    # Sides of 4 or less are channels: one colour image, or rows of flattened ones.
    if values.ndim != 4 or values.shape[3] not in _CHANNELS or min(values.shape[1:3]) <= 4:
        raise ValueError(
            f"its shape {shape} is not N x H x W, N x H x W x C or N x C x H x W (C = 1, 3 or 4)"
        )
    return values
