"""A whole run: steps, log rows, saves, scores and the ways it can stop."""

from __future__ import annotations

import math
import shlex
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict

from gan.config import Config
from gan.data import load_source
from gan.methods import method_for
from gan.networks import architecture
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.logbook import Logbook
from gan.run.scoring import SCORE_NAMES, Scorer, describe
from gan.system import ranks
from gan.system.console import progress, say, warn
from gan.system.errors import Diverged, Interrupted, UserError
from gan.system.files import write_json
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer
from gan.training.window import LossWindow


def train(config: Config, run: RunFolder, runtime: Runtime, resume: bool = False) -> None:
    """Train to `config.steps`, from the start or from the run's checkpoint."""
    # Refuse what can be refused before the data loads, which may take minutes.
    method_for(config)
    architecture(config)
    if not resume:
        ranks.from_first(run.require_unused)
        ranks.from_first(lambda: run.require_apart_from(config.data))
    source = load_source(config, runtime)
    loop = _Loop(Trainer(config, source, runtime.device), run, runtime, Scorer(config, runtime, source))
    with run.locked():
        if resume:
            loop.restore()
        else:
            ranks.from_first(run.require_unused)
        loop.finish()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM instead of acting on them, so that a step is never cut in half."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(stop, lambda number, _: received.append(number)) for stop in stops]
    try:
        yield received
    finally:
        for stop, handler in zip(stops, previous, strict=True):
            signal.signal(stop, handler)


class _Loop:
    def __init__(self, trainer: Trainer, run: RunFolder, runtime: Runtime, scorer: Scorer) -> None:
        self.trainer, self.run, self.runtime, self.scorer = trainer, run, runtime, scorer
        self.config = trainer.config
        self.generator = trainer.networks["generator"]
        self.window = LossWindow(trainer.device)
        self.save_every = runtime.save_every or min(1_000, max(self.config.steps // 5, 50))
        self.saved_step = 0
        self.first_version = checkpoint.FORMAT_VERSION
        self.logbook: Logbook | None = None

    def restore(self) -> None:
        _, state = checkpoint.load(self.run.checkpoint)
        before, now = state.get("images"), self.scorer.image_count()
        if before not in (None, now) and not self.runtime.data_may_differ:
            raise UserError(
                f"This run trained on {before:,} images, and {self.config.data} now has {now:,}. "
                "To go on with these, name them with --data."
            )
        self.trainer.load_state_dict(state)
        self.window.load_state_dict(state["window"])
        self.first_version = checkpoint.first_version(state)
        self.saved_step = self.trainer.step

    def finish(self) -> None:
        config, trainer = self.config, self.trainer
        network = config.network + ("" if config.is_points else f", {config.image_size} pixels")
        say(f"{config.method} on {config.data} ({network}), on {trainer.device}, in {self.run.path}")
        if self.runtime.compile:
            trainer.compile()
        if self.runtime.score and ranks.index() == 0 and (obstacle := self.scorer.obstacle_to_best()):
            warn(f"Scores during training will fail, so the best one will be unknown: {obstacle}")
        self._write_checkpoint()  # first of all, so that whatever is in the folder can be resumed
        if ranks.index() == 0:
            write_json(self.run.config, asdict(config))
            self.logbook = Logbook(self.run, config, trainer.step)
            self.logbook.snapshot(trainer.step, self.generator)
        with closing(self.logbook) if self.logbook else nullcontext():
            stretch = config.score_every or config.steps
            while trainer.step < config.steps:
                if config.score_every and trainer.step and trainer.step % stretch == 0:
                    self._score()
                self._advance_to(min(config.steps, (trainer.step // stretch + 1) * stretch))
            if self.window.count:
                self._log()
            if self.logbook:
                self.logbook.draw(trainer.step, self.generator)
            self._score()
        say(f"Pictures: {self.run.samples_picture} and {self.run.progress_picture}")

    def _advance_to(self, end: int) -> None:
        trainer, note = self.trainer, ""
        with _deferred_signals() as received, progress("Training", self.config.steps, trainer.step) as report:
            while trainer.step < end:
                self.window.add(trainer.advance())
                if trainer.step % self.config.log_every == 0:
                    note = self._log()
                report(trainer.step, note)
                stop = ranks.largest(max(received, default=0))
                if stop or trainer.step == end or trainer.step % self.save_every == 0:
                    self._save()
                if stop := stop or (trainer.step == end and ranks.largest(max(received, default=0))):
                    if self.logbook:
                        self.logbook.draw(trainer.step, self.generator)
                    words = ["--resume", "--out", str(self.run.path), *self.runtime.flags()]
                    command = f"python -m gan.train {shlex.join(words)}"
                    raise Interrupted(
                        f"Stopped and saved at step {trainer.step:,}. To go on: {command}", stop
                    )

    def _finite_means(self) -> dict[str, float]:
        means = self.window.means()
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(f"The {name} loss")
        return means

    def _diverged(self, culprit: str) -> Diverged:
        return Diverged(
            f"{culprit} is not finite by step {self.trainer.step:,}, so training stopped. "
            f"The last good checkpoint, of step {self.saved_step:,}, is kept in {self.run.checkpoint}."
        )

    def _log(self) -> str:
        means = self._finite_means()
        self.window.clear()
        if self.logbook:
            self.logbook.losses(self.trainer.step, means)
        return "  ".join(f"{name} {mean:.3g}" for name, mean in means.items())

    def _save(self) -> None:
        self._finite_means()
        if ranks.largest(int(not self.trainer.is_finite())):
            raise self._diverged("A weight or an optimiser moment")
        self._write_checkpoint()
        if self.logbook:
            self.run.scores.unlink(missing_ok=True)  # it describes older weights, and stays in the history
            self.logbook.snapshot(self.trainer.step, self.generator)

    def _write_checkpoint(self) -> None:
        state = self.trainer.state_dict() | {
            "window": self.window.state_dict(),
            "setup": self.runtime.setup(),
            "images": self.scorer.image_count(),
            "first_format_version": self.first_version,
        }
        ranks.from_first(lambda: checkpoint.save(self.run.checkpoint, self.config, state))
        self.saved_step = self.trainer.step

    def _score(self) -> None:
        """Always follows a save, so a signal may end it at once and nothing is lost."""
        if not self.logbook or not self.runtime.score:
            return
        step = self.trainer.step
        if scores := self.scorer.known(self.run, step):
            say(describe(scores))
            write_json(self.run.scores, scores)
            return
        if not self.config.is_points:
            say(f"Step {step:,} is saved. Scoring it now; Ctrl-C is safe.")
        scores = self.scorer.score(self.run, step, self.generator)
        self.logbook.scalars("score", step, {name: scores[name] for name in SCORE_NAMES if name in scores})
        for error in scores.get("errors", []):
            command = f"python -m gan.evaluate {shlex.quote(str(self.run.path))}"
            warn(f"Scoring failed: {error}\nThe run itself is saved. To score it later: {command}")
