"""Broadcast pairs: taken a block at a time, from sides that are prepared once."""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bures_ops
from bures_ops.linalg import blocks, pairs
from bures_ops.selection import solvers
from bures_ops.selection.table import load

from ..subject import KERNELS, gradients, steer
from .cases import F32, F64, gaussian

# name: (function, the shape of one problem's input)
CALLS = {
    "kernel": (bures_ops.distance, (4, 7)),
    "feature": (bures_ops.distance, (7, 3)),
    "frechet": (bures_ops.frechet_distance, (7, 3)),
    "covariance": (
        lambda x, y, **options: bures_ops.covariance_distance(x.mT @ x, y.mT @ y, **options),
        (7, 3),
    ),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 600)
    monkeypatch.setattr(solvers, "COPIED_ELEMENTS", 0)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("kept", [0, math.inf], ids=["made again", "kept"])
@pytest.mark.parametrize(("first", "second"), [((5, 1), (4,)), ((1, 3, 1), (2, 1, 3)), ((), (9,))], ids=str)
def test_blocks_give_what_whole_copies_give(
    shipped, small_blocks, monkeypatch, name, dtype, kept, first, second
):
    monkeypatch.setattr(pairs, "KEPT_ELEMENTS", kept)
    function, shape = CALLS[name]
    call, whole = functools.partial(shipped.call, function), torch.broadcast_shapes(first, second)
    x, y = gaussian(0, *first, *shape, dtype=dtype), gaussian(1, *second, *shape, dtype=dtype)
    upstream = gaussian(2, *whole)
    expected = gradients(
        lambda *both: call(*(t.expand(*whole, *shape) for t in both)), x, y, upstream=upstream
    )
    torch.testing.assert_close(gradients(call, x, y, upstream=upstream), expected)


@pytest.mark.parametrize("name", CALLS)
def test_blocks_on_the_gpu_kernels(gpu, monkeypatch, name):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 200)
    monkeypatch.setattr(pairs, "KEPT_ELEMENTS", 0)
    function, shape = CALLS[name]
    x, y = gaussian(0, 2, 1, *shape, dtype=F32), gaussian(1, 2, *shape, dtype=F32)
    found = gradients(functools.partial(gpu.call, function), x, y)
    torch.testing.assert_close(found, gradients(function, x, y), rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("name", CALLS)
def test_nested_vmap_gives_all_pairs(small_blocks, monkeypatch, name):
    monkeypatch.setattr(pairs, "KEPT_ELEMENTS", 0)
    function, shape = CALLS[name]
    x, y = gaussian(0, 5, *shape), gaussian(1, 4, *shape)
    expected = gradients(lambda x, y: function(x[:, None], y[None]), x, y)
    torch.testing.assert_close(
        gradients(torch.vmap(torch.vmap(function, (None, 0)), (0, None)), x, y), expected
    )
    each = torch.vmap(torch.func.grad(function), (None, 0))(x[0], y)
    torch.testing.assert_close(each.sum(0), expected[1][0])


def test_a_large_stack_of_matrices_is_factored_a_block_at_a_time(cpp, monkeypatch):
    steer(monkeypatch, without=KERNELS)
    a, b = (rows.mT @ rows for rows in (gaussian(0, 3, 5, 7, 4), gaussian(1, 3, 4)))
    expected, adapter, seen = gradients(cpp.covariance_distance, a, b), load("cpp"), []
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 256)
    for name in ("checked_cholesky", "solve"):
        original = getattr(adapter, name)
        monkeypatch.setattr(adapter, name, lambda *all, f=original: seen.append(f(*all)) or seen[-1])
    torch.testing.assert_close(gradients(cpp.covariance_distance, a, b), expected)
    assert max(getattr(found, "r", found).numel() for found in seen) == 64


@pytest.mark.parametrize("function", [bures_ops.frechet_distance, bures_ops.covariance_distance])
@pytest.mark.parametrize(("first", "second"), [((3, 1), (1, 4)), ((1, 1), (1, 4)), ((1, 1), (1, 1))], ids=str)
def test_expanded_inputs_give_what_their_copies_give(function, first, second):
    x, y = (gaussian(seed, *leading, 7, 3) for seed, leading in enumerate((first, second)))
    x, y = ((t.mT @ t).expand(3, 4, 3, 3) for t in (x, y))
    expected = gradients(function, x.clone(), y.clone())
    torch.testing.assert_close(function(x, y), expected[0])
    torch.testing.assert_close(gradients(function, x, y), expected)
    torch.testing.assert_close(gradients(functools.partial(function, x), y)[1], expected[2])


def test_each_batch_is_prepared_and_factored_once(cpp, small_blocks, monkeypatch):
    adapter, seen = load("cpp"), []
    monkeypatch.setattr(pairs, "KEPT_ELEMENTS", 0)

    def counting(original, x, y, *rest):
        values = [side if isinstance(side, torch.Tensor) else side.values for side in (x, y)]
        seen.append(sum(t.shape[:-2].numel() for t in values if t.shape[-2] == 7))
        return original(x, y, *rest)

    for name in ("prepare", "factor"):
        monkeypatch.setattr(adapter, name, functools.partial(counting, getattr(adapter, name)))
    gradients(cpp.distance, gaussian(0, 5, 1, 7, 3, dtype=F32), gaussian(1, 4, 7, 3, dtype=F32))
    assert seen == [5, 5, 4, 4]


MEASURE = """
import sys, torch
from bures_ops import covariance_distance, distance, frechet_distance
from bench.report.memory import peak_during
x = torch.randn(eval(sys.argv[1]), generator=torch.Generator().manual_seed(0))
x = x.mT @ x if "covariance" in sys.argv[2] else x
def call(x):
    value = eval(sys.argv[2]).sum()
    return value.backward() if x.requires_grad else value
x.requires_grad_(sys.argv[3] == "True")
call(x[:4])
print(peak_during(lambda: call(x)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("shape", "call", "backward"),
    [
        ((400, 50, 22), "covariance_distance(x[:, None], x[None])", False),
        ((400, 50, 22), "covariance_distance(x[None], x[:, None])", True),
        ((400, 50, 22), "distance(x[:, None], x[None])", False),
        ((40, 64, 512), "distance(x[:, None], x[None])", True),
        ((40, 64, 512), "distance(x[None, None], x[None, :, None])", True),
        ((40, 64, 512), "torch.vmap(torch.vmap(distance, (None, 0)), (0, None))(x, x)", True),
        ((60, 64, 512), "distance(*torch.broadcast_tensors(x[:, None], x[None]))", False),
        ((300, 3, 1024), "frechet_distance(x[:, None], x[None])", True),
    ],
)
def test_all_pairs_stay_under_256_mib(shape, call, backward):
    command = [sys.executable, "-c", MEASURE, str(shape), call, str(backward)]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576"}
    peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
    assert 0 < peak <= 256 * 2**20
