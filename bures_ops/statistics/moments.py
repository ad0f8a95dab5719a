"""A streaming mean and covariance."""

import ctypes
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.cpp import CPU, CppBackend
from ..backends.operands import Factor
from ..distributed import has_ranks
from ..linalg.symmetric import symmetric_part
from ..ops import checks, compat
from ..selection.table import select
from . import arrays, files, tally
from .stored import Conversion, Stored, destination, float64_home
from .tally import NO_COUNT, Tally

# A batch is widened to float64 this many rows at a time.
CHUNK_ROWS = 4096
# An update in place cannot be interrupted, so it does at most this many multiplications.
CHUNK_WORK = 2**34
NOT_FINITE = "batch holds NaN or infinite values, or values whose squares overflow"
# Stored pickles hold this name.
_State = Tally


class _Contents:
    """What a `Moments` holds. A module's own attributes are slow to set, and `torch.export` forbids it."""

    def __init__(self, sums: Tally) -> None:
        self.source = files.Source()
        self.become(sums)

    def become(self, sums: Tally) -> None:
        self.derived: dict[Hashable, Sequence[Tensor]] = {}
        # The kernel that writes these sums in place, and its own count of rows.
        self.adder: tuple[Callable[[Tensor], bool], ctypes.c_double] | None = None
        self.tally = sums


