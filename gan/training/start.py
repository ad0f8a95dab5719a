"""What happens before the first step: the checks, the data, and the weights to start from."""

from pathlib import Path

from gan.config import Config
from gan.kinds import kind_of
from gan.kinds.base import Kind
from gan.methods import with_options
from gan.networks import architecture
from gan.networks.layers import load_weights
from gan.run import checkpoint
from gan.run.checkpoint import Saved
from gan.run.folder import RunFolder
from gan.system import ranks
from gan.system.console import note, warn
from gan.system.errors import UserError
from gan.system.runtime import Runtime
from gan.training.loop import Loop
from gan.training.trainer import Trainer


def train(
    config: Config,
    run: RunFolder,
    runtime: Runtime,
    saved: Saved | None = None,
    data_may_differ: bool = False,
) -> None:
    """Train to `config.steps`, from the start or from `saved`."""
    # Refuse what can be refused before the data loads, which may take minutes.
    config = with_options(config)
    architecture(config, runtime.network)
    donor = checkpoint.load(Path(config.init)) if config.init and not saved else None
    if donor and config.channels is None and (donor.config.kind, donor.config.channels) == (config.kind, 3):
        config = config.changed(channels=3)  # grey images can go on from colour weights
    if not saved:
        ranks.from_first(lambda: _require_free(run, config))
    kind = kind_of(config, runtime, saved.state if saved else None)
    if runtime.score:
        ranks.from_first(lambda: _check_scoring(kind))

    source = kind.load()
    trainer = Trainer(kind.config, source, runtime.device, runtime.network, is_new=not saved)
    if saved:
        _check_data(kind, saved, data_may_differ)
    if donor:
        _take_weights(trainer, donor)

    loop = Loop(trainer, kind, run)
    with run.locked():
        if saved:
            loop.restore(checkpoint.load(saved.path).state)  # again: another process may have moved it on
        else:
            ranks.from_first(lambda: run.clear() if _require_free(run, config) else None)
        loop.finish()


def _require_free(run: RunFolder, config: Config) -> bool:
    """Returns whether the folder holds a start that saved no step, which a new run may replace."""
    if (
        run.checkpoint.is_file()
        and not run.previous.exists()
        and checkpoint.load(run.path).state["step"] == 0
    ):
        return True
    run.require_unused()
    run.require_apart_from(config.data)
    return False


def _check_scoring(kind: Kind) -> None:
    """An extractor that the user chose must load. The default may just be offline, and can come later."""
    try:
        kind.load_scoring()
    except UserError as error:
        if kind.runtime.extractor_is_chosen:
            raise
        best = ", and no best checkpoint will be kept" * bool(kind.config.score_every)
        warn(f"This run will have no FID or IS until gan.evaluate can give them{best}. {error}")


def _check_data(kind: Kind, saved: Saved, may_differ: bool) -> None:
    before, now = saved.state.get("data_count"), len(kind.real)
    if before not in (None, now) or saved.state.get("data_digest", kind.digest) != kind.digest:
        change = "other ones" if before == now else f"{now:,}"
        found = (
            f"This run trained on {before:,} {kind.config.kind}, and {kind.config.data} now gives {change}."
        )
        if not may_differ:
            raise UserError(f"{found} To go on with these, name them with --data.")
        warn(f"{found} It goes on with these, and its earlier scores no longer count.")


def _take_weights(trainer: Trainer, donor: Saved) -> None:
    """The generator must fit. Another method's other networks may not, and then start afresh."""
    taken, theirs = [], donor.config
    for name, network in trainer.networks.items():
        average = donor.state.get("average", {}) if name == "generator" else {}
        try:
            load_weights(network, donor.state["networks"].get(name, {}) | average, name)
            taken.append(f"averaged {name}" if average else name)
        except UserError as error:
            if name == "generator":
                raise UserError(
                    f"--init {donor.path} has --network {theirs.network} for samples of shape "
                    f"{theirs.sample_shape}, and this run {trainer.config.network} for "
                    f"{trainer.config.sample_shape}. {error}"
                ) from None
            warn(f"{donor.path} has no {name} that fits, so that starts afresh.")
    if trainer.average:
        trainer.average.load(trainer.average.live)
    note(f"Starting from the {' and '.join(taken)} of {donor.path}, step {donor.state['step']:,}.")
