"""The user's own architecture, named as package.module:Class. Each part is tried once before it is used."""

import importlib
import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gan.config import Config
from gan.networks.layers import batch_norms
from gan.system.errors import UserError

_ROWS = 3
# Operations that leave an output's bounds as they are, by their names in autograd.
_BOUNDS_KEPT = re.compile(
    r"(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Permute|T(ranspose)?$|Clone|ToCopy|Alias|Select|Slice|Mean|Upsample"
)
_LOGITS = ("Sigmoid", "Hardsigmoid", "Softmax"), "Return the logits: the loss has its own sigmoid."
_WRONG_ENDINGS = {
    "discriminator": _LOGITS,
    "joint_discriminator": _LOGITS,
    "images": (("Sigmoid", "Hardsigmoid", "Softmax", "Relu"), "Images run from -1 to 1, so end in a tanh."),
    "points": (
        ("Tanh", "Hardtanh", "Sigmoid", "Hardsigmoid", "Softmax", "Relu"),
        "Points are not bounded, so end in a linear layer.",
    ),
}


def _last_operation(output: Tensor) -> str:
    node = output.grad_fn
    while node and _BOUNDS_KEPT.match(node.name().partition("Backward")[0]):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""


class OwnArchitecture:
    memory_format = torch.contiguous_format  # their code may call `view`

    def __init__(self, name: str, config: Config, uses_features: bool, is_new: bool) -> None:
        """Only a new run's endings are checked, so that a stored run always opens."""
        self.kind, self.is_new = config.kind, is_new
        self.name, self.method, self.uses_features = name, config.method, uses_features
        self.shape, self.latent = config.sample_shape, (config.latent_size,)
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            raise UserError(f"--network takes package.module:Class, with no / or .py, not '{name}'.")
        module, _, class_name = name.partition(":")
        with self._running("importing it"):
            kind = getattr(importlib.import_module(module), class_name)
        with self._running(f"{class_name}(shape, latent_size)"):
            self.theirs = kind(config.sample_shape, config.latent_size)

    def generator(self) -> nn.Module:
        return self._tried("generator", self._build("generator"), [self.latent], self.shape)

    def encoder(self) -> nn.Module:
        return self._tried("encoder", self._build("encoder"), [self.shape], self.latent)

    def reconstructor(self) -> nn.Module:
        return self._tried("reconstructor", self._build("reconstructor"), [self.shape], self.latent)

    def joint_discriminator(self) -> nn.Module:
        network = self._build("joint_discriminator")
        network.register_forward_hook(lambda _, inputs, logits: logits.flatten().float())
        return self._tried("joint_discriminator", network, [self.latent, self.shape], ())

    def discriminator(self, pack: int = 1, with_batch_norm: bool = True) -> nn.Module:
        takes = inspect.signature(self._builder("discriminator")).parameters
        if pack != 1 and "pack" not in takes:
            raise self._lacks("discriminator(pack), which judges `pack` samples joined on axis 1")
        asked = {"pack": pack, "with_batch_norm": with_batch_norm}
        network = self._build("discriminator", **{name: asked[name] for name in asked if name in takes})
        if not with_batch_norm and batch_norms(network):
            raise self._lacks(
                "a discriminator without batch norm, as from discriminator(with_batch_norm=False)"
            )
        network.register_forward_hook(self._logits_and_features)
        return self._tried("discriminator", network, [(pack * self.shape[0], *self.shape[1:])], ())

    def _logits_and_features(self, _: nn.Module, inputs: Any, output: Any) -> tuple[Tensor, Tensor]:
        if isinstance(output, Tensor) and self.uses_features:
            raise self._lacks("a discriminator that returns (logits, features)")
        logits, features = (output, output) if isinstance(output, Tensor) else output
        if len(features) != len(inputs[0]):
            raise UserError(f"{self.name}: the discriminator's features need one row for each sample.")
        return logits.flatten().float(), features.reshape(len(features), -1)

    def _builder(self, part: str) -> Any:
        builder = getattr(self.theirs, part, None)
        if not callable(builder) or isinstance(builder, nn.Module):
            raise self._lacks(f"a method {part}() that builds that network")
        return builder

    def _build(self, part: str, **options: Any) -> nn.Module:
        with self._running(f"{part}()"):
            network = self._builder(part)(**options)
        if not isinstance(network, nn.Module) or not any(p.requires_grad for p in network.parameters()):
            raise UserError(f"{self.name}: {part}() must return an nn.Module with weights to train.")
        network.register_forward_pre_hook(lambda _, inputs: tuple(x.contiguous() for x in inputs))
        return network

    @torch.enable_grad()
    def _tried(
        self, part: str, network: nn.Module, inputs: list[tuple[int, ...]], output: tuple[int, ...]
    ) -> nn.Module:
        shapes, wanted = [(_ROWS, *shape) for shape in inputs], (_ROWS, *output)
        flag = " by --latent-size" * (part == "generator")
        with self._running(f"its {part}, given shape {' and '.join(map(str, shapes))}{flag},"):
            result = network.cpu().eval()(*map(torch.randn, shapes))
            result = result[0] if part == "discriminator" else result
            found = tuple(result.shape)
        if found != wanted:
            raise UserError(
                f"{self.name}: its {part} must give shape {wanted} for {_ROWS} inputs, not {found}."
            )
        endings, cure = _WRONG_ENDINGS.get(self.kind if part == "generator" else part, ((), ""))
        if self.is_new and (ending := _last_operation(result)) in endings:
            raise UserError(f"{self.name}: its {part} ends in a {ending.lower()}. {cure}")
        return network.train()

    def _lacks(self, what: str) -> UserError:
        return UserError(f"--method {self.method} needs {what}, which {self.name} does not have.")

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # their code can fail in any way
            module = self.name.partition(":")[0]
            frames = traceback.walk_tb(error.__traceback__)
            theirs = [(f.f_code.co_filename, n) for f, n in frames if f.f_globals.get("__name__") == module]
            place = " ({}, line {})".format(*theirs[-1]) if theirs else ""
            raise UserError(f"{self.name}: {what} failed{place}: {type(error).__name__}: {error}") from error
