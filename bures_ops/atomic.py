"""Writing a file so that a crash or a full disk never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes an OSError name `path`. That of a failed write names no file at all."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(path: str | os.PathLike[str], keep_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path`, or of what it links to, once all is on disk.

    The file that was there moves to `keep_as`, if that is given.
    """
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    with naming(Path(path)):
        try:
            with partial.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if keep_as is not None and target.exists():
                target.replace(keep_as)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
