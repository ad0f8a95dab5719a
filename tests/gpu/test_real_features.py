"""The split products on real discriminator features, which are ill-conditioned, by either expression."""

import numpy as np
import pytest
import torch

import bures_ops
from bench import oracle


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ring", "grid"])
def test_the_tiled_iteration_on_a_singular_cross_product(triton_backend, data_dir, name):
    with np.load(data_dir / "features" / f"{name}.npz") as archive:
        real, fake = (torch.from_numpy(archive[side]).float() for side in ("real", "fake"))
    device = triton_backend.device
    value = bures_ops.distance(
        real.to(device), fake.requires_grad_().to(device), expression="kernel", backend="triton"
    )
    traces, nuclear = oracle.terms(real, fake)
    assert abs(value.item() - (traces - nuclear).item()) <= 1e-5 * traces.item()
    assert (
        oracle.relative_error(*(torch.autograd.grad(v, fake)[0] for v in (value, traces - nuclear))) <= 2e-2
    )
