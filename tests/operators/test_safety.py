"""No call can corrupt memory, hang past Ctrl-C, or be derailed by a change between its two passes."""

import functools
import itertools
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import bures_ops
from bures_ops.backends import interruptible
from bures_ops.backends.operands import Factor
from bures_ops.linalg.few_rows import triangle_of
from bures_ops.ops import compat, primitives
from bures_ops.selection.table import load

from ..subject import EIGENSOLVERS, KERNELS, Recording, gradients, steer
from .cases import F32, F64, gaussian


def gram(rows):
    return rows.mT @ rows


@pytest.fixture(scope="module")
def internal_calls():
    """One good call of every internal operator."""
    x, y = gaussian(0, 2, 13, 9, dtype=F32), gaussian(1, 2, 12, 9, dtype=F32)
    a, b = gram(x), gram(y)
    with Recording() as recording, pytest.MonkeyPatch.context() as patch:
        steer(patch, without=["library"])
        for how, backend in itertools.product(("always", "without"), ("torch", "cpp")):
            steer(patch, **{how: EIGENSOLVERS})
            for function, *inputs in [
                (bures_ops.distance, x, y),
                (bures_ops.distance, x.double(), y.double()),
                (bures_ops.distance, x[:, :2], y[:, :2]),
                (bures_ops.frechet_distance, gaussian(0, 2, 20, 5), gaussian(1, 2, 3, 5)),
                (bures_ops.covariance_distance, a, b),
                (bures_ops.sqrtm, a),
                (bures_ops.inv_sqrtm, a),
                (bures_ops.transport_map, a, b),
                (functools.partial(bures_ops.geodesic, t=0.3), a, b),
                (bures_ops.barycenter, torch.stack([a, b, a + b], 1), x[:, 0, :3].abs()),
                (bures_ops.pairwise, torch.stack([a, b, a + b], 1)),
            ]:
                for needs in ((True, False), (False, True), (True, True))[: 2 * len(inputs) - 1]:
                    function(
                        *(t.clone().requires_grad_(n) for t, n in zip(inputs, needs, strict=False)),
                        backend=backend,
                    ).sum().backward()
        factor = primitives.factor(a)
        centre = [factor.r, torch.stack([factor.r] * 3, 1), torch.full((2, 3, 1, 1), 1 / 3, dtype=F64)]
        torch.ops.bures._centre(*centre, "auto"), torch.ops.bures._response(*centre, factor.r, "auto")
        primitives.solve(factor, b), primitives.nuclear_norm(x), primitives.sylvester(a, b)
        torch.ops.bures._between_factors(*factor, *factor, "auto")
        torch.ops.bures._measured(factor.r, *factor, *factor, "auto", False)
        triangle = triangle_of(Factor(factor.r[0], factor.pivots[0]))
        torch.ops.bures._triangle(x[0, :4], a[0, :2].double(), x[0, :10], *triangle, "auto", True)
        torch.ops.bures._kept([a])
        step = [x, factor.r, *a[:, :2].double().unbind(1), a.double(), *torch.ones(4, 2, dtype=F64)]
        torch.ops.bures._step(*step, "auto", 0.9, True)
        with torch.inference_mode():  # only here does a mode see an operator that is made of others
            torch.ops.bures._frechet_step(x[0], [t[0] for t in step[1:]], "auto", 0.9, True)
    return {
        operator: ["cpp" if isinstance(a, str) and a == "torch" else a for a in arguments]
        for operator, arguments in recording.calls.items()
    }


