"""The training methods, by the name that `--method` takes."""

from dataclasses import replace

from gan.config import Config, flag, require_within
from gan.methods.alt_bures import AltBuresGan
from gan.methods.base import Method, Option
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


def owners(option: str) -> dict[str, Option]:
    """An option as each method that has it declares it."""
    return {name: method.options[option] for name, method in METHODS.items() if option in method.options}


def with_options(config: Config) -> Config:
    """`config` with every option of its method checked and spelled out, so that a run keeps them."""
    if config.method not in METHODS:
        raise UserError(f"--method must be one of {', '.join(METHODS)}, not '{config.method}'.")
    method = METHODS[config.method]
    for name, value in config.options.items():
        if name not in method.options:
            raise UserError(
                f"{flag(name)} does not apply to {config.method}, only to {', '.join(owners(name))}."
            )
        require_within(name, value, method.options[name].low, method.options[name].high)
    return replace(config, options=method.settings_for(config))
