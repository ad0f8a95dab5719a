"""What a large definite problem asks of a card, forward and backward: calls, and float64 operations.

Without a card, CPU tensors stand in. They take the same calls up to 127 x 127, and a card does at any size.
"""

import functools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import bures_ops
from bench.baselines import covariances, roots, statistics
from bures_ops import FrechetLoss, Moments
from bures_ops.backends import subsets
from bures_ops.linalg import rows
from bures_ops.selection.table import load

from ..subject import gradients, task_of
from .edges import F32, F64, LOSS, gaussian
from .test_launches import FREE, asked_for, launches_nothing

D, MOST_CALLS, MOST_OPERATIONS = 96, 80, 1.1
VIEWS = {
    *(
        "diagonal",
        "unbind",
        "split_with_sizes",
        "chunk",
        "split",
        "squeeze",
        "reshape",
        "atleast_1d",
        "atleast_2d",
    ),
    *("narrow", "expand_as", "resolve_conj", "resolve_neg", "lift_fresh", "detach_", "swapaxes"),
}
X, Y, Z = (gaussian(4 * D, D, dtype=F64, seed=seed) for seed in range(3))
A, B = X.mT @ X, Y.mT @ Y
# At condition 1e4, float32 matrices are factored again to prove their rank.
MIXING = torch.linalg.qr(Z[:D]).Q * torch.logspace(0, -2, D, dtype=F64)[:, None]
THIN = [MIXING.mT @ each @ MIXING for each in (A, B)]


def step(function, *inputs, dtype=F32, **options):
    return functools.partial(gradients, function, *(t.to(dtype) for t in inputs), **options)


def frechet_loss(backend, dtype=F32):
    loss = FrechetLoss(Moments().update(X), backend=backend)
    loss(Y)
    return step(loss, Z[: D // 8], dtype=dtype)


# Each count includes the fill that starts the backward pass, and the copies to and from the host.
COUNTS = {
    "covariance_distance": (lambda name: step(bures_ops.covariance_distance, A, B, backend=name), 42),
    "thin distance": (lambda name: step(bures_ops.covariance_distance, *THIN, backend=name), 50),
    "sqrtm": (lambda name: step(bures_ops.sqrtm, A, backend=name), 30),
    "inv_sqrtm": (lambda name: step(bures_ops.inv_sqrtm, A, backend=name), 36),
    "transport_map": (lambda name: step(bures_ops.transport_map, A, B, backend=name), 71),
    "frechet_distance": (lambda name: step(bures_ops.frechet_distance, X, Y, backend=name), 64),
    "fid": (lambda name: functools.partial(bures_ops.fid, X[0], A, Y[0], B, backend=name), 29),
    "FrechetLoss": (frechet_loss, 76),
}


@launches_nothing
@pytest.mark.parametrize("name", COUNTS)
def test_calls_asked_for(gpu_backend, monkeypatch, name):
    def counted(function):
        return lambda *given, **options: copies.append(function) or function(*given, **options)

    (make, count), copies = COUNTS[name], []
    run = make(gpu_backend.backend.name)
    monkeypatch.setattr("tests.gpu.test_launches.FREE", FREE | VIEWS)
    monkeypatch.setattr(subsets.hosted, "__defaults__", (0,))  # a card shares no memory with NumPy
    for owner, copy in ((torch.Tensor, "numpy"), (torch.Tensor, "tolist"), (torch.Tensor, "new_tensor")):
        monkeypatch.setattr(owner, copy, counted(getattr(owner, copy)))
    monkeypatch.setattr(torch, "from_numpy", counted(torch.from_numpy))
    ours, theirs = asked_for(monkeypatch, run)
    assert ours == []
    assert len(theirs) + len(copies) == count <= MOST_CALLS, theirs


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("route", [rows.KERNEL, rows.CHOLESKY])
def test_the_training_loss_on_a_card_takes_no_eigensolver(name, route):
    options = LOSS._replace(features=route is rows.CHOLESKY)
    task = task_of(route, load(name), options, X.float(), Y.float())
    assert (task.kernel, task.solvers[0]) == (None, rows.by_fixed_schedule)
    assert task_of(route, load(name), options._replace(measures=True), X, Y).kernel == "library"


def operations(run):
    """Of products, factors and eigensolvers, by the counts of Golub and Van Loan."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        run()
    costs = {
        "mm": lambda a, b, *_: 2 * math.prod(a) * b[-1],
        "addmm": lambda _, a, b, *__: 2 * math.prod(a) * b[-1],
        "addmm_": lambda _, a, b, *__: 2 * math.prod(a) * b[-1],
        "bmm": lambda a, b, *_: 2 * math.prod(a) * b[-1],
        "linalg_cholesky_ex": lambda a, *_: math.prod(a) * a[-1] / 3,
        "linalg_solve_triangular": lambda a, b, *_: a[-1] * math.prod(b),
        "linalg_eigvalsh": lambda a, *_: 4 / 3 * math.prod(a) * a[-1],
        "linalg_eigh": lambda a, *_: 9 * math.prod(a) * a[-1],
        "_linalg_svd": lambda a, *_: 21 * math.prod(a) * a[-1],
    }
    calls = [(event.name.removeprefix("aten::"), event.input_shapes) for event in trace.events()]
    return sum(costs[name](*shapes) for name, shapes in calls if name in costs)


def for_b(function, **options):
    return step(functools.partial(function, A, **options), B, dtype=F64)


def rival_step():
    loss = statistics.averaged(statistics.step_by_low_rank, 0.99, X, Y, Z[: D // 8])
    return step(loss, Z[: D // 8], dtype=F64)


RIVALS = {
    "covariance_distance": lambda name: (
        for_b(bures_ops.covariance_distance, backend=name),
        for_b(covariances.eigvalsh),
    ),
    "sqrtm": lambda name: (COUNTS["sqrtm"][0](name), step(roots.eigh, A, dtype=F64)),
    "inv_sqrtm": lambda name: (COUNTS["inv_sqrtm"][0](name), step(roots.eigh, A, dtype=F64, inverse=True)),
    "fid": lambda name: (COUNTS["fid"][0](name), functools.partial(covariances.eigvalsh, A, B)),
    "FrechetLoss": lambda name: (frechet_loss(name), rival_step()),
}


@launches_nothing
@pytest.mark.parametrize("name", RIVALS)
def test_float64_operations_beside_the_rivals(triton_backend, name):
    ours, rival = map(operations, RIVALS[name](triton_backend.backend.name))
    assert rival / 2 < ours <= MOST_OPERATIONS * rival
