"""What only a card can show: graph capture, streams, waiting, other devices and sizes past 32 bits."""

import functools
import subprocess
import sys

import pytest
import torch

import bures_ops
from bench import oracle

from ..subject import gradients
from .edges import F32, F64, gaussian

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def batches(n, d, dtype=F32):
    return lambda seed: [gaussian(n, d, dtype=dtype, seed=seed + side) for side in (0, 1)]


def matrices(count, d):
    return lambda seed: [(rows.mT @ rows).float() for rows in batches(2 * d, d, F64)(seed)[:count]]


CALLS = {
    "tiny": (bures_ops.distance, batches(32, 16)),
    "feature": (functools.partial(bures_ops.distance, expression="feature"), batches(256, 128)),
    "panels": (functools.partial(bures_ops.distance, expression="feature"), batches(600, 200)),
    "on chip": (bures_ops.distance, batches(64, 2048)),
    "tiled": (bures_ops.distance, batches(256, 4096)),
    "float64 kernel": (bures_ops.distance, batches(100, 300, F64)),
    "float64 feature": (bures_ops.distance, batches(256, 128, F64)),
    "frechet": (bures_ops.frechet_distance, batches(64, 200)),
    "covariance": (bures_ops.covariance_distance, matrices(2, 40)),
    "sqrtm": (bures_ops.sqrtm, matrices(1, 150)),
    "inv_sqrtm": (bures_ops.inv_sqrtm, matrices(1, 20)),
    "covariance, 2 x 2": (bures_ops.covariance_distance, matrices(2, 2)),
    "sqrtm, 3 x 3": (bures_ops.sqrtm, matrices(1, 3)),
    "inv_sqrtm, 3 x 3": (bures_ops.inv_sqrtm, matrices(1, 3)),
    "map, 3 x 3": (bures_ops.transport_map, matrices(2, 3)),
    "geodesic, 2 x 2": (functools.partial(bures_ops.geodesic, t=0.3), matrices(2, 2)),
    "sqrtm, 64 x 64": (bures_ops.sqrtm, matrices(1, 64)),
    "covariance, 8 x 8": (bures_ops.covariance_distance, matrices(2, 8)),
}
MAY_WAIT = ("frechet", "covariance", "sqrtm", "inv_sqrtm", "sqrtm, 64 x 64", "covariance, 8 x 8")


@pytest.fixture(params=CALLS)
def call(request, gpu_backend):
    """A forward and backward pass, already warm, and its inputs by seed."""
    function, make = CALLS[request.param]

    def run(*inputs):
        return gradients(function, *inputs, backend=gpu_backend.backend.name)

    def inputs(seed, device="cuda"):
        return [t.to(device) for t in make(seed)]

    run(*inputs(0))
    torch.cuda.synchronize()
    return run, inputs


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert oracle.relative_error(ours.cpu(), theirs.cpu()) <= 1e-6


def test_a_graph_replays_on_new_inputs(call):
    run, inputs = call
    held, stream = inputs(0), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(*held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        found = run(*held)
    for seed in (2, 4):
        for target, fresh in zip(held, inputs(seed), strict=True):
            target.copy_(fresh)
        graph.replay()
        assert_same(found, run(*inputs(seed)))


def test_kernels_follow_a_side_stream(call):
    run, inputs = call
    fresh = inputs(2)
    expected, held = run(*fresh), [torch.full_like(t, torch.nan) for t in fresh]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now read NaN
        for target, source in zip(held, fresh, strict=True):
            target.copy_(source)
        found = run(*held)
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.parametrize("call", [name for name in CALLS if name not in MAY_WAIT], indirect=True)
def test_the_loss_and_tiny_stacks_never_wait_for_the_card(call):
    """torch's own detector cannot see into Triton, CuPy or cuSOLVER, but a busy stream can."""
    run, inputs = call
    held, busy = inputs(2), torch.cuda.Event()
    torch.cuda._sleep(600_000_000)
    busy.record()
    run(*held)
    assert not busy.query()


def test_the_same_input_gives_the_same_bits(call):
    run, inputs = call
    held = inputs(2)
    first = run(*held)
    assert all(torch.equal(a, b) for _ in range(20) for a, b in zip(first, run(*held), strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(call):
    run, inputs = call
    found = run(*inputs(2, "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {t.device.index for t in found} == {1}
    assert_same(found, run(*inputs(2)))


@pytest.mark.parametrize(("n", "d"), [(8, 4), (4, 8)])
def test_more_entries_than_a_grid_axis_holds(gpu_backend, n, d):
    check_the_last_entry(gpu_backend, 70_000, n, d)


def test_more_elements_than_32_bits_count(triton_backend):
    if torch.cuda.mem_get_info()[0] < 24 * 2**31:
        pytest.skip("the card has too little memory")
    check_the_last_entry(triton_backend, 2**15 + 1, 16, 4096)
    torch.cuda.empty_cache()


def check_the_last_entry(gpu_backend, entries, n, d):
    real, fake = (torch.randn(entries, n, d, device="cuda") for _ in range(2))
    real[-1], fake[-1] = real[0], fake[0]
    value = bures_ops.distance(real, fake.requires_grad_(), backend=gpu_backend.backend.name)
    (gradient,) = torch.autograd.grad(value.sum(), fake)
    traces, nuclear = oracle.terms(real[-1].cpu(), fake[-1].detach().cpu())
    assert abs(value[-1].item() - (traces - nuclear)) <= 1e-5 * traces
    assert_same([gradient[-1]], [gradient[0]])


@pytest.mark.parametrize("n", [2**15, 200_000, 400_000])
def test_the_iteration_does_not_drift_along_a_long_side(gpu_backend, n):
    tall = (0.7 * gaussian(n, 1, dtype=F32).sign()) * torch.tensor([1.0, -1.0])
    options = {"center": False}  # a call that measures would take the feature expression
    value = bures_ops.distance(
        tall.cuda(), tall[:2].cuda(), expression="kernel", backend=gpu_backend.backend.name, **options
    )
    traces, nuclear = oracle.terms(tall, tall[:2], **options)
    assert abs(value.item() - (traces - nuclear)) <= 1e-5 * traces


def test_a_first_call_inside_a_capture_takes_torch():
    script = """
import torch, bures_ops
x, y = torch.randn(2, 16, 40, device="cuda")
stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    expected = bures_ops.distance(x, y, backend="torch")
with torch.cuda.graph(graph, stream=stream):
    found = bures_ops.distance(x, y)
graph.replay()
torch.testing.assert_close(found, expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
