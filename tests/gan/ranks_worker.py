"""Run by torchrun for test_ranks.py: trains each case for a few steps and saves this rank's results."""

import pytest
import torch

from gan.methods import METHODS
from gan.system import ranks
from tests.gan.builders import CPU, flat_weights, narrow_networks, small_trainer

CASES = {name: (name, "mlp", {"batch_size": 16}) for name in METHODS}
CASES["two groups"] = ("bures", "mlp", {"batch_size": 16, "alternate": True})
DCGAN_CASES = {f"{name} dcgan": (name, "dcgan", {"batch_size": 8}) for name in METHODS}


def outcome(method, family, choices):
    trainer = small_trainer(method, family, **choices)
    for _ in range(2):
        losses = trainer.advance()
    discriminator = trainer.networks["discriminator"]
    return {
        "losses": {name: ranks.mean(loss) for name, loss in losses.items()},
        "weights": torch.cat([flat_weights(network) for network in trainer.networks.values()]),
        # Adam hides a gradient's scale, so the weights alone would not show a wrong one.
        "gradients": {
            name: torch.cat([p.grad.flatten() for p in ps]) for name, ps in trainer.parameters.items()
        }
        if family == "mlp"
        else {},
        "statistics": [buffer for buffer in discriminator.buffers() if buffer.is_floating_point()],
    }


if __name__ == "__main__":
    narrow_networks(pytest.MonkeyPatch())
    with ranks.joined(CPU):
        results = {name: outcome(*case) for name, case in (CASES | DCGAN_CASES).items()}
        torch.save(results, f"rank{ranks.index()}.pt")
