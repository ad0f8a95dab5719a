"""Files of statistics: our .npz, which is pytorch-fid's with a few more arrays, and what other tools save."""

import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..atomic import replacing
from . import tally
from .tally import Tally

FORMAT_VERSION = 1
TALLY_ENTRIES = ("count", "origin", "offset", "scatter")
MEAN_WORDS = {"mu", "mean", "means", "m"}
COVARIANCE_WORDS = {"sigma", "cov", "covar", "covariance", "s"}
# What has the shape of a mean or of a covariance, and is neither.
OTHER_WORDS = {"corr", "correlation", "inv", "inverse", "precision", "root", "sqrt", "std", "sum", "var"}
OTHER_WORDS |= {"gram", "moment", "outer", "raw", "scatter", "sums", "total", "whitening", "zca"}
SHAPE_WORDS = {"mat", "matrix", "vec", "vector"}
# Names that say nothing. Other letters do: P is a precision, R a correlation and W a weight.
PLACEHOLDER = re.compile(r"(.*\.)?((arr_)?\d+|[abcABC])")
MOST_LISTED = 20
# NumPy 1 and 2 pickle an array under different names.
NUMPY_CORES = ("core", "_core")

FilePath = str | os.PathLike[str]


class Source(NamedTuple):
    """How the features were made, as far as that is known. The fields are arrays of the file."""

    extractor: str | None = None
    image_size: int | None = None  # the side of all the images; 0 if they were not squares of one size


class Found(NamedTuple):
    """What a file holds, not yet checked. `names` are those of the first three fields, for messages."""

    mean: Any
    covariance: Any
    rows: Any
    names: tuple[str, ...]
    source: Source


class UnclearPair(ValueError):
    """A file has no pair of a mean and a covariance, or several."""

    def __init__(self, path: FilePath, pairs: list[tuple[str, str]], keys: list[str]) -> None:
        super().__init__(path, pairs, keys)
        self.pairs, self.keys = pairs, listed(keys)
        self.trouble = f"{'several pairs' if pairs else 'no plain pair'} of a mean and a covariance"

    def __str__(self) -> str:
        example = self.pairs[0] if self.pairs else ("MEAN", "COVARIANCE")
        return f"{self.args[0]} has {self.trouble}. Choose with keys={example!r} among {self.keys}"


def write(path: FilePath, mean: Tensor, covariance: Tensor, rows: int | None, source: Source) -> None:
    arrays: dict[str, Any] = {"mu": mean.cpu().numpy(), "sigma": covariance.cpu().numpy()}
    arrays |= {key: value for key, value in (("count", rows), *source._asdict().items()) if value is not None}
    with replacing(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def read(path: FilePath, keys: Sequence[str] | None = None) -> Found:
    if keys is not None and (isinstance(keys, str) or len(keys) not in (2, 3)):
        raise ValueError(f"keys must name a mean, a covariance and perhaps a count, got {keys!r}")
    try:
        if is_from_torch(path):
            return _chosen(path, torch_entries(path), keys)
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _chosen(path, archive, keys)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz or .pt archive: {error}") from None
    except UnclearPair:
        raise
    except ValueError as error:
        raise unusable(path, error) from None


def torch_entries(path: FilePath) -> dict[str, Any]:
    """What a .pt holds, by dotted names."""
    return dict(_flattened("", _unpickled(path)))


def unusable(path: FilePath, cause: Exception) -> ValueError:
    return ValueError(f"{path} holds no usable statistics: {cause}")


def tally_of(count: Tensor, origin: Tensor, offset: Tensor, scatter: Tensor) -> Tally:
    """From the entries of a `state_dict`, whose memory it shares."""
    d = origin.numel()
    shapes = [tuple(t.shape) for t in (count, origin, offset, scatter)]
    if shapes != [(), (d,), (d,), (d, d)]:
        raise ValueError(f"their shapes must be (), (d,), (d,) and (d, d), got {shapes}")
    if not all(t.is_meta or t.isfinite().all() for t in (count, origin, offset, scatter)):
        raise ValueError("they hold NaN or infinite values")
    if (count == 0) != (d == 0):
        raise ValueError(f"they have {d} features and a count of {int(count)}")
    return Tally(None if count < 0 else int(count), origin, offset, scatter)


def is_from_torch(path: FilePath) -> bool:
    """`save` writes an .npz under any name, so the name decides only for torch's format from before zip."""
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            return Path(path).suffix.lower() in (".pt", ".pth", ".ckpt")
        archive = zipfile.ZipFile(file)
        if not any(name.endswith("/data.pkl") for name in archive.namelist()):
            return False
        damaged = archive.testzip()  # torch.load does not look at the checksums
        if damaged is not None:
            raise zipfile.BadZipFile(f"its part {damaged!r} is damaged")
        return True


def _unpickled(path: FilePath) -> Any:
    """Tensors, plain containers and NumPy's arrays of numbers, and nothing else."""
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    needed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    needed += [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in makers for core in NUMPY_CORES]
    already = torch.serialization.get_safe_globals()  # the context takes back all that it is given
    try:
        with torch.serialization.safe_globals([each for each in needed if each not in already]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it holds more than tensors and arrays, and unpickling that could run code"
        ) from None
    except (RuntimeError, KeyError, IndexError, OSError, UnicodeDecodeError) as error:
        raise zipfile.BadZipFile(str(error).partition("\n")[0]) from None


def _flattened(prefix: str, stored: Any) -> Iterator[tuple[str, Any]]:
    """The leaves by their dotted paths. The state of a `Moments` shows as its mean and covariance."""
    if isinstance(stored, nn.Module):
        stored = stored.state_dict()
    if isinstance(stored, list | tuple) and not all(isinstance(each, int | float) for each in stored):
        stored = dict(enumerate(stored))
    if not isinstance(stored, Mapping):
        yield prefix.removesuffix("."), stored
        return
    entries = {f"{prefix}{key}": value for key, value in stored.items()}
    for stem in [key.removesuffix("scatter") for key in entries if key.endswith("scatter")]:
        if all(isinstance(entries.get(stem + name), Tensor) for name in TALLY_ENTRIES):
            sums = tally_of(*(entries.pop(stem + name) for name in TALLY_ENTRIES))
            if sums.rows not in (0, 1):
                yield f"{stem}mean", sums.origin + sums.offset
                yield f"{stem}covariance", tally.covariance(sums)
                yield from [(f"{stem}count", sums.rows)] if sums.rows else []
    for key, value in entries.items():
        yield from _flattened(f"{key}.", value)


def _chosen(path: FilePath, entries: Mapping[str, Any], keys: Sequence[str] | None) -> Found:
    present = list(entries)
    version = np.asarray(entries["format_version"] if "format_version" in present else 0)
    if version.dtype.kind in "fiu" and (version > FORMAT_VERSION).any():
        raise ValueError(f"format version {version} needs a newer bures-ops")
    if keys is None:
        pairs = (
            [("mu", "sigma")] if {"mu", "sigma"} <= {*present} else _by_name(present) or _by_shape(entries)
        )
        if len(pairs) != 1:
            raise UnclearPair(path, pairs, present)
        keys = pairs[0]
    absent = [key for key in keys if key not in present]
    if absent:
        raise ValueError(f"it has no {absent[0]!r}, only {listed(present)}")
    rest = _without(keys[0], MEAN_WORDS) or ()
    counts = [*keys[2:], *(key for key in present if _without(key, {"count"}) == rest), None]
    extractor = np.asarray(entries["extractor"] if "extractor" in present else 0)
    size = np.asarray(entries["image_size"] if {"image_size", "format_version"} <= {*present} else "")
    return Found(
        entries[keys[0]],
        entries[keys[1]],
        None if counts[0] is None else entries[counts[0]],
        tuple(map(repr, (*keys[:2], counts[0]))),
        Source(
            str(extractor) if extractor.dtype.kind == "U" else None,
            int(size) if size.dtype.kind in "iu" and size.ndim == 0 else None,
        ),
    )


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]", key)]


