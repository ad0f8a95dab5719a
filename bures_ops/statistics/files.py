"""The .npz format of `Moments`: pytorch-fid's `mu` and `sigma`, plus `count` and `format_version`."""

import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

FORMAT_VERSION = 1
KEYS = ("mu", "sigma", "count", "format_version")


class Statistics(NamedTuple):
    mean: Tensor
    covariance: Tensor
    rows: int | None


def write(path: str | os.PathLike[str], statistics: Statistics) -> None:
    arrays: dict[str, Any] = {
        "mu": statistics.mean.cpu().numpy(),
        "sigma": statistics.covariance.cpu().numpy(),
    }
    if statistics.rows is not None:
        arrays["count"] = statistics.rows
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, format_version=FORMAT_VERSION, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Statistics:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            present = archive.files
            arrays = {key: np.asarray(archive[key]) for key in KEYS if key in present}
        return _validated(arrays, present)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz archive: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} holds no usable statistics: {error}") from None


def _validated(arrays: dict[str, np.ndarray], present: list[str]) -> Statistics:
    for key, array in arrays.items():
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise ValueError(f"{key!r} must hold finite real numbers (its dtype is {array.dtype})")
    if "format_version" in arrays and arrays["format_version"].item() > FORMAT_VERSION:
        raise ValueError(f"format version {arrays['format_version'].item()} needs a newer bures-ops")
    if "mu" not in arrays or "sigma" not in arrays:
        raise ValueError(f"it needs the arrays 'mu' and 'sigma', and has {present}")
    # np.cov of one feature is a scalar, and a mean taken with keepdims is a row.
    mu, sigma = np.atleast_1d(arrays["mu"].squeeze()), np.atleast_2d(arrays["sigma"])
    if mu.ndim != 1 or mu.size == 0 or sigma.shape != (mu.size, mu.size):
        raise ValueError(f"'mu' must have shape (d,) and 'sigma' (d, d), got {mu.shape} and {sigma.shape}")
    count = arrays["count"].item() if "count" in arrays else None
    if count is not None and (count < 2 or count != int(count)):
        raise ValueError(f"'count' must be a whole number of at least 2, got {count}")
    mean, covariance = (torch.from_numpy(array.astype(np.float64, order="C")) for array in (mu, sigma))
    return Statistics(mean, covariance, None if count is None else int(count))
