"""Each family of kernels is tried when a call first needs it, and one that fails costs only itself."""

import warnings

import pytest
import torch

from bures_ops.backends.cupy import CupyBackend
from bures_ops.backends.reference import Backend
from bures_ops.backends.schedule import polar_schedule
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import dry_run
from bures_ops.kernels.common.tuning import H100
from bures_ops.selection import first_use, trial
from bures_ops.selection.checked import Checked
from bures_ops.selection.first_use import FirstUse

from . import edges
from .ahead_of_time import recording, run_distance, run_every_operator, variants
from .interpreter import tf32
from .test_edges import check

CPU, META = torch.device("cpu"), torch.device("meta")
F32, F64 = torch.float32, torch.float64


class Faulty(Backend):
    """Its `polar` has one kernel per dtype, and `fault` spoils the one for float32."""

    def __init__(self, name, fault):
        self.name, self.fault, self.calls = name, fault, []

    def polar(self, m, schedule):
        if (dry := dry_run.current()) is not None:
            return dry.note(m.dtype, 1)
        self.calls.append(tuple(m.shape))
        p = super().polar(m, schedule)
        return self.fault(p) if m.dtype == F32 else p


def raising(error):
    def fault(_):
        raise error

    return fault


def checked(*backends, may_fall_back=True, device=CPU):
    return Checked([FirstUse(backend, device) for backend in backends], Backend() if may_fall_back else None)


def polar(backend, dtype=F32, size=50):
    """Checks the result, and returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = backend.polar(3 * torch.eye(size, dtype=dtype), polar_schedule(dtype, size))
    torch.testing.assert_close(found, torch.eye(size, dtype=dtype))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda p: torch.from_numpy(tf32(p.numpy())), "is off by"),
        (lambda p: p * torch.nan, "is off by nan"),
        (raising(RuntimeError("ptxas fatal\n" + "a long log " * 500)), "ptxas fatal a long"),
    ],
    ids=["rounded to TF32", "unwritten", "uncompilable"],
)
def test_a_family_that_fails_costs_only_itself_and_one_warning(fault, cause):
    faulty = Faulty("faulty", fault)
    backend = checked(faulty)
    (message,) = [*polar(backend), *polar(backend), *polar(backend, size=60)]
    assert cause in message
    assert "takes 'torch'" in message
    assert len(message) < 650
    assert polar(backend, F64) == []
    assert faulty.calls == [(22, 22), (22, 22), (50, 50)]  # two trials, and the float64 call
    with pytest.raises(RuntimeError, match=f"first-use check.*{cause}"):
        polar(checked(faulty, may_fall_back=False))


def test_the_next_backend_takes_a_family_that_fails():
    sound = Faulty("second", lambda p: p)
    (message,) = polar(checked(Faulty("first", lambda p: -p), sound))
    assert "takes 'second'" in message
    assert sound.calls[-1] == (50, 50)


def test_a_capture_puts_the_trial_off(monkeypatch):
    sound = Faulty("sound", lambda p: p)
    backend = checked(sound)
    polar(backend, F64)
    monkeypatch.setattr(first_use, "is_capturing", lambda _: True)
    assert polar(backend) + polar(backend, F64, size=7) == []
    assert sound.calls[2:] == [(7, 7)]
    with pytest.raises(RuntimeError, match="before capturing a graph"):
        polar(checked(sound, may_fall_back=False))
    monkeypatch.setattr(first_use, "is_capturing", lambda _: False)
    polar(backend)
    assert sound.calls[3:] == [(22, 22), (50, 50)]


def test_a_full_card_condemns_no_family():
    faulty = Faulty("faulty", raising(torch.OutOfMemoryError()))
    backend = checked(faulty)
    with pytest.raises(torch.OutOfMemoryError):
        polar(backend)
    faulty.fault = lambda p: p
    assert polar(backend) == []
    assert faulty.calls[-1] == (50, 50)


def test_a_trial_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    polar(checked(Faulty("sound", lambda p: p)))
    assert torch.equal(torch.get_rng_state(), before)


def test_every_primitive_that_has_kernels_has_a_trial():
    overridden = {*vars(TritonBackend), *vars(CupyBackend)} & {n for n in vars(Backend) if n[0] != "_"}
    assert overridden - {"name", "decline", "obstacle", "describe", "own_plan"} == set(trial.PROBLEMS)


def builds_tried(monkeypatch, run):
    """Those that the trials launch, and those that the calls themselves do."""
    tried = set()

    def note(backend, primitive, arguments, device):
        tried.update(
            trial.family(backend, primitive, trial._smallest(backend, primitive, arguments, META), META)
        )

    monkeypatch.setattr(trial, "run", note)
    with recording(H100) as launched:
        run(checked(TritonBackend(), device=META))
    return tried, set(launched)


@pytest.mark.slow
def test_every_build_is_tried(monkeypatch):
    tried, launched = builds_tried(monkeypatch, run_every_operator)
    assert tried >= launched
    assert {variant.kernel for variant in launched} == {
        variant.kernel for variant in variants(H100, run_every_operator)
    }


@pytest.mark.parametrize(("n", "d", "expression"), [(256, 4096, "kernel"), (50_000, 64, "feature")])
def test_a_call_waits_only_for_its_own_builds(monkeypatch, n, d, expression):
    tried, launched = builds_tried(monkeypatch, lambda backend: run_distance(backend, n, d, expression, F32))
    assert tried == launched


def test_an_input_off_a_16_byte_boundary_is_tried_as_such():
    x = torch.empty(1 + 40 * 64, device=META)[1:].view(40, 64)
    smaller = trial._smallest(TritonBackend(), "prepare", (x, x, trial.HOW, trial.HOW), META)
    assert [t.data_ptr() % 16 for t in smaller[:2]] == [4, 4]


TRIED = [
    edges.loss(1, 2, 1, "kernel"),
    edges.loss(3, 130, 300, "kernel", needs=edges.Y_ONLY),
    edges.loss(32, 33, 257, "kernel", F64),
    edges.loss(2, 3, 5, "feature"),
    edges.loss(40, 36, 35, "feature", entries=2),
    edges.product(33, 32, 64, (True, False)),
    edges.factor_and_solve(17, 9, F32),
    edges.checked(33, F32),
    edges.sylvester(17, F32),
    edges.sylvester(33, F64),
]


@pytest.mark.slow
def test_the_kernels_pass_their_trials_with_room_to_spare(gpu_backend, monkeypatch):
    monkeypatch.setattr(trial, "TOLERANCE", {dtype: bound / 4 for dtype, bound in trial.TOLERANCE.items()})
    primitives, run = set(), trial.run
    monkeypatch.setattr(trial, "run", lambda *given: primitives.add(given[1]) or run(*given))
    backend, device = (
        checked(gpu_backend.backend, may_fall_back=False, device=gpu_backend.device),
        gpu_backend.device,
    )
    for edge in TRIED:
        edge.compute(backend, *(t.to(device) for t in edge.inputs()))
    check(TRIED[1], backend, device)
    assert primitives >= set(trial.PROBLEMS) - {"cholesky", "checked_cholesky"}
    assert primitives & {"cholesky", "checked_cholesky"}
