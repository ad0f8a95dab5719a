"""The C++ kernels where threads share one problem and blocks have edges, and beside other concurrency."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bures_ops
from bench import cases as bench_cases
from bench import oracle

from ..subject import gradients
from . import cases
from .cases import F32, F64, gaussian, oracle_distance

SHAPES = [
    (1, 150, 170, 5000),  # a long reduction, split
    (1, 300, 130, 700),  # several result blocks
    (1, 700, 620, 290),  # the feature expression, with several panels
    (1, 9000, 40, 130),  # a tall iteration
    (3, 130, 140, 200),  # more threads than entries
    (70, 20, 24, 9),  # a thread per entry
]


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_thread_count_is_right_and_repeats_its_bits(cpp, threads, shape, count):
    entries, n, m, d = shape
    # Shared rows keep X Y^T well conditioned, so the strict gradient bound applies.
    x = gaussian(0, entries, n, d, dtype=F32)
    y = 0.3 * gaussian(1, entries, m, d, dtype=F32)
    y[:, : min(n, m)] += x[:, :m]
    expected = gradients(oracle_distance, x.double(), y.double())
    threads(count)
    found, again = gradients(cpp.distance, x, y), gradients(cpp.distance, x, y)
    threads(1)
    assert all(map(torch.equal, found, again))
    cases.assert_value(found[0], x, y)
    for side in (1, 2):
        cases.assert_gradient(found[side], expected[side], 0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("dtype", "bound"), [(F32, 1e-4), (F64, 1e-9)])
def test_large_roots_and_covariance_distances(cpp, threads, count, dtype, bound):
    a, b = bench_cases.covariances(300, count=2, condition=1e3).to(dtype)
    upstream = gaussian(0, 300, 300)
    upstream = upstream + upstream.mT
    threads(count)
    root, z = (t.double() for t in gradients(cpp.sqrtm, a, upstream=upstream))
    value, slope, _ = gradients(cpp.covariance_distance, a, b)
    threads(1)
    assert oracle.relative_error(root, oracle.root(a)) <= bound
    assert oracle.relative_error(root @ z + z @ root, upstream) <= bound
    assert abs(value - oracle.covariance_distance(a, b)) <= cases.VALUE_BOUND[dtype] * (a + b).trace()
    transport = torch.eye(300) - slope.double()
    assert (
        oracle.relative_error(transport @ a.double() @ transport, b.double()) <= cases.GRADIENT_BOUND[dtype]
    )


def test_python_threads_at_once(cpp):
    pairs = [
        (gaussian(seed, 130, 300, dtype=F32), gaussian(seed + 9, 140, 300, dtype=F32)) for seed in range(4)
    ]
    expected = [gradients(cpp.distance, *pair) for pair in pairs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda pair: gradients(cpp.distance, *pair), pairs * 3))
    torch.testing.assert_close(found, expected * 3, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_dataloader_worker(threads):
    threads(2)
    x, y = gaussian(0, 200, 300, dtype=F32), gaussian(1, 200, 300, dtype=F32)
    bures_ops.distance(x, y)  # starts the parent's threads, which the child does not inherit
    loader = torch.utils.data.DataLoader(
        [(x, y)],
        collate_fn=lambda items: bures_ops.distance(*items[0]),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    cases.assert_value(next(iter(loader)), x, y)


def test_the_floating_point_mode_is_left_as_found(cpp):
    cpp.distance(gaussian(0, 9, 20, dtype=F32), gaussian(1, 9, 20, dtype=F32))
    assert torch.tensor(1e-40) * 2 > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torchs_thread_pool_is_not_rebuilt(threads):
    threads(6)
    x, large = gaussian(0, 64, 2048, dtype=F32), torch.ones(2**20)
    large.add(1)
    before = set(os.listdir("/proc/self/task"))
    bures_ops.distance(x, x)
    large.add(1)
    assert set(os.listdir("/proc/self/task")) <= before
