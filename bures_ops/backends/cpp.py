"""The C++ kernels of csrc/cpu, on torch's threads."""

import ctypes
import importlib
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..tolerances import Aim, Cutoff
from .cpp_plans import CppPlan, packed
from .operands import Batch, Factor, Polar, Preparation, Schedule
from .plans import Plan, Problem
from .reference import Backend

F64, CPU = torch.float64, torch.device("cpu")
# Up to this size, packing costs more than torch's whole product.
SHORT_SUM = 32
_PACKED: dict[int, tuple[Schedule, bytes]] = {}


def instruction_sets() -> list[str]:
    """The builds that this processor can run, widest first."""
    return [*importlib.import_module("bures_ops._cpu_portable").instruction_sets(), "portable"]


class CppBackend(Backend):
    name = "cpp"
    gains_by_float32 = True

    def __init__(self) -> None:
        self.instruction_set = os.environ.get("BURES_CPU_ISA", "")
        self.native: Any = None
        self.problem = ""
        try:
            usable = instruction_sets()
        except ImportError as error:
            self.problem = (
                f"the C++ kernels are missing from {Path(__file__).parents[1]} ({error}). Install "
                "with GCC or Clang at hand, and with `pip install -e .` to run from inside the checkout"
            )
            warnings.warn(f"bures_ops is slow on the CPU: {self.problem}", RuntimeWarning, stacklevel=2)
            return
        if self.instruction_set and self.instruction_set not in usable:
            raise ValueError(f"BURES_CPU_ISA must be one of {usable} here, got {self.instruction_set!r}")
        for name in [self.instruction_set] if self.instruction_set else usable:
            try:
                self.native, self.instruction_set = importlib.import_module(f"bures_ops._cpu_{name}"), name
                return
            except ImportError as error:  # an old compiler may lack the widest
                self.problem = f"the {name} kernels were not built ({error})"

    @property
    def is_threaded(self) -> bool:  # type: ignore[override]
        return bool(self.native.is_threaded())

    def decline(self, device: torch.device) -> str | None:
        if self.native is None:
            return self.problem
        return None if device == CPU else f"it needs CPU tensors, and these are on {device}"

    def describe(self) -> str:
        return f"C++ kernels, {self.instruction_set}"

    def own_plan(self, kernel: str, problem: Problem) -> Plan:
        return CppPlan(self, problem, in_lanes=kernel == "lanes")

    def matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        if a.shape[-1] <= SHORT_SUM and dtype is a.dtype is b.dtype is F64 and a.shape[-2] <= SHORT_SUM:
            return a @ b
        out = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=dtype)
        self.native.matmul(*_call(out), _tensor(a), _tensor(b), _tensor(out))
        return out

    def prepare(self, x: Tensor, y: Tensor, how_x: Preparation, how_y: Preparation) -> tuple[Batch, Batch]:
        batches = _new_batch(x, how_x), _new_batch(y, how_y)
        self.native.prepare(*_call(x), _batch(batches[0]), _batch(batches[1]))
        return batches

    def cross(self, x: Batch, y: Batch, dtype: torch.dtype) -> Tensor:
        out = x.values.new_empty(*x.norms.shape, y.values.shape[-2], dtype=dtype)
        self.native.cross(*_call(out), _batch(x), _batch(y), _tensor(out))
        return out

    def factor(self, x: Batch, y: Batch, cutoff: Cutoff) -> tuple[Factor, Factor]:
        factors = _new_factor(x.values), _new_factor(y.values)
        self.native.factor(*_call(x.values), _batch(x), _batch(y), cutoff, *map(_factor, factors))
        return factors

    def cholesky(self, a: Tensor, cutoff: Cutoff) -> Factor:
        out = _new_factor(a)
        self.native.cholesky(*_call(a), _tensor(a), cutoff, _factor(out))
        return out

    def checked_cholesky(self, a: Tensor, cutoff: Cutoff, lift: float, limit: float) -> Factor:
        out = _new_factor(a)
        self.native.checked_cholesky(*_call(a), _tensor(a), cutoff, lift, limit, _factor(out))
        return out

    def solve(self, factor: Factor, b: Tensor) -> Tensor:
        out = b.new_empty(*b.shape, dtype=F64)
        self.native.solve(*_call(b), _factor(factor), _tensor(b), out.data_ptr())
        return out

    def polar(self, m: Tensor, schedule: Schedule) -> Tensor:
        out = m.new_empty(*m.shape)
        self.native.polar(*_call(m), _tensor(m), _packed(schedule), _tensor(out))
        return out

    def sylvester(self, s: Tensor, g: Tensor, schedule: Schedule) -> Tensor:
        out = s.new_empty(*s.shape)
        self.native.sylvester(*_call(s), _tensor(s), _tensor(g), _packed(schedule), _tensor(out))
        return out

    def turn(self, m: Tensor, rank: Tensor, aim: Aim, keeps: bool) -> Polar:
        found, ranks = _new_polar(m, keeps), rank.long().expand(m.shape[:-2]).contiguous()
        outputs = _tensor(found.p), found.overlap.data_ptr()
        self.native.turn(*_call(m), _tensor(m), ranks.data_ptr(), packed(aim), *outputs)
        return found

    def meet(self, a: Factor, b: Factor, aim: Aim, keeps: bool) -> Polar:
        found = _new_polar(a.r, keeps)
        outputs = _tensor(found.p), found.overlap.data_ptr()
        self.native.meet(*_call(a.r), _factor(a), _factor(b), packed(aim), *outputs)
        return found

    def reduce(self, g: Tensor, least: float) -> tuple[Tensor, float]:
        """A float64 G in reduced form, and Tr G^(1/2), or NaN if G's eigenvalues span more than `least`."""
        reduced = g.new_empty(self.native.reduced_rows(len(g)), len(g))
        return reduced, self.native.reduce(torch.get_num_threads(), _tensor(g), least, reduced.data_ptr())

    def inverse_root(self, reduced: Tensor, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """G^(-1/2), or float64 rows times it, to the digits of `dtype`. G's trace must not have been NaN."""
        d = reduced.shape[1]
        out = reduced.new_empty(d if rows is None else len(rows), d)
        given = _tensor(reduced[:0] if rows is None else rows)
        self.native.inverse_root(
            torch.get_num_threads(), reduced.data_ptr(), dtype is F64, given, _tensor(out)
        )
        return out

    def accumulator(self, count: ctypes.c_double, *sums: Tensor) -> Callable[[Tensor], bool]:
        """What adds rows in place to the count, origin, offset and upper scatter of `Moments`.

        It gives False, with nothing changed, if they would not stay finite.
        """
        d, addresses = sums[0].numel(), [ctypes.addressof(count)]
        for t, size in zip(sums, (d, d, d * d), strict=True):
            if not (
                t.dtype is F64
                and t.is_cpu
                and t.is_contiguous()
                and t.untyped_storage().nbytes() >= t.nbytes == 8 * size
            ):
                raise ValueError(
                    f"these Moments are damaged: {t.dtype} of shape {tuple(t.shape)} for {d} features"
                )
            addresses.append(t.data_ptr())

        def add(rows: Tensor, _kept_alive: object = (count, sums)) -> bool:
            if rows.shape[1] != d:
                raise ValueError(f"rows of {rows.shape[1]} features cannot join sums of {d}")
            is_finite: bool = self.native.accumulate(torch.get_num_threads(), _tensor(rows), *addresses)
            return is_finite

        return add

    def kernel_gradients(
        self, x: Batch, y: Batch, p: Tensor, m: Tensor, upstream: Tensor, needs: Sequence[bool]
    ) -> list[Tensor]:
        call, sides, gradients = _call(p), (_batch(x), _batch(y)), []
        shared = _tensor(p), m.data_ptr(), upstream.data_ptr()
        for side in compress((0, 1), needs):
            gradients.append(torch.empty_like((x, y)[side].values))
            self.native.kernel_gradient(
                *call, sides[side], sides[1 - side], side, *shared, gradients[-1].data_ptr()
            )
        return gradients

    def feature_gradient(self, own: Batch, other: Batch, transport: Tensor, upstream: Tensor) -> Tensor:
        out = torch.empty_like(own.values)
        self.native.feature_gradient(
            *_call(out), _batch(own), _batch(other), _tensor(transport), upstream.data_ptr(), out.data_ptr()
        )
        return out


def _new_batch(values: Tensor, how: Preparation) -> Batch:
    *leading, n, d = values.shape
    new = values.new_empty
    return Batch(
        values, new(*leading, d, dtype=F64), new(*leading, n, dtype=F64), new(leading, dtype=F64), how
    )


def _new_factor(like: Tensor) -> Factor:
    *leading, _, d = like.shape
    return Factor(like.new_empty(*leading, d, d, dtype=F64), like.new_empty(*leading, d, dtype=torch.int32))


def _new_polar(like: Tensor, keeps: bool) -> Polar:
    leading = like.shape[:-2]
    p = like.new_empty(like.shape if keeps else (*leading, 0, 0), dtype=F64)
    return Polar(p, like.new_empty(leading, dtype=F64), is_iterated=False)


# The arguments as csrc/cpu/module.cpp parses them.


def _call(t: Tensor) -> tuple[int, int]:
    return torch.get_num_threads(), 1 if t.ndim == 2 else t.shape[:-2].numel()


def _tensor(t: Tensor) -> tuple[int, bool, bool, int, int]:
    shape = t.shape
    if t.is_contiguous():
        return t.data_ptr(), t.dtype is F64, False, shape[-2], shape[-1]
    if not t.mT.is_contiguous():
        raise RuntimeError(f"a primitive was handed strides {t.stride()} for shape {tuple(shape)}")
    return t.data_ptr(), t.dtype is F64, True, shape[-1], shape[-2]


def _batch(x: Batch) -> tuple[Any, ...]:
    values, mean, norms, trace, (center, eps, weight) = x
    return _tensor(values), mean.data_ptr(), norms.data_ptr(), trace.data_ptr(), center, eps or 0.0, weight


def _factor(factor: Factor) -> tuple[int, int, int]:
    return factor.r.data_ptr(), factor.pivots.data_ptr(), factor.r.shape[-1]


def _packed(schedule: Schedule) -> bytes:
    """Kept by identity, which is quicker than hashing the coefficients at every call."""
    known = _PACKED.get(id(schedule))
    if known is None:
        known = _PACKED[id(schedule)] = schedule, b"".join(struct.pack("3d", *step) for step in schedule)
    return known[1]
