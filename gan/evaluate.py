"""python -m gan.evaluate"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from gan import cli
from gan.data.reading import Reading
from gan.kinds import kind_of
from gan.kinds.base import Kind
from gan.presets import NAMED_DATA
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.sampling import Sampler
from gan.run.scoring import Scorer
from gan.system.console import note
from gan.system.errors import UserError
from gan.system.runtime import choose_device, choose_runtime


def evaluate(
    run: cli.RunArgument,
    samples: cli.Samples = None,
    extractor: cli.ExtractorName = None,
    extractor_weights: cli.ExtractorWeights = None,
    data: Annotated[
        Path | None,
        Option(exists=True, help="Where your own training data is now, or other data to score against."),
    ] = None,
    array: cli.ArrayName = None,
    pixel_range: cli.PixelRange = None,
    fourth_channel: cli.FourthChannel = None,
    header: cli.Header = None,
    network: cli.Network = None,
    data_root: cli.DataRoot = None,
    device: cli.Device = "auto",
) -> None:
    """Score a run. Every score joins scores.jsonl, and scores.json has the latest on its own data."""
    run = run.expanduser()
    saved = checkpoint.load(run)
    folder = RunFolder(saved.path.parent)
    given = Reading(array=array, pixel_range=pixel_range, fourth_channel=fourth_channel, header=header)
    if (data or given.flags()) and saved.config.data in NAMED_DATA:
        raise UserError(
            f"--data and the flags for reading it are for runs on your own data, and this one is on "
            f"{saved.config.data}. gan.score compares a run with anything."
        )
    config = saved.config.changed(**cli.given(data=data and str(data.resolve()), score_samples=samples))
    runtime = choose_runtime(
        choose_device(device), data_root, extractor, extractor_weights, saved.state.get("setup")
    )
    runtime = replace(runtime, network=network)
    kind = kind_of(config, runtime, saved.state, saved.config.reading_of(config.data, given))
    cli.require_extractor_applies(kind, extractor, extractor_weights)
    sampler = Sampler(kind, saved.state)
    if runtime.extractor_is_chosen:  # a failure of the default one comes later, beside the scores that work
        kind.load_scoring()
    if config.data != saved.config.data and saved.config.reading.flags():
        with suppress(UserError):  # the run's flags also hold for its own data in a new place
            moved = kind_of(config, runtime, saved.state, saved.config.reading_of(saved.config.data, given))
            kind = moved if _is_training_data(moved, saved) else kind
    own = _is_training_data(kind, saved)
    latest = run.is_dir() or saved.path == folder.checkpoint
    scores = Scorer(kind, folder).score(sampler, None if own else "other data", latest)
    if not own:
        note(f"That is not the data that the run trained on, so the score is only in {folder.score_history}.")
    if "errors" in scores:
        raise UserError("\n".join(scores["errors"]))


def _is_training_data(kind: Kind, saved: checkpoint.Saved) -> bool:
    """By content. Without a digest, by the path or, if the data has left that, by the count."""
    if "data_digest" in saved.state:
        return bool(saved.state["data_digest"] == kind.digest)
    before, now = saved.config, kind.config
    if before.data in NAMED_DATA:
        return True
    same_place = now.data == before.data or not Path(before.data).exists()
    same_count = saved.state["data_count"] in (None, len(kind.real))
    return same_place and same_count and kind.reading.array == before.array


app = cli.command(evaluate)

if __name__ == "__main__":
    app()
