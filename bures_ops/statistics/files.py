"""Files of statistics: our .npz, which is pytorch-fid's with a few more arrays, and what other tools save."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..atomic import replacing
from . import tally
from .tally import Tally

FORMAT_VERSION = 1
TALLY_ENTRIES = ("count", "origin", "offset", "scatter")
MEANS, COVARIANCES = ("mu", "mean"), ("sigma", "cov", "covariance")
# What `np.savez(file, mu, sigma)` and `torch.save((mu, sigma), file)` call their two arrays.
UNNAMED = (["arr_0", "arr_1"], ["0", "1"])
MOST_LISTED = 20
# NumPy 1 and 2 pickle an array under different names.
NUMPY_CORES = ("core", "_core")

FilePath = str | os.PathLike[str]
Name = TypeVar("Name")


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
        self.pairs, self.keys = pairs, keys

    def __str__(self) -> str:
        example = self.pairs[0] if self.pairs else ("MEAN", "COVARIANCE")
        trouble = f"{'several pairs' if self.pairs else 'no plain pair'} of a mean and a covariance"
        return f"{self.args[0]} has {trouble}. Choose with keys={example!r} among {listed(self.keys)}"


def plain_choice(candidates: Sequence[Name], standard: Sequence[Name]) -> Name | None:
    """What to take from a file where the user names nothing: a standard name, else the only candidate."""
    only = candidates[0] if len(candidates) == 1 else None
    return next((name for name in standard if name in candidates), only)


def pairs_in(entries: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The names of each mean with its covariance. Only the shapes of unnamed entries are looked at."""
    names = list(entries)
    if names in UNNAMED:
        mean, covariance = (tuple(getattr(entries[name], "shape", ())) for name in names)
        return [(names[0], names[1])] if len(mean) == 1 and covariance == 2 * mean else []
    return [(name, other) for name in names for other in _partners(name, COVARIANCES) if other in entries]


def _partners(mean: str, words: Sequence[str]) -> list[str]:
    """The names that go with a mean's. Only mu takes a label, as in mu_ref: raw_mean and such hold sums."""
    name = mean.rpartition(".")[2]
    stem = mean.removesuffix(name)
    if name in MEANS:
        return [stem + word for word in words]
    return [stem + name.replace("mu", words[0], 1)] if "mu" in name else []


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
        pairs = pairs_in(entries)
        keys = plain_choice(pairs, [("mu", "sigma")])
        if keys is None:
            raise UnclearPair(path, pairs, present)
    absent = [key for key in keys if key not in present]
    if absent:
        raise ValueError(f"it has no {absent[0]!r}, only {listed(present)}")
    counts = [*keys[2:], *(key for key in _partners(keys[0], ["count"]) if key in present), None]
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


def listed(keys: list[str]) -> str:
    more = f" and {len(keys) - MOST_LISTED:,} more" if len(keys) > MOST_LISTED else ""
    # In a large checkpoint, those that may be wanted come first.
    likely = sorted(keys, key=lambda key: not any(word in key.lower() for word in MEANS + COVARIANCES))
    return f"{likely[:MOST_LISTED]}{more}"
