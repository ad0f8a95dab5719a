"""python -m gan.train"""

from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gan import cli
from gan.config import Config, configure, flag, locate_data
from gan.methods import METHODS
from gan.presets import NAMED_DATA
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.system import ranks
from gan.system.errors import UserError
from gan.system.files import first_unused, numbered
from gan.system.runtime import choose_device, choose_runtime
from gan.training import loop

RUNS = Path("runs")
PRESET = "the preset's"


def train(
    data: Annotated[
        str | None,
        Option(help=f"{', '.join(NAMED_DATA)}, a folder of images or an .npz.", show_default="grid"),
    ] = None,
    method: Annotated[str | None, Option(help=f"{', '.join(METHODS)}.", show_default="bures")] = None,
    network: Annotated[
        str | None,
        Option(
            help="For stacked-mnist: conv3 (the default), conv2 or conv4. For other images: dcgan (the "
            "default) or resnet; for stl10 also resnet96."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder.", show_default="a new one under runs/")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out with its own settings; --steps extends it.")
    ] = False,
    steps: Annotated[int | None, Option(help="Training steps in all.", show_default=PRESET)] = None,
    seed: Annotated[int | None, Option(help="Decides the weights and the batches.", show_default="0")] = None,
    batch_size: Annotated[int | None, Option(help="Over all ranks together.", show_default=PRESET)] = None,
    weight: Annotated[
        float | None,
        Option(help="Lambda: 1 for bures, frobenius and gdpp, 10 for wgan-gp, 0.01 for mdgan-v2."),
    ] = None,
    critic_steps: Annotated[
        int | None, Option(help="For wgan-gp: the critic's steps to each of G's.", show_default="5")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Adam's, for all networks.", show_default=PRESET)
    ] = None,
    image_size: Annotated[
        int | None,
        Option(help="Pixels a side, 8 to 256. Your own images default to 32.", show_default=PRESET),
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
) -> None:
    """Train a GAN with the paper's settings and score it. With no options: BuresGAN on Grid.

    Ctrl-C saves and stops. For several GPUs: torchrun --nproc-per-node N -m gan.train
    """
    choices = cli.given(data=data, method=method, network=network, steps=steps, seed=seed, amp=amp or None)
    choices |= cli.given(batch_size=batch_size, learning_rate=learning_rate, image_size=image_size)
    choices |= cli.given(weight=weight, critic_steps=critic_steps)
    choices |= cli.given(log_every=log_every, score_every=score_every, score_samples=samples)
    place = choose_device(device)
    with ranks.joined(place):
        folder = out or ranks.from_first(lambda: _default_folder(configure(**choices), resume))
        run = RunFolder(folder.expanduser())
        config, setup = _resumed(run, choices) if resume else (configure(**choices), None)
        runtime = choose_runtime(place, data_root, extractor, extractor_weights, setup)
        runtime = replace(runtime, compile=compile, save_every=save_every, score=score)
        loop.train(config, run, replace(runtime, data_may_differ=data is not None), resume)


def _default_folder(config: Config, resume: bool) -> Path:
    """The next free name for these settings, or to resume, the last one taken."""
    stem = RUNS / config.name
    return [stem, *takewhile(Path.exists, numbered(stem))][-1] if resume else first_unused(stem)


def _resumed(run: RunFolder, choices: dict[str, Any]) -> tuple[Config, dict[str, Any] | None]:
    """The run's own settings. Only its length, its scoring and the path of moved data may change."""
    saved, state = checkpoint.load(run.checkpoint)
    free = {"steps", "score_every", "score_samples"}
    if "data" in choices:
        choices = choices | {"data": locate_data(choices["data"])}
        if not {saved.data, choices["data"]} & set(NAMED_DATA) and not Path(saved.data).exists():
            free.add("data")
    for field, value in choices.items():
        current = getattr(saved, field)
        if current is None:
            current = getattr(METHODS[saved.method], f"default_{field}", None)
        if field not in free and current is None:
            raise UserError(f"{flag(field)} does not apply to {run.path}, {saved.method} on {saved.network}.")
        if field not in free and value != current:
            raise UserError(
                f"{run.path} has {flag(field)} {current}, which --resume cannot change to {value}."
            )
    config = replace(saved, **{field: choices[field] for field in free & choices.keys()})
    if config.steps < state["step"]:
        raise UserError(f"{run.path} is at step {state['step']:,}, past --steps {config.steps}.")
    return config, state.get("setup")


app = cli.command(train)

if __name__ == "__main__":
    app()