def _without(key: str, kinds: set[str]) -> tuple[str, ...] | None:
    """The key's other words, if one of them is of this kind. The longest counts, as in `sigma_s`."""
    words = [word for word in _words(key) if word not in SHAPE_WORDS]
    matches = [word for word in words if word in kinds]
    if not matches:
        return None
    words.remove(max(matches, key=len))
    return tuple(words)


def _by_name(keys: list[str]) -> list[tuple[str, str]]:
    """Pairs whose names differ in one word alone, as `mu_ref` and `sigma_ref` do."""
    means = {key: rest for key in keys if (rest := _without(key, MEAN_WORDS)) is not None}
    covariances = {key: rest for key in keys if (rest := _without(key, COVARIANCE_WORDS)) is not None}
    pairs = [(m, c) for m, rest in means.items() for c, other in covariances.items() if rest == other]
    # A doubtful pair is never taken, but may be the one that is wanted.
    return pairs if any(OTHER_WORDS.isdisjoint(means[m]) for m, _ in pairs) else []


def _by_shape(entries: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Neighbours of fitting shapes, whose names say nothing, or only what the shapes do."""

    def may_be(key: str, kinds: set[str]) -> bool:
        return bool(PLACEHOLDER.fullmatch(key) or _without(key.rpartition(".")[2], kinds) == ())

    shapes = {}
    for key in entries:
        try:
            if not OTHER_WORDS.intersection(_words(key)):
                shapes[key] = tuple(getattr(entries[key], "shape", ()))
        except ValueError:  # an array of objects, which stays pickled
            continue
    return [
        (m, c)
        for c, square in shapes.items()
        if len(square) == 2 and square[0] == square[1] > 1 and may_be(c, COVARIANCE_WORDS)
        for m, shape in shapes.items()
        if shape in (square[:1], (1, square[0]), (square[0], 1)) and may_be(m, MEAN_WORDS)
        if m.rpartition(".")[0] == c.rpartition(".")[0]
    ]


def listed(keys: list[str]) -> str:
    more = f" and {len(keys) - MOST_LISTED:,} more" if len(keys) > MOST_LISTED else ""
    # In a large checkpoint, those that may be wanted come first.
    likely = sorted(keys, key=lambda key: not (MEAN_WORDS | COVARIANCE_WORDS).intersection(_words(key)))
    return f"{likely[:MOST_LISTED]}{more}"
