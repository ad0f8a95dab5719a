"""The Triton backend."""

import torch

from .reference import Backend


class TritonBackend(Backend):
    name = "triton"
    spectral_from = None

    def decline(self, device: torch.device) -> str | None:
        return "this build has no Triton kernels"
