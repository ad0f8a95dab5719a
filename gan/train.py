"""python -m gan.train"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from inspect import Parameter
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gan import cli
from gan.config import Config, configure, flag, locate_data
from gan.data.reading import FLAGS, Reading
from gan.kinds import kind_of
from gan.methods import METHODS, owners, with_options
from gan.presets import NAMED_DATA
from gan.run import checkpoint
from gan.run.checkpoint import Saved
from gan.run.folder import RunFolder
from gan.system import ranks
from gan.system.errors import UserError
from gan.system.files import first_unused, numbered
from gan.system.runtime import choose_device, choose_runtime
from gan.training import start

RUNS = Path("runs")
PRESET = "the preset's"


def train(
    data: Annotated[
        str | None,
        Option(
            help=f"{', '.join(NAMED_DATA)}, a folder or .zip of images, a .csv, .npz, .npy or .pt.",
            show_default="grid",
        ),
    ] = None,
    method: Annotated[str | None, Option(help=f"{', '.join(METHODS)}.", show_default="bures")] = None,
    network: Annotated[
        str | None,
        Option(
            help="For stacked-mnist: conv3 (the default), conv2 or conv4. For other images: dcgan (the "
            "default) or resnet; for stl10 also resnet96. Your own: package.module:Class."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder.", show_default="a new one under runs/")] = None,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Continue the run in --out with its own settings, but for --steps and --learning-rate.",
        ),
    ] = False,
    steps: Annotated[int | None, Option(help="Training steps in all.", show_default=PRESET)] = None,
    seed: Annotated[int | None, Option(help="Decides the weights and the batches.", show_default="0")] = None,
    batch_size: Annotated[int | None, Option(help="Over all ranks together.", show_default=PRESET)] = None,
    learning_rate: Annotated[
        float | None, Option(help="Adam's, for all networks.", show_default=PRESET)
    ] = None,
    image_size: Annotated[
        int | None,
        Option(help="Pixels a side, 8 to 256. Your own images default to 32.", show_default=PRESET),
    ] = None,
    latent_size: Annotated[int | None, Option(help="The generator's inputs.", show_default=PRESET)] = None,
    array: cli.ArrayName = None,
    pixel_range: cli.PixelRange = None,
    fourth_channel: cli.FourthChannel = None,
    header: cli.Header = None,
    ema: Annotated[
        float | None,
        Option(metavar="DECAY", help="Sample and score a moving average of G's weights, such as 0.999."),
    ] = None,
    init: Annotated[
        Path | None,
        Option(metavar="RUN", help="Start from the weights of this run folder or checkpoint file."),
    ] = None,
    data_root: cli.DataRoot = None,
    device: cli.Device = "auto",
    amp: cli.Amp = False,
    compile: cli.Compile = False,
    log_every: Annotated[int | None, Option(help="Steps in each log row.", show_default=PRESET)] = None,
    save_every: Annotated[
        int | None,
        Option(min=1, help="Steps between checkpoints.", show_default="1000; fewer in a short run"),
    ] = None,
    score: Annotated[bool, Option(help="Score the run. gan.evaluate can also do it later.")] = True,
    score_every: Annotated[
        int | None, Option(help="Steps between scores; 0 scores only the end.", show_default=PRESET)
    ] = None,
    samples: cli.Samples = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
    **method_options: Any,
) -> None:
    """Train a GAN with the paper's settings and score it. With no options: BuresGAN on Grid.

    Ctrl-C saves and stops. For several GPUs: torchrun --nproc-per-node N -m gan.train
    """
    choices = Reading(
        array=array, pixel_range=pixel_range, fourth_channel=fourth_channel, header=header
    ).flags()
    choices |= cli.given(data=None if data is None else locate_data(data), latent_size=latent_size)
    choices |= cli.given(method=method, network=network, steps=steps, seed=seed, amp=amp or None, ema=ema)
    choices |= cli.given(batch_size=batch_size, learning_rate=learning_rate, image_size=image_size)
    choices |= cli.given(log_every=log_every, score_every=score_every, score_samples=samples)
    choices |= cli.given(init=init and str(init.expanduser().resolve()), **method_options)
    place = choose_device(device)
    with ranks.joined(place):
        folder = out or ranks.from_first(lambda: _default_folder(configure(**choices), resume))
        run = RunFolder(folder.expanduser())
        if resume and run.path.is_file():
            raise UserError("--resume takes a run's folder as --out. To start from a checkpoint, use --init.")
        saved = checkpoint.load(run.path) if resume else None
        config = _resumed(saved, choices) if saved else configure(**choices)
        runtime = choose_runtime(
            place, data_root, extractor, extractor_weights, saved.state.get("setup") if saved else None
        )
        runtime = replace(runtime, compile=compile, save_every=save_every, score=score, network=network)
        cli.require_extractor_applies(kind_of(config, runtime), extractor, extractor_weights)
        start.train(config, run, runtime, saved, data_may_differ=data is not None)


def _default_folder(config: Config, resume: bool) -> Path:
    """The next free name for these settings, or to resume, the last one taken."""
    stem = RUNS / config.name
    return [stem, *takewhile(Path.exists, numbered(stem))][-1] if resume else first_unused(stem)


def _resumed(saved: Saved, choices: dict[str, Any]) -> Config:
    """The run's own settings, but for those that may change."""
    config, run = with_options(saved.config), saved.path.parent
    free = {"steps", "learning_rate", "score_every", "score_samples"}
    if config.data not in NAMED_DATA:
        free |= set(FLAGS)  # the run notices if they change its data
        if choices.get("data") not in NAMED_DATA and not Path(config.data).exists():
            free.add("data")
    choices.pop("network", None)  # the run keeps its own, and building it checks the flag
    settings = config.settings()
    for name in choices.keys() - free:
        if name not in settings:
            raise UserError(f"{flag(name)} does not apply to {run}, {config.method} on {config.network}.")
        if choices[name] != settings[name]:
            held = f"no {flag(name)}" if settings[name] is None else f"{flag(name)} {settings[name]}"
            cure = " Its own data is still there, so leave --data out." * (name == "data")
            raise UserError(f"{run} has {held}, which --resume cannot change to {choices[name]}.{cure}")
    config = config.changed(**choices)
    if config.steps < saved.state["step"]:
        raise UserError(f"{run} is at step {saved.state['step']:,}, past --steps {config.steps}.")
    return config


def _method_flags() -> Iterator[Parameter]:
    """One flag for each option that a method declares."""
    for name in dict.fromkeys(name for method in METHODS.values() for name in method.options):
        by_default = defaultdict(list)
        for method, option in owners(name).items():
            on_points = "" if option.on_points is None else f" ({option.on_points:g} on points)"
            by_default[f"{option.default:g}{on_points}"].append(method)
        defaults = "; ".join(f"{default} for {', '.join(names)}" for default, names in by_default.items())
        kind = Annotated[type(option.default) | None, Option(help=f"{option.meaning}: {defaults}.")]  # type: ignore[valid-type]
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)


app = cli.command(train, list(_method_flags()))

if __name__ == "__main__":
    app()
