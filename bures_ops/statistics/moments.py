"""A streaming mean and covariance."""

import ctypes
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.cpp import CppBackend
from ..backends.operands import Factor, wide_dtype
from ..distributed import collective_device, gather_shapes
from ..ops import checks
from ..ops.compat import is_unobserved, outside_transforms
from ..selection.table import select
from . import files

# A batch is widened to float64 this many rows at a time.
CHUNK_ROWS = 4096
# An update in place cannot be interrupted, so it does at most this many multiplications.
CHUNK_WORK = 2**34


class _State(NamedTuple):
    """The mean is `origin + offset`. The origin is a row of the data, so a large offset costs no digits.

    The tensors are contiguous, and belong to one `Moments` alone, which may write them.
    """

    rows: int | None
    origin: Tensor
    offset: Tensor
    # The sum of centred outer products, in its upper triangle. Without a count, the whole covariance itself.
    scatter: Tensor


class Moments:
    """The mean and unbiased covariance of all rows seen, in float64 and in O(d^2) memory.

    The statistics live on the device of the first batch and carry no gradient. `frechet_distance` takes
    them in place of either batch.
    """

    def __init__(self) -> None:
        self._state: _State | None = None
        self._factored: dict[tuple[torch.dtype, torch.device], tuple[Tensor, Factor]] = {}

    @property
    def count(self) -> int | None:
        """The number of rows seen; None for statistics from a file that holds no count."""
        return 0 if self._state is None else self._state.rows

    @property
    def features(self) -> int:
        return self._filled().origin.shape[0]

    @property
    def mean(self) -> Tensor:
        """Shape (d,)."""
        state = self._filled()
        return state.origin + state.offset

    @property
    def covariance(self) -> Tensor:
        """Shape (d, d), divided by count - 1."""
        state = self._filled()
        if state.rows == 1:
            raise ValueError("these Moments hold one row, and a covariance needs at least two")
        if state.rows is None:
            return state.scatter.clone()
        upper = state.scatter.triu().div_(state.rows - 1)
        return upper + upper.triu(1).mT

    def update(self, batch: Tensor) -> "Moments":
        """Add rows of shape (n, d) and return self. A batch that is refused changes nothing."""
        if not isinstance(batch, Tensor):
            raise TypeError(f"batch must be a tensor, got {type(batch).__name__}")
        if batch.dim() != 2 or batch.shape[1] == 0:
            raise ValueError(f"batch must have shape (rows, features), got {tuple(batch.shape)}")
        state, (n, d) = self._counted("update"), batch.shape
        if n == 0:
            return self
        if state is not None:
            _check_width(state, d, "batch")
        if batch.is_cpu and is_unobserved([batch]) and (state is None or state.scatter.is_cpu):
            backend = select("auto", batch.device)
            if isinstance(backend, CppBackend):
                return self._add_in_place(backend, batch)
        for chunk in batch.detach().split(CHUNK_ROWS):
            state = _merged(state, _summary(checks.computable("batch", chunk)), "batch")
        assert state is not None
        if not state.offset.isfinite().all() & state.scatter.diagonal().isfinite().all():
            raise ValueError(_NOT_FINITE)
        return self._become(state)

    def _add_in_place(self, backend: CppBackend, batch: Tensor) -> "Moments":
        state, (n, d) = self._state, batch.shape
        most = max(1, min(CHUNK_ROWS, CHUNK_WORK // d**2))
        if n > most:  # in a copy, so that a refusal or Ctrl-C between two chunks changes nothing
            grown = Moments()._become(_copied(state))
            for chunk in batch.detach().split(most):
                grown._add_in_place(backend, chunk)
            return self._become(grown._state)
        (rows,) = checks.dense("update", ["batch"], [checks.computable("batch", batch)])
        if state is None:
            state = _State(
                0, *(torch.zeros(shape, dtype=torch.float64, device="cpu") for shape in (d, d, (d, d)))
            )
        # The kernel counts too, since Ctrl-C may strike between its end and the next line.
        count = ctypes.c_double(state.rows or 0)
        try:
            if not backend.accumulate(rows, count, *state[1:]):
                raise ValueError(_NOT_FINITE)
        finally:
            if count.value != state.rows:
                self._become(_State(int(count.value), *state[1:]))
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add the rows that `other` has seen, and return self."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be Moments, got {type(other).__name__}")
        state, addition = self._counted("merge"), other._counted("merge")
        return (
            self
            if addition is None
            else self._become(_merged(state, addition, "other") if state else _copied(addition))
        )

    def all_reduce(self, process_group: "dist.ProcessGroup | None" = None) -> "Moments":
        """Become the statistics of all ranks' rows, and return self. Every rank calls this, once."""
        state = self._state
        device = collective_device(process_group)
        mine = (0, 0) if state is None else (-1 if state.rows is None else state.rows, self.features)
        shapes = gather_shapes(mine, device, process_group)
        if any(count < 0 for count, _ in shapes):
            raise ValueError(_NO_COUNT.format(action="all_reduce"))
        widths = sorted({d for count, d in shapes if count})
        if len(widths) > 1:
            raise ValueError(f"the ranks' Moments differ in their number of features: {widths}")
        total = None
        for rank, (count, d) in enumerate(shapes):  # one rank at a time: flat memory, the same bits on all
            if count == 0:
                continue
            if state is not None and rank == dist.get_rank(process_group):
                packed = torch.vstack(state[1:]).to(device)
            else:
                packed = torch.empty(d + 2, d, dtype=torch.float64, device=device)
            dist.broadcast(packed, group=process_group, group_src=rank)
            packed = packed if state is None else packed.to(state.origin.device)
            total = _merged(total, _State(count, packed[0], packed[1], packed[2:]), "a rank")
        return self._become(total)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz that pytorch-fid reads too. The file is replaced whole or not at all."""
        files.write(path, files.Statistics(self.mean, self.covariance, self.count))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Moments":
        """Read a file from `save` or from pytorch-fid. The latter hold no count, so they cannot grow."""
        mean, covariance, count = files.read(path)
        scatter = covariance if count is None else covariance * (count - 1)
        return cls()._become(_State(count, mean.contiguous(), torch.zeros_like(mean), scatter.contiguous()))

    def factored(
        self, dtype: torch.dtype, device: torch.device, backend: str = "auto"
    ) -> tuple[Tensor, Factor]:
        """The mean and a `dtype` R with R^T R = covariance, on `device`. Kept until the statistics change."""
        key = (dtype, device)
        if key not in self._factored:
            with outside_transforms() as fit_to_keep:
                wide = wide_dtype(device)
                r, pivots = torch.ops.bures._factor.default(self.covariance.to(wide).to(device), backend)
                found = self.mean.to(wide).to(device), Factor(r.to(dtype), pivots)
            if not fit_to_keep:
                return found
            self._factored[key] = found
        mean, (r, pivots) = self._factored[key]
        if not torch.compiler.is_compiling() and r.is_inference():  # made by a graph run in inference mode
            with outside_transforms():
                self._factored[key] = mean.clone(), Factor(r.clone(), pivots.clone())
        return self._factored[key]

    def __getstate__(self) -> dict[str, object]:
        return {"_state": _copied(self._state), "_factored": {}}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._become(_copied(stored["_state"]))

    def _become(self, state: _State | None) -> "Moments":
        self._state, self._factored = state, {}
        return self

    def _filled(self) -> _State:
        if self._state is None:
            raise ValueError("these Moments are empty: call update(batch) first")
        return self._state

    def _counted(self, action: str) -> _State | None:
        if self.count is None:
            raise ValueError(_NO_COUNT.format(action=action))
        return self._state


_NO_COUNT = "cannot {action}: these statistics were loaded from a file that holds no sample count"
_NOT_FINITE = "batch holds NaN or infinite values, or values whose squares overflow"


def _copied(state: _State | None) -> _State | None:
    if state is None:
        return None
    return _State(state.rows, *(t.clone(memory_format=torch.contiguous_format) for t in state[1:]))


def _check_width(state: _State, d: int, name: str) -> None:
    if state.origin.shape[0] != d:
        raise ValueError(f"{name} has {d} features, but these Moments have {len(state.origin)}")


def _summary(rows: Tensor) -> _State:
    if wide_dtype(rows.device) != torch.float64:
        rows = rows.cpu()
    origin = rows[0].to(torch.float64, copy=True)
    shifted = rows - origin
    offset = shifted.mean(0)
    shifted -= offset
    return _State(len(rows), origin, offset, shifted.mT @ shifted)


def _merged(a: _State | None, b: _State, name: str) -> _State:
    """The pairwise update of Chan, Golub and LeVeque. Neither state is written."""
    if a is None:
        return b
    _check_width(a, len(b.origin), name)
    assert a.rows is not None
    assert b.rows is not None
    origin, offset, scatter = (t.to(a.origin.device) for t in (b.origin, b.offset, b.scatter))
    count = a.rows + b.rows
    gap = (origin - a.origin) + (offset - a.offset)
    scatter = (a.scatter + scatter).addr_(gap, gap, alpha=a.rows * b.rows / count)
    return _State(count, a.origin, a.offset + gap * (b.rows / count), scatter)