class Moments(Stored):
    """The mean and unbiased covariance of all rows seen, in float64 and in O(d^2) memory.

    The statistics live on the device of the first batch, or where `to` has put them, and carry no gradient.
    `frechet_distance` takes them in place of either batch. As part of a module they are in its `state_dict`,
    stay float64 when it is cast, and remain each rank's own under DDP.
    """

    ENTRIES = files.TALLY_ENTRIES

    def __init__(self) -> None:
        super().__init__()
        self._held = _Contents(tally.zeros(0, CPU))

    @classmethod
    def from_statistics(
        cls, mean: arrays.Numbers, covariance: arrays.Numbers, count: int | None = None
    ) -> "Moments":
        """Copies of a mean (d,) and an unbiased covariance (d, d). Without a count they cannot grow."""
        return cls.holding(_checked(("mean", "covariance", "count"), mean, covariance, count))

    @classmethod
    def load(cls, path: str | os.PathLike[str], keys: Sequence[str] | None = None) -> "Moments":
        """Read an .npz or a .pt. Code in a file is never run.

        Args:
            path: A file from `save`, or any whose mean and covariance are plain from their names or shapes.
            keys: The names of the mean and the covariance, and perhaps of the count, where they are not.
        """
        found = files.read(path, keys)
        try:
            moments = cls.holding(_checked(found.names, found.mean, found.covariance, found.rows))
        except (TypeError, ValueError) as error:
            raise files.unusable(path, error) from None
        moments._held.source = found.source
        return moments

    @classmethod
    def holding(cls, sums: Tally) -> "Moments":
        """For this package's own use: the result owns `sums`, and may write them."""
        moments = cls()
        moments._held.become(sums)
        return moments

    @property
    def tally(self) -> Tally:
        """For this package's own use: the sums themselves, which the next update may write."""
        return self._held.tally

    @property
    def count(self) -> int | None:
        """The number of rows seen; None for statistics that came without a count."""
        return self._held.tally.rows

    @property
    def features(self) -> int:
        return self._filled().origin.shape[0]

    @property
    def mean(self) -> Tensor:
        """Shape (d,)."""
        sums = self._filled()
        return sums.origin + sums.offset

    @property
    def covariance(self) -> Tensor:
        """Shape (d, d), divided by count - 1."""
        if self.count == 1:
            raise ValueError("these Moments hold one row, and a covariance needs at least two")
        return tally.covariance(self._filled())

    def update(self, batch: arrays.Array) -> "Moments":
        """Add rows of shape (n, d) and return self. A batch that is refused changes nothing."""
        if torch.compiler.is_dynamo_compiling():  # the sums must not lie in a graph's memory
            return _update_uncompiled(self, batch)
        held = self._held
        batch = arrays.as_rows("batch", batch, held.tally.origin.shape[0])
        shape = batch.shape
        if held.tally.rows is None:
            raise ValueError(NO_COUNT.format(action="update"))
        if shape[0] == 0:
            return self
        tally.check_width(held.tally, shape[1], "batch")
        most = max(1, min(CHUNK_ROWS, CHUNK_WORK // shape[1] ** 2))
        if shape[0] <= most:
            _add(held, arrays.as_tensor("batch", batch))
            return self
        # In a copy, so that a refusal or Ctrl-C between two chunks changes nothing.
        grown = _Contents(tally.copied(held.tally))
        for start in range(0, shape[0], most):
            _add(grown, arrays.as_tensor("batch", batch[start : start + most]))
        held.become(grown.tally)
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add the rows that `other` has seen, and return self."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, got {type(other).__name__}")
        self._held.become(tally.merged(self.tally, other.tally, "other"))
        return self

    def all_reduce(self, process_group: "dist.ProcessGroup | None" = None) -> "Moments":
        """Become the statistics of all ranks' rows, and return self. Every rank calls this, once."""
        if has_ranks():
            self._held.become(tally.all_reduced(self.tally, process_group))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz that pytorch-fid reads too. The file is replaced whole or not at all."""
        files.write(path, self.mean, self.covariance, self.count, self._held.source)

    def factored(self, device: torch.device, backend: str = "auto") -> Factor:
        """The R with R^T R = covariance, on `device`. It is kept until the statistics change."""

        def factor() -> Sequence[Tensor]:
            found: Sequence[Tensor] = torch.ops.bures._factor.default(self.covariance.to(device), backend)
            return found

        return Factor(*self.derived(("factor", device), factor))

    def derived(self, key: Hashable, make: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """For this package's own use: what `make` gives, kept until the statistics change."""
        known = self._held.derived
        if key not in known:
            with compat.outside_transforms() as fit_to_keep:
                made = make()
            if not fit_to_keep:
                return made
            if torch.compiler.is_dynamo_compiling():
                made = torch.ops.bures._kept.default(list(made))
            known[key] = made
        return known[key]

    def extra_repr(self) -> str:
        return "count=0" if self.count == 0 else f"count={self.count}, features={self.features}"

    def __getstate__(self) -> dict[str, Any]:
        return dict(zip(self.ENTRIES, self._entries(), strict=True))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        Moments.__init__(self)
        if "_state" not in stored:
            self._restore(*(stored[name] for name in self.ENTRIES))
        elif stored["_state"] is not None:
            self._held.become(tally.copied(stored["_state"]))

    def _entries(self) -> tuple[Tensor, ...]:
        rows, origin, offset, scatter = self.tally
        count = torch.tensor(-1 if rows is None else rows, device=CPU)
        return count, origin.clone(), offset.clone(), scatter.triu()

    def _restore(self, *entries: Tensor) -> None:
        sums = files.tally_of(*entries)
        self._held.become(tally.copied(sums, float64_home(tally.first_device(self.tally, sums.origin))))
        self._held.source = files.Source()

    def _may_be_absent(self, metadata: Mapping[str, Any]) -> bool:
        """A checkpoint that was written while `Moments` was no module knows nothing of it."""
        return "version" not in metadata

    def _move(self, convert: Conversion) -> None:
        device = self.tally.origin.device
        home = float64_home(destination(convert, device))
        if home != device:
            self._held.become(
                tally.zeros(0, home) if device.type == "meta" else tally.copied(self.tally, home)
            )

    def _filled(self) -> Tally:
        if self.count == 0:
            raise ValueError("these Moments are empty: call update(batch) first")
        return self._held.tally


_update_uncompiled = compat.not_compiled(Moments.update)
torch.serialization.add_safe_globals(
    [
        Moments,
        (Moments, "bures_ops.moments.Moments"),
        (Tally, "bures_ops.moments._State"),
        (Tally, f"{__name__}._State"),
    ]
)


def _checked(names: Sequence[str], mean: arrays.Numbers, covariance: arrays.Numbers, count: Any) -> Tally:
    mu, sigma = arrays.mean_and_covariance((names[0], names[1]), mean, covariance)
    arrays.require_covariance(names[1], sigma)
    scatter = symmetric_part(sigma)
    if count is not None:
        number = arrays.as_tensor(names[2], count if isinstance(count, Tensor) else np.asarray(count))
        if number.numel() != 1 or not (2 <= number.item() < 2**53 and number.item() % 1 == 0):
            raise ValueError(f"{names[2]} must be a whole number of at least 2, got {count}")
        count = int(number.item())
        scatter *= count - 1
    return Tally(count, mu.clone(memory_format=torch.contiguous_format), mu.new_zeros(len(mu)), scatter)


@functools.cache
def _native() -> CppBackend | None:
    backend = select("auto", CPU)
    return backend if isinstance(backend, CppBackend) else None


def _add(held: _Contents, rows: Tensor) -> None:
    backend = _native() if rows.is_cpu and held.tally.origin.is_cpu else None
    if backend is not None and compat.is_unobserved([rows]):
        return _add_in_place(backend, held, rows)
    device = float64_home(tally.first_device(held.tally, rows))
    sums = tally.added(held.tally, rows.detach().to(device))
    if not (sums.offset + sums.scatter.diagonal()).isfinite().all():
        raise ValueError(NOT_FINITE)
    held.become(sums)


def _add_in_place(backend: CppBackend, held: _Contents, rows: Tensor) -> None:
    (rows,) = checks.dense("update", ("batch",), (rows,))
    before, origin, offset, scatter = held.tally if held.tally.rows else tally.zeros(rows.shape[1], CPU)
    if held.adder is None:
        # The kernel counts too, since Ctrl-C may strike between its end and the next line.
        count = ctypes.c_double(before or 0)
        add = backend.accumulator(count, origin, offset, scatter)
    else:
        add, count = held.adder
    try:
        if not add(rows):
            raise ValueError(NOT_FINITE)
    finally:
        if count.value != before:
            held.derived, held.tally = {}, Tally(int(count.value), origin, offset, scatter)
            held.adder = add, count
