from typing import NamedTuple

import pytest
import torch

from bures_ops.backends.reference import Backend
from bures_ops.selection.table import load, refusal

from ..conftest import REQUIRED

pytest.importorskip("triton")


class OnDevice(NamedTuple):
    backend: Backend
    device: torch.device


def _on_device(name):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    reason = refusal(name, device)
    if reason is not None:
        (pytest.fail if name in REQUIRED else pytest.skip)(f"{name}: {reason}")
    return OnDevice(load(name), device)


@pytest.fixture
def triton_backend():
    return _on_device("triton")


@pytest.fixture
def cupy_backend():
    return _on_device("cupy")


@pytest.fixture(params=["triton", "cupy"])
def gpu_backend(request):
    return _on_device(request.param)