def freed(t):
    t = t.clone()
    t.untyped_storage().resize_(t.untyped_storage().nbytes() // 2)
    return t


SPOILERS = {
    "half": lambda t: t.half(),
    "other width": lambda t: t.to(
        {F32: F64, F64: F32, torch.int32: torch.int64, torch.int64: torch.int32}[t.dtype]
    ),
    "fewer problems": lambda t: t[:1],
    "more problems": lambda t: torch.cat([t, t]),
    "fewer columns": lambda t: t[..., 1:],
    "fewer rows": lambda t: t[:, 1:] if t.dim() > 2 else t[1:],
    "flat": lambda t: t.flatten()[1:],
    "freed": freed,
    "sparse": lambda t: t.to_sparse(),
}


def test_the_recording_reaches_every_internal_operator(internal_calls):
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("bures::_")}
    assert {operator.name() for operator in internal_calls} == registered


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_cpp_kernels_never_see_a_mismatched_tensor(internal_calls, spoiler):
    """A spoilt call is refused, unless it is a fair problem of its own, whose outputs then fit it."""
    refused = 0
    for operator, arguments in internal_calls.items():
        for index in (i for i, t in enumerate(arguments) if isinstance(t, torch.Tensor)):
            spoilt = [SPOILERS[spoiler](t) if i == index else t for i, t in enumerate(arguments)]
            try:
                found = operator(*spoilt)
            except (TypeError, ValueError, RuntimeError):
                refused += 1
                continue
            assert spoiler not in ("half", "freed", "sparse", "flat"), (operator, index)
            assert spoiler in ("fewer problems", "more problems") or "gradient" not in operator.name(), (
                operator,
                index,
            )
            fake = operator(*(t.to("meta") if isinstance(t, torch.Tensor) else t for t in spoilt))
            found, fake = ([t] if isinstance(t, torch.Tensor) else t for t in (found, fake))
            assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in fake]
    assert refused > 100


@pytest.mark.parametrize("pivot", [3, 2**30, -7])
def test_a_pivot_is_never_an_address_outside_the_matrix(backend, pivot):
    r, pivots = torch.eye(3, dtype=F64), torch.tensor([0, 1, pivot], dtype=torch.int32)
    found = backend.call(
        lambda r, pivots, backend: primitives.solve(Factor(r, pivots), r, backend), r, pivots
    )
    assert torch.equal(found, torch.tensor([1, 1, 0], dtype=F64).diag())


def test_a_decomposed_program_refuses_another_dtype():
    x, y = gaussian(0, 300, 400, dtype=F32), gaussian(1, 300, 400, dtype=F32)
    program = torch.export.export(bures_ops.BuresLoss(), (x, y)).run_decompositions().module()
    assert program(x, y) == bures_ops.distance(x, y)
    with pytest.raises((TypeError, RuntimeError), match="dtype"):
        program(x.half(), y.half())


@pytest.mark.parametrize("change", [lambda t: t[:2], lambda t: t[:, :2], lambda t: t.repeat(9, 1), freed])
@pytest.mark.parametrize("shape", [(300, 400), (40, 10), (40, 5)])
def test_an_input_that_is_replaced_before_backward(cpp, change, shape):
    x, y = gaussian(0, *shape, dtype=F32), gaussian(1, *shape, dtype=F32).requires_grad_()
    value = cpp.distance(x, y)
    y.data = change(y.data)
    with pytest.raises((ValueError, RuntimeError), match=r"changed since forward|storage|invalid gradient"):
        value.backward()


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm"])
@pytest.mark.parametrize("order", [1, -1])
def test_backward_is_told_the_route(cpp, monkeypatch, name, order):
    before, after = ["always", "without"][::order]
    inputs = [gram(gaussian(0, 20, 12, dtype=F32)).requires_grad_()]
    steer(monkeypatch, without=KERNELS)
    with pytest.MonkeyPatch.context() as patch:
        steer(patch, **{before: EIGENSOLVERS})
        expected = gradients(getattr(cpp, name), *inputs)[1]
        with Recording() as recording:
            result = getattr(cpp, name)(*inputs)
    assert [("spectral" in operator.name()) for operator in recording.calls] == [before == "always"]
    steer(monkeypatch, **{after: EIGENSOLVERS})
    assert torch.equal(torch.autograd.grad(result.sum(), inputs[0])[0], expected)


@pytest.mark.parametrize("leading", [(), (2,), (0,)])
def test_empty_matrices(backend, leading):
    a, rows = torch.zeros(*leading, 0, 0), torch.zeros(*leading, 4, 0)
    for function in (backend.sqrtm, backend.inv_sqrtm):
        assert [t.shape for t in gradients(function, a)] == [a.shape] * 2
    assert backend.sqrtm(a.half()).shape == backend.sqrtm(a.cfloat()).shape == a.shape
    for function, t in (
        (backend.covariance_distance, a),
        (backend.distance, rows),
        (backend.frechet_distance, rows),
    ):
        value, slope, _ = gradients(function, t, t)
        assert torch.equal(value, torch.zeros(leading))
        assert slope.shape == t.shape


@pytest.mark.parametrize("shape", [(32, 64, 1, 2), (16, 8, 4, 4)])
def test_the_loss_refuses_feature_maps(shape):
    maps = gaussian(0, *shape)
    with pytest.raises(ValueError, match=r"phi_real.flatten\(1\).*bures_ops.distance"):
        bures_ops.BuresLoss()(maps, maps)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("entries", "d"), [(1, 400), (1000, 20)])
