"""From its third time on, a call on a card is replayed from a tape, and gives the same bits."""

import ctypes

import pytest
import torch

from bures_ops.backends.operands import Preparation
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import launch, tape
from bures_ops.kernels.common.trees import mapped
from bures_ops.selection import checked, trial
from bures_ops.selection.first_use import FirstUse

from . import edges
from .memory_checker import checking_memory


def at_addresses(outlines, addresses):
    if isinstance(outlines, tuple):
        parts = [at_addresses(*pair) for pair in zip(outlines, addresses, strict=True)]
        return getattr(outlines, "_make", tuple)(parts)
    if not isinstance(outlines, torch.Tensor):
        return addresses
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
