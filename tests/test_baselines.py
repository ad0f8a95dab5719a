"""The benchmark's rivals compute the same thing that we do."""

import pytest
import torch

from bench import baselines, oracle
from bench.timing import forward_backward

from .operators.cases import gaussian, oracle_distance


@pytest.mark.parametrize("name", ["paper", "svdvals", "eigvalsh", "pot"])
def test_each_rival_is_right_on_an_easy_problem(name):
    x, y = gaussian(0, 40, 5), gaussian(1, 40, 5)
    found, expected = (forward_backward(f, x, y)() for f in (getattr(baselines, name), oracle_distance))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_the_eigh_root_and_its_backward():
    rows = gaussian(0, 9, 4).requires_grad_()
    torch.testing.assert_close(baselines.eigh_root(rows.mT @ rows), oracle.root(rows.mT @ rows))
    assert torch.autograd.gradcheck(lambda r: baselines.eigh_root(r.mT @ r), rows)
