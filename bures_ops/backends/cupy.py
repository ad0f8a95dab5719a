"""The CuPy backend."""

import torch

from .reference import Backend


class CupyBackend(Backend):
    name = "cupy"
    spectral_from = None

    def decline(self, device: torch.device) -> str | None:
        return "this build has no CUDA kernels"
