"""Tall and wide inputs build no square matrix of their long side."""

import pytest
import torch

from bures_ops.backends import load
from bures_ops.linalg.distance import cheaper_expression

from ..subject import gradients
from .cases import F32, F64, assert_value, gaussian


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "m", "d"), [(50_000, 50_000, 16), (16, 16, 100_000), (50_000, 4, 32)])
def test_saved_tensors_stay_within_the_size_of_the_inputs(backend, dtype, n, m, d):
    backend.skip_if_interpreted()
    x, y = gaussian(0, n, d, dtype=dtype), gaussian(1, m, d, dtype=dtype).requires_grad_()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        found = backend.distance(x, y)
    found.backward()
    assert 0 < sum(sizes) <= 3 * (n + m) * d
    assert y.grad.isfinite().all()
    assert_value(found.detach(), x, y.detach())


@pytest.mark.parametrize(
    ("n", "m", "d", "expression"),
    [
        (256, 256, 128, "feature"),
        (64, 64, 200, "kernel"),
        (128, 128, 128, "kernel"),
        (50_000, 2, 2048, "kernel"),
        (2048, 256, 2048, "kernel"),
        (2048, 50_000, 2048, "feature"),
    ],
)
def test_auto_takes_the_cheaper_expression(n, m, d, expression):
    assert cheaper_expression(n, m, d) == expression


def test_all_pairs_are_copied_a_part_at_a_time(cpp, monkeypatch):
    x, y = gaussian(0, 7, 1, 5, 9), gaussian(1, 3, 6, 9)
    expected = gradients(cpp.distance, x, y)
    prepare, copied = load("cpp").prepare, []
    monkeypatch.setattr(
        load("cpp"), "prepare", lambda x, *rest: copied.append(x.numel()) or prepare(x, *rest)
    )
    monkeypatch.setattr("bures_ops.ops.registration.LARGEST_COPY", 400)
    torch.testing.assert_close(gradients(cpp.distance, x, y), expected)
    assert max(copied) <= 400 < sum(copied)
