"""A run under way: steps, log rows, saves, scores and the ways it can stop."""

import math
import shlex
from typing import Any

from gan.kinds.base import Kind
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.logbook import Logbook
from gan.run.sampling import Sampler
from gan.run.scoring import SCORE_NAMES, Scorer, describe
from gan.system import ranks
from gan.system.console import progress, say, warn
from gan.system.errors import Diverged, Interrupted
from gan.system.files import write_json
from gan.training import signals
from gan.training.trainer import Trainer
from gan.training.window import LossWindow


class Loop:
    def __init__(self, trainer: Trainer, kind: Kind, run: RunFolder) -> None:
        self.trainer, self.kind, self.run = trainer, kind, run
        self.config, self.runtime = kind.config, kind.runtime
        self.scorer = Scorer(kind, run)
        self.window = LossWindow(trainer.device)
        self.save_every = self.runtime.save_every or min(1_000, max(self.config.steps // 5, 50))
        self.saved_step = 0
        self.logbook: Logbook | None = None  # only rank 0 has one

    def restore(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.window.load_state_dict(state["window"])
        self.saved_step = self.trainer.step

    def finish(self) -> None:
        config, trainer = self.config, self.trainer
        network = f"{config.network}, {config.kind} of {' x '.join(map(str, config.sample_shape))}"
        say(f"{config.method} on {config.data} ({network}), on {trainer.device}, in {self.run.path}")
        if self.runtime.compile:
            trainer.compile()
        self._write_checkpoint()  # first of all, so that whatever is in the folder can be resumed
        if ranks.index() == 0:
            self.scorer.set_apart_outdated(trainer.step)
            self.logbook = Logbook(self.run, self.kind, trainer.step)
            self.logbook.snapshot(trainer.state_dict())
        stretch = config.score_every or config.steps
        while trainer.step < config.steps:
            if config.score_every and trainer.step and trainer.step % stretch == 0:
                self._score()
            self._advance_to(min(config.steps, (trainer.step // stretch + 1) * stretch))
        if self.window.count:
            self._log()
        self._draw()
        self._score()
        say(f"Pictures: {self.run.samples_picture} and {self.run.progress_picture}")

    def _advance_to(self, end: int) -> None:
        trainer, note = self.trainer, ""
        with signals.deferred() as received, progress("Training", self.config.steps, trainer.step) as report:
            while trainer.step < end:
                self.window.add(trainer.advance())
                if trainer.step % self.config.log_every == 0:
                    note = self._log()
                report(trainer.step, note)
                stop = ranks.largest(max(received, default=0))
                if stop or trainer.step == end or trainer.step % self.save_every == 0:
                    self._save()
                if stop := stop or (trainer.step == end and ranks.largest(max(received, default=0))):
                    self._draw()
                    message = (
                        f"Stopped and saved at step {trainer.step:,}. To go on: {self._resume_command()}"
                    )
                    raise Interrupted(message, stop)

    def _resume_command(self, *more: str) -> str:
        words = ["--resume", "--out", str(self.run.path), *self.runtime.flags(), *more]
        return f"python -m gan.train {shlex.join(words)}"

    def _finite_means(self) -> dict[str, float]:
        means = self.window.means()
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise self._diverged(f"The {name} loss")
        return means

    def _diverged(self, culprit: str) -> Diverged:
        self._draw()
        command = self._resume_command("--learning-rate", f"{self.config.learning_rate / 4:g}")
        return Diverged(
            f"{culprit} is not finite by step {self.trainer.step:,}, so training stopped. "
            f"The last good checkpoint, of step {self.saved_step:,}, is kept in {self.run.checkpoint}, and "
            f"drawn in {self.run.samples_picture}. To go on from it more gently: {command}"
        )

    def _log(self) -> str:
        means = self._finite_means()
        self.window.clear()
        if self.logbook:
            self.logbook.losses(self.trainer.step, means)
        return "  ".join(f"{name} {mean:.3g}" for name, mean in means.items())

    def _draw(self) -> None:
        if self.logbook:
            self.logbook.draw()

    def _save(self) -> None:
        self._finite_means()
        if ranks.largest(int(not self.trainer.is_finite())):
            raise self._diverged("A weight or an optimiser moment")
        self._write_checkpoint()
        if self.logbook:
            self.run.scores.unlink(missing_ok=True)  # it describes older weights, and stays in the history
            self.logbook.snapshot(self.trainer.state_dict())

    def _state(self) -> dict[str, Any]:
        return self.trainer.state_dict() | {
            "window": self.window.state_dict(),
            "setup": self.runtime.setup(),
            "frame": self.kind.frame,
            "data_count": len(self.kind.real),
            "data_digest": self.kind.digest,
        }

    def _write_checkpoint(self) -> None:
        keep_as = self.run.previous if self.trainer.step > self.saved_step else None
        ranks.from_first(lambda: checkpoint.save(self.run.checkpoint, self.config, self._state(), keep_as))
        self.saved_step = self.trainer.step

    def _score(self) -> None:
        """Always follows a save, so a signal may end it at once and nothing is lost."""
        if not self.logbook or not self.runtime.score:
            return
        step = self.trainer.step
        if scores := self.scorer.known(step):
            say(describe(scores))
            write_json(self.run.scores, scores)
        else:
            say(f"Step {step:,} is saved. Scoring it now; Ctrl-C is safe.")
            scores = self.scorer.score(Sampler(self.kind, self.trainer.state_dict()))
            self.logbook.events.scalars(
                "score", step, {name: scores[name] for name in SCORE_NAMES if name in scores}
            )
        self.scorer.keep_if_best(scores, self._state())
        for error in scores.get("errors", []):
            command = (
                f"python -m gan.evaluate {shlex.join([str(self.run.path), *self.runtime.network_flag()])}"
            )
            warn(f"Scoring failed: {error}\nThe run itself is saved. To score it later: {command}")
