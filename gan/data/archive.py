"""Images from an .npz file."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from gan.data.table import as_bytes
from gan.system.errors import UserError

_CHANNELS = (1, 3, 4)


def read_archive(path: Path) -> NDArray[np.uint8]:
    """Grey (N, H, W), or RGB or RGBA (N, H, W, C), from the array `images` or the only one that fits."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is not a complete .npz file. --data takes one, or a folder of images.")
    try:
        with NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            return as_bytes(_channels_last(_image_array(archive)))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot take images from {path}: {error}.") from error
    except MemoryError:
        raise UserError(
            f"{path} does not fit in memory. A folder of images would stream from disk."
        ) from None


def _image_array(archive: NpzFile) -> NDArray:
    if "images" in archive:
        return np.asarray(archive["images"])
    stacks, found = [], []
    for key in archive:
        try:
            array = np.asarray(archive[key])
        except ValueError:  # labels and file names are often saved as objects, which would need unpickling
            found.append(f"{key} (Python objects, not read)")
            continue
        found.append(f"{key} {array.shape}")
        if array.ndim in (3, 4):
            stacks.append(array)
    if len(stacks) != 1:
        held = ", ".join(found) or "none"
        raise ValueError(f"it needs one array of 3 or 4 dimensions, or one named 'images', and has {held}")
    return stacks[0]


def _channels_last(images: NDArray) -> NDArray:
    shape = images.shape
    if images.ndim == 4 and shape[-1] not in _CHANNELS and shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[-1] == 1:
        images = images[..., 0]
    # Sides of 4 or less are channels: one colour image, or rows of flattened ones.
    if images.shape[3:] not in ((), (3,), (4,)) or images.ndim < 3 or min(images.shape[1:3]) <= 4:
        raise ValueError(
            f"its shape {shape} is not N x H x W, N x H x W x C or N x C x H x W (C = 1, 3 or 4)"
        )
    if not len(images):
        raise ValueError("it holds no images")
    return images
