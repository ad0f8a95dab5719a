"""The images in a folder and its subfolders, in a .zip, or in one TIFF."""

import os
import threading
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from gan.data.levels import as_bytes, value_type
from gan.data.reading import Reading
from gan.data.sets import ImageSet, Pixels, Scales
from gan.data.table import fitted
from gan.system.console import note, progress, warn
from gan.system.errors import UserError

File = Path | zipfile.Path

_LARGE = 4_000_000  # pixels; such images are decoded one at a time
_MOST_NAMED = 20
_DRAFT_MARGIN = 4  # JPEG's quick reduction stops this far above the final size, and Lanczos does the rest
_ONE_PICTURE = ("MPO", "PSD")  # their other frames are previews, depth maps and layers
_SUBFILE_TYPE, _PREVIEW = 254, 1  # TIFF's tag, and its bit for a smaller copy of another page


class Folder(ImageSet):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(str(path), reading)
        Image.init()
        self._formats = [name for name in Image.OPEN if name != "EPS"]  # Ghostscript would run an EPS
        self._one_large_image = threading.Lock()
        self._skipped: dict[str, str] = {}
        self._pages: list[tuple[File, int]] = []
        is_zip = path.suffix.lower() == ".zip"
        files = list(_walk(path) if path.is_dir() else _members(path) if is_zip else [path])
        with progress("Checking files", len(files)) as report:
            for done, file in enumerate(files, start=1):
                with self._skipping(file), self._opened(file) as image:
                    self._pages.append((file, sum(map(self._survey, _pages(image)))))
                report(done, "")
        self.count = sum(pages for _, pages in self._pages)
        if not self.count:
            self._report(0)

    def _survey(self, page: Image.Image) -> int:
        if _is_wide(page):
            self._measure(_values(page))
        self.sizes.add(tuple(sorted(page.size)))
        return 1

    def _decoded(self, side: int | None, scales: Scales) -> Iterator[Pixels]:
        def start(file: File, pages: int) -> Iterable[Pixels]:
            """A stack of pages may not fit in memory, so it is left to be decoded as it is used."""
            images = self._decode(file, pages, side, scales)
            return list(images) if pages == 1 else images

        count, at_once = 0, 256 if side else 4
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for first in range(0, len(self._pages), at_once):
                for images in pool.map(lambda each: start(*each), self._pages[first : first + at_once]):
                    for image in images:
                        count += 1
                        yield image
        self._report(count)

    def _decode(self, file: File, pages: int, side: int | None, scales: Scales) -> Iterator[Pixels]:
        with self._skipping(file), self._opened(file) as image:
            large = image.width * image.height > _LARGE
            if large and side:
                image.draft(None, (_DRAFT_MARGIN * side,) * 2)
                large = image.width * image.height > _LARGE or "progressive" in image.info
            # The lock outlasts the decoded image. Stacks are decoded by one thread anyway, and take no lock.
            with self._one_large_image if large and pages == 1 else nullcontext(), closing(image):
                for page in _pages(image):
                    yield _fitted(page, side, scales)

    @contextmanager
    def _opened(self, file: File) -> Iterator[Image.Image]:
        if not file.is_file():
            raise ValueError("it is a broken link, or not a regular file")
        with file.open("rb") as stream:
            yield Image.open(stream, formats=self._formats)

    @contextmanager
    def _skipping(self, file: File) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # decoders report a damaged file with many kinds of error
            unknown = isinstance(error, UnidentifiedImageError)
            self._skipped[str(file)] = "it is not an image" if unknown else str(error) or repr(error)

    def _report(self, count: int) -> None:
        """Broken images are named first, ahead of captions and the like."""
        endings = Image.registered_extensions()
        names = sorted(self._skipped, key=lambda name: (Path(name).suffix.lower() not in endings, name))
        for name in names[:_MOST_NAMED]:
            warn(f"Skipping {name}: {self._skipped[name]}")
        if not count:
            raise UserError(f"There are no images in {self.name}, among {len(names):,} visible files.")
        note(f"Read {count:,} images; skipped {len(names):,} files.")


def _pages(image: Image.Image) -> Iterator[Image.Image]:
    for number, page in enumerate([image] if image.format in _ONE_PICTURE else ImageSequence.Iterator(image)):
        if not (number and getattr(page, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _PREVIEW):
            yield page


def _is_wide(page: Image.Image) -> bool:
    return page.mode in ("I", "F") or page.mode.startswith("I;16")


def _values(page: Image.Image) -> np.ndarray:
    """Pillow opens some unsigned 16-bit formats as 32-bit integers."""
    return np.asarray(page, np.uint16 if page.mode == "I" and page.format in ("PNG", "PPM") else None)


def _fitted(page: Image.Image, side: int | None, scales: Scales) -> Pixels:
    ImageOps.exif_transpose(page, in_place=True)
    if not _is_wide(page):
        return as_bytes(fitted(page, side), scales["uint8"])
    values = _values(page)  # Pillow's own conversion clips at 255 instead of scaling
    return fitted(Image.fromarray(as_bytes(values, scales[value_type(values.dtype)])), side)


def _members(path: Path) -> Iterator[File]:
    """In the order of the unpacked folder, so that both give the same run."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a complete .zip file")
    archive = zipfile.ZipFile(path)
    names = {name: PurePosixPath(name).parts for name in archive.namelist() if not name.endswith("/")}
    for name in sorted(names, key=lambda name: (names[name][:-1], names[name])):
        if not any(part.startswith(".") for part in names[name]):
            yield zipfile.Path(archive, name)


def _walk(folder: Path) -> Iterator[File]:
    """In a fixed order, following links once each, and leaving out hidden names and run folders."""
    seen = set()
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: warn(f"Skipping {error.filename}: {error.strerror}"), followlinks=True
    ):
        real = os.path.realpath(parent)
        # A run kept inside the data folder would otherwise feed on its own pictures.
        is_run = {"checkpoint.pt", "checkpoint-previous.pt"} & set(names) and "snapshots" in folders
        if real in seen or is_run:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
