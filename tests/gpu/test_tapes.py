"""From its third time on, a call on a card is replayed from a tape, and gives the same bits."""

import ctypes
import functools
from unittest import mock

import pytest
import torch

import bures_ops
from bures_ops.backends.operands import Preparation
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import launch, tape, tuning
from bures_ops.kernels.common.trees import mapped
from bures_ops.selection import checked, table, trial
from bures_ops.selection.first_use import FirstUse

from ..subject import gradients
from . import edges
from .ahead_of_time import recording
from .memory_checker import checking_memory

RUN_TRIAL = trial.run


def at_addresses(outlines, addresses):
    if isinstance(outlines, tuple):
        parts = [at_addresses(*pair) for pair in zip(outlines, addresses, strict=True)]
        return getattr(outlines, "_make", tuple)(parts)
    if not isinstance(outlines, torch.Tensor):
        return addresses
    if not outlines.numel():
        return torch.empty_like(outlines, device="cpu")
    memory = (ctypes.c_char * outlines.nbytes).from_address(addresses)
    return torch.frombuffer(memory, dtype=outlines.dtype).as_strided(outlines.shape, outlines.stride())


@pytest.fixture
def taping(gpu_backend, monkeypatch):
    """A backend as a card gets it. The interpreter is handed tensors made from a tape's addresses."""
    backend, device = gpu_backend

    def bound(asked, device):
        def start(programs, _y, _z, _stream, *addresses):
            arguments = at_addresses(asked.arguments, addresses)
            launch.launcher(asked.build, device, arguments)(programs, *arguments)

        return tape.Bound(start)

    if launch.INTERPRETED:
        monkeypatch.setattr(launch, "bound", bound)
        monkeypatch.setattr(launch, "current_stream", lambda: lambda _: 0)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    else:
        device = torch.device("cuda", torch.cuda.current_device())
    monkeypatch.setattr(trial, "run", lambda *_: None)
    return checked.Checked([FirstUse(backend, device)], None), backend, device


@pytest.mark.parametrize(
    "edge",
    [
        edges.loss(40, 36, 300, "kernel", needs=edges.Y_ONLY),
        edges.loss(20, 17, 5, "feature", entries=2),
        pytest.param(edges.loss(3, 130, 8, "kernel"), marks=pytest.mark.slow),
        edges.product(33, 32, 64, (True, False)),
        edges.factor_and_solve(17, 9, edges.F32),
    ],
    ids=lambda edge: edge.name,
)
def test_a_replay_gives_the_same_bits_on_new_inputs(taping, monkeypatch, edge):
    quick, plain, device = taping
    inputs = [t.to(device) for t in edge.inputs()]
    for _ in range(2):
        edge.compute(quick, *inputs)
    fresh = mapped(lambda t: 3 * t, inputs)
    expected = edge.compute(plain, *fresh)
    monkeypatch.setattr(launch, "Variant", None)  # so that no launch can be worked out again
    with checking_memory():
        found = edge.compute(quick, *fresh)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def as_on_a_card(taping, monkeypatch):
    """Public calls go through the first-use trials and the tapes."""
    _, backend, device = taping
    monkeypatch.setattr(trial, "run", RUN_TRIAL)
    monkeypatch.setattr(backend, "can_look", lambda _: False)
    monkeypatch.setattr(table, "_is_on_a_card", lambda name, _: name == backend.name)
    monkeypatch.setattr(table, "_indexed", lambda _: device)
    monkeypatch.setattr(table, "first_use", functools.cache(FirstUse))
    monkeypatch.setattr(table, "_checked", functools.cache(table._checked.__wrapped__))
    monkeypatch.setattr(backend, "obstacle", lambda _: None)
    return backend.name, device


def rows(*shape):
    return [edges.gaussian(*shape, dtype=edges.F32, seed=side) for side in (0, 1)]


def covariances(count, d):
    return [t.mT @ t for t in rows(count, 2 * d, d)]


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (bures_ops.distance, rows(12, 40)),
        (bures_ops.distance, rows(2, 40, 5)),
        (bures_ops.sqrtm, covariances(4, 3)[:1]),
        (bures_ops.covariance_distance, covariances(4, 2)),
    ],
    ids=["kernel", "feature", "tiny roots", "tiny distances"],
)
def test_a_public_call_is_one_tape_each_way(as_on_a_card, monkeypatch, function, inputs):
    name, device = as_on_a_card
    fresh = [(3 * t).to(device) for t in inputs]
    expected = gradients(function, *fresh, backend=name)
    gradients(function, *(t.to(device) for t in inputs), backend=name)
    replays, replay = [], tape.Tape.__call__
    monkeypatch.setattr(tape.Tape, "__call__", lambda *given: replays.append(1) or replay(*given))
    monkeypatch.setattr(launch, "Variant", None)
    with checking_memory():
        found = gradients(function, *fresh, backend=name)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(found, gradients(function, *fresh, backend="torch"), rtol=1e-3, atol=1e-4)
    assert len(replays) == 2


def test_an_operator_that_needs_torch_is_never_replayed_whole(as_on_a_card):
    name, device = as_on_a_card
    a = covariances(1, 4)[0].to(device)
    for scale in (1, 2, 3):
        root = bures_ops.sqrtm(scale * a, backend=name)
        torch.testing.assert_close(root @ root, scale * a)


def test_an_operators_tape_is_not_replayed_off_a_16_byte_boundary(as_on_a_card):
    name, device = as_on_a_card
    flat = edges.gaussian(1 + 40 * 64, dtype=edges.F32).to(device)
    other, aligned, shifted = rows(40, 64)[0].to(device), flat[:-1].view(40, 64), flat[1:].view(40, 64)
    for _ in range(3):
        bures_ops.distance(other, aligned, backend=name)
    with recording(tuning.H100) as asked, mock.patch.object(trial, "run"):
        bures_ops.distance(other, shifted, backend=name)
    assert {dict(variant.constants).get("ALIGN", 1) for variant in asked} == {1}


def test_a_tape_serves_only_its_own_options_and_alignment(taping):
    quick, plain, device = taping
    flat = edges.gaussian(1 + 40 * 8, dtype=edges.F32).to(device)
    for x in (flat[:-1].view(40, 8), flat[1:].view(40, 8)):
        for how in (Preparation(True, 1e-6, 1.0), Preparation(False, None, 2.0)):
            for _ in range(3):
                found = quick.prepare(x, x, how, how)
            assert found[0].how == how
            torch.testing.assert_close(found[0][:4], plain.prepare(x, x, how, how)[0][:4], rtol=0, atol=0)
    assert len(set(quick.tapes.values()) - {None}) == 4


@pytest.mark.parametrize(
    "work",
    [
        lambda t: t + 1,
        lambda t: t.new_empty(3).zero_(),
        lambda t: t.mT.contiguous(),
        lambda t: t.new_empty(4)[1:],
        lambda t: t[0],
    ],
    ids=["arithmetic", "in place", "a copy", "part of a temporary", "a view of an input"],
)
def test_a_call_that_needs_torch_gets_no_tape(work):
    def record(function):
        return tape.record(function, [torch.eye(3)], torch.device("cpu"), TritonBackend().bound, int)

    assert record(work) is None
    assert record(lambda t: t.new_empty(3)) is not None


def test_work_that_the_recording_cannot_see_is_not_taped(taping):
    _, backend, device = taping
    with torch._C.DisableTorchFunction():
        assert backend.taped(lambda t: [t + 1], [torch.ones(3, device=device)], device) is None
