"""The training methods, by the name that `--method` takes."""

from __future__ import annotations

from gan.config import Config
from gan.methods.alt_bures import AltBuresGan
from gan.methods.base import Method
from gan.methods.bures import BuresGan
from gan.methods.frobenius import FrobeniusGan
from gan.methods.gdpp import Gdpp
from gan.methods.mdgan_v1 import MdganV1
from gan.methods.mdgan_v2 import MdganV2
from gan.methods.pacgan2 import PacGan2
from gan.methods.standard import StandardGan
from gan.methods.unrolled import UnrolledGan
from gan.methods.veegan import Veegan
from gan.methods.wgan_gp import WganGp
from gan.system.errors import UserError

METHODS: dict[str, type[Method]] = {
    "gan": StandardGan,
    "bures": BuresGan,
    "alt-bures": AltBuresGan,
    "frobenius": FrobeniusGan,
    "gdpp": Gdpp,
    "pacgan2": PacGan2,
    "wgan-gp": WganGp,
    "unrolled": UnrolledGan,
    "mdgan-v1": MdganV1,
    "mdgan-v2": MdganV2,
    "veegan": Veegan,
}


def method_for(config: Config) -> type[Method]:
    if config.method not in METHODS:
        raise UserError(f"--method must be one of {', '.join(METHODS)}, not '{config.method}'.")
    method = METHODS[config.method]
    if config.weight is not None and method.default_weight is None:
        raise UserError(f"--weight does not apply to {config.method}, which has no lambda.")
    if config.critic_steps is not None and method.default_critic_steps is None:
        raise UserError(f"--critic-steps does not apply to {config.method}, which has no critic.")
    return method
