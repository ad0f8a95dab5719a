"""One training step of any method: walk its phases and move the networks that each names."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam

from gan.config import Config
from gan.data.draws import Draws, Source, layers_seeded, seed_for
from gan.methods import METHODS
from gan.methods.base import Losses, Phase
from gan.networks import architecture
from gan.networks.layers import load_weights
from gan.system import ranks
from gan.training.average import Average


class Trainer:
    def __init__(
        self,
        config: Config,
        source: Source,
        device: torch.device,
        network: str | None = None,
        is_new: bool = True,
    ) -> None:
        """`network` is --network, which a config with the user's own one needs."""
        self.config = config
        self.device = device
        self.step = 0
        self.draws = Draws(source, config.batch_size, config.latent_size, config.seed, device)
        method = METHODS[config.method]
        family = architecture(config, network, method.uses_features, is_new)
        with layers_seeded(seed_for("weights", config.seed), device):
            self.networks = method.build(family)
        self.parameters: dict[str, list[Tensor]] = {}
        self.optimizers: dict[str, Adam] = {}
        for name, module in self.networks.items():
            module.to(device, memory_format=family.memory_format)  # type: ignore[call-overload]
            self.parameters[name] = [p for p in module.parameters() if p.requires_grad]
            self.optimizers[name] = Adam(
                self.parameters[name],
                config.learning_rate,
                (config.beta1, config.beta2),
                eps=1e-7,
                fused=True,
            )
        self.method = method(config, self.networks, self.optimizers)
        self.phases = self.method.phases()
        self.average = Average(self.networks["generator"], config.ema) if config.ema else None
        self._compiled = False

    def compile(self, **options: Any) -> None:
        """Compile the networks in place, which leaves the names in a checkpoint as they are."""
        self._compiled = True
        for name, network in self.networks.items():
            if name not in self.method.differentiated_twice:
                network.compile(dynamic=False, **options)

    def advance(self) -> Losses:
        """Take one step and return its losses, still on the device. A repeated phase reports its last."""
        self.draws.seek(self.step)
        if self.config.linear_decay:
            for optimizer in self.optimizers.values():
                optimizer.param_groups[0]["lr"] = self.config.learning_rate * (
                    1 - self.step / self.config.steps
                )
        losses: Losses = {}
        for phase in self.phases:
            losses |= self.run_phase(phase)
        self.step += 1
        if self.average:
            self.average.update(self.step)
        return losses

    def run_phase(self, phase: Phase) -> Losses:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.amp, cache_enabled=False):
            losses = phase.losses(self.draws)
        moved: list[Tensor] = []
        gradients: list[Tensor] = []
        for position, (loss, names) in enumerate(phase.moves.items(), start=1):
            parameters = [p for name in names for p in self.parameters[name]]
            # A compiled backward that first runs without keeping its graph can never keep it, and D's must.
            keep = self._compiled or position < len(phase.moves)
            gradients += torch.autograd.grad(
                losses[loss], parameters, retain_graph=keep, materialize_grads=True
            )
            moved += parameters
        for p, gradient in zip(moved, ranks.mean_of_each(gradients), strict=True):
            # Fused Adam walks raw memory, so a gradient must be laid out as its parameter is.
            p.grad = gradient if gradient.stride() == p.stride() else torch.empty_like(p).copy_(gradient)
        for names in phase.moves.values():
            for name in names:
                self.optimizers[name].step()
        return {name: loss.detach() for name, loss in losses.items()}

    def is_finite(self) -> bool:
        """Whether all weights, statistics and Adam moments are finite. This waits for the device."""
        tensors = [t for network in self.networks.values() for t in network.state_dict().values()]
        tensors += [
            s["exp_avg_sq"] for optimizer in self.optimizers.values() for s in optimizer.state.values()
        ]
        return bool(torch.stack([t.isfinite().all() for t in tensors]).all())

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "networks": {name: network.state_dict() for name, network in self.networks.items()},
            "optimizers": {name: adam.state_dict()["state"] for name, adam in self.optimizers.items()},
            "average": self.average.weights if self.average else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, network in self.networks.items():
            load_weights(network, state["networks"][name], name)
            # The hyperparameters come from the config, so the file does not depend on torch's version.
            adam = self.optimizers[name]
            adam.load_state_dict({**adam.state_dict(), "state": state["optimizers"][name]})
        if self.average:
            self.average.load(state["average"])
