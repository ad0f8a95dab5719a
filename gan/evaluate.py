"""python -m gan.evaluate"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from gan import cli
from gan.presets import NAMED_DATA
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.sampling import restore_generator
from gan.run.scoring import Scorer
from gan.system.errors import UserError
from gan.system.runtime import choose_device, choose_runtime


def evaluate(
    run: cli.RunArgument,
    samples: cli.Samples = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
    data: Annotated[
        Path | None, Option(exists=True, help="Where your own training images are now, if they moved.")
    ] = None,
    data_root: cli.DataRoot = None,
    device: cli.Device = "auto",
) -> None:
    """Score a run's latest checkpoint. The result goes to scores.json, and joins scores.jsonl."""
    folder = RunFolder(run)
    config, state = checkpoint.load(folder.checkpoint)
    if data and config.data in NAMED_DATA:
        raise UserError(f"--data is for runs on your own images, and this one is on {config.data}.")
    config = replace(config, **cli.given(score_samples=samples, data=data and str(data.resolve())))
    setup = state.get("setup")
    runtime = choose_runtime(choose_device(device), data_root, extractor, extractor_weights, setup)
    generator = restore_generator(config, state, runtime.device)
    scores = Scorer(config, runtime).score(folder, state["step"], generator)
    if "errors" in scores:
        raise UserError("\n".join(scores["errors"]))


app = cli.command(evaluate)

if __name__ == "__main__":
    app()