def test_ctrl_c_ends_a_cpp_kernel(cpp, threads, count, entries, d):
    """The second alarm is set by the first one's handler, which must so have run inside the kernel."""
    threads(count)
    m, endless = (
        gaussian(0, entries, d, d, dtype=F32),
        ((1.5, -0.5, 0.0),) * (10**6 if entries == 1 else 10**4),
    )
    load("cpp").polar(m[:1, :2, :2].contiguous(), endless)  # packs the schedule
    polled = []

    def handler(*_):
        polled.append(True)
        if len(polled) == 2:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    before = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            load("cpp").polar(m, endless)
    finally:
        signal.signal(signal.SIGALRM, before)
    torch.testing.assert_close(cpp.sqrtm(4 * torch.eye(300)), 2 * torch.eye(300))


def test_ctrl_c_does_not_wait_for_lapack():
    release, ended = threading.Event(), threading.Event()

    def deaf(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(60)
        ended.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptible.interruptible(deaf, 2 * interruptible.LONG_WORK, torch.ones(1))
    finally:
        signal.signal(signal.SIGINT, before)
    release.set()
    assert ended.wait(60)


def test_every_lapack_call_may_run_in_that_thread(shipped, monkeypatch):
    a, b, x = gram(gaussian(0, 400, 300)), gram(gaussian(1, 100, 300)), gaussian(2, 30, 5)

    def results():
        return (
            *gradients(shipped.sqrtm, a),
            shipped.covariance_distance(a, b),
            *gradients(shipped.distance, x, x.exp()),
        )

    expected = results()
    monkeypatch.setattr(interruptible, "LONG_WORK", 0)
    torch.testing.assert_close(results(), expected)


WITHOUT = """
import sys, torch, torch.utils._python_dispatch
from unittest import mock
owner, _, name = sys.argv[1].rpartition(".")
with mock.patch.dict(vars(sys.modules[owner])):
    delattr(sys.modules[owner], name)
    import bures_ops
x, y = torch.eye(3, dtype=torch.float64), (2 * torch.eye(3, dtype=torch.float64)).requires_grad_()
(bures_ops.sqrtm(2 * y).trace() + bures_ops.frechet_distance(bures_ops.Moments().update(x), y)).backward()
print(f"{y.grad.trace():.6f}")
"""
PRIVATE = [
    "torch._C._AutoDispatchBelowAutograd",
    "torch._C._dispatch_tls_local_include_set",
    "torch._C._dispatch_keys",
    "torch._C._DisableFuncTorch",
    "torch._C.DispatchKeySet",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch.autograd.forward_ad._set_fwd_grad_enabled",
    "torch.autograd.forward_ad._current_level",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIVATE)
def test_a_torch_that_lacks_a_private_name(name):
    assert subprocess.check_output([sys.executable, "-c", WITHOUT, name], text=True) == "4.166667\n"


def test_forward_mode_says_so_if_torch_cannot_nest_it(monkeypatch):
    monkeypatch.setattr(compat, "_forward_mode", None)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(bures_ops.sqrtm, (torch.eye(2),), (torch.eye(2),))


def test_private_names_of_torch_stay_in_one_module():
    package = Path(bures_ops.__file__).parent
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|\.node\b")
    found = {
        path.name
        for path in package.rglob("*.py")
        if private.search(path.read_text().replace("torch.ops.bures.", ""))
    }
    assert found == {"compat.py"}


def test_pickles_from_release_0_1_0_open():
    loss, moments = bures_ops.BuresLoss(covariance="mean"), bures_ops.Moments().update(gaussian(0, 9, 3))
    del loss.squared
    stored = pickle.dumps((loss, moments), protocol=2)
    for new, old in (
        (b"bures_ops.losses\n", b"bures_ops.loss\n"),
        (b"bures_ops.statistics.moments\n", b"bures_ops.moments\n"),
    ):
        assert new in stored
        stored = stored.replace(new, old)
    opened_loss, opened_moments = pickle.loads(stored)
    x, y = gaussian(0, 9, 3), gaussian(1, 9, 3)
    assert opened_loss(x, y) == bures_ops.distance(x, y, covariance="mean")
    assert torch.equal(opened_moments.covariance, moments.covariance)
