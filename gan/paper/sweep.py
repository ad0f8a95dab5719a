"""The runs behind a table: each is found, resumed or started."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gan.config import Config, configure
from gan.kinds import kind_of
from gan.kinds.base import Scores
from gan.methods import METHODS, with_options
from gan.paper import timing
from gan.paper.published import Case
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.scoring import Scorer
from gan.system.console import say, warn
from gan.system.errors import Diverged, UserError
from gan.system.files import read_rows, write_bytes, write_rows
from gan.system.runtime import Runtime
from gan.training import start

DIVERGED: Scores = {"diverged": True}


@dataclass(frozen=True)
class Sweep:
    out: Path
    runtime: Runtime
    overrides: dict[str, Any]  # departures from the presets, the same for every run
    report_only: bool

    def config(self, case: Case, method: str, seed: int) -> Config:
        size = {"batch_size": case.batch_size} if case.batch_size else {}
        config = configure(case.data, case.network, method=method, seed=seed, **size, **self.overrides)
        # The paper scores points only at the end.
        return with_options(config.changed(score_every=0) if config.kind == "points" else config)

    def folder(self, case: Case, config: Config) -> Path:
        """Tables that share a case share its runs. Runs of another length or precision lie apart."""
        steps = f"-{config.steps}steps" if config.steps != configure(case.data, case.network).steps else ""
        return self.out / f"{case.name}{steps}{'-amp' * config.amp}" / f"{config.method}-seed{config.seed}"

    def scorer(self, case: Case, method: str, seed: int) -> Scorer:
        config = self.config(case, method, seed)
        return Scorer(kind_of(config, self.runtime), RunFolder(self.folder(case, config)))

    def is_due(self, case: Case, method: str, seed: int) -> bool:
        """Whether the run has work left. One with other settings in its place is refused."""
        scorer = self.scorer(case, method, seed)
        config, run = scorer.kind.config, scorer.run
        if run.started:
            _require_same(run, config)
        return not (self.report_only or scorer.known(config.steps) or (run.path / "diverged").exists())

    def train(self, case: Case, method: str, seed: int) -> None:
        scorer = self.scorer(case, method, seed)
        config, run = scorer.kind.config, scorer.run
        try:
            if config.score_every:
                scorer.kind.load_scoring()
        except UserError as error:
            raise UserError(f"This table needs scores during training, which would fail: {error}") from None
        saved = checkpoint.load(run.path) if run.started else None
        try:
            start.train(config, run, self.runtime, saved)
        except Diverged as error:
            warn(str(error))
            write_bytes(run.path / "diverged", f"{error}\n".encode())

    def scores(self, case: Case, method: str, seed: int) -> Scores | None:
        """The finished run's scores; None if it has not run or could not be scored."""
        scorer = self.scorer(case, method, seed)
        if scores := scorer.known(scorer.kind.config.steps):
            if missed := scorer.missed_steps():
                warn(f"{scorer.run.path}: its best score leaves out {len(missed)} steps with no such score.")
            return scores | scores.get("best", {})
        return DIVERGED if (scorer.run.path / "diverged").exists() else None

    def timing(self, case: Case, method: str, seed: int) -> Scores | None:
        config, path = self.config(case, method, seed), self.out / "timings.jsonl"
        steps = self.overrides.get("steps", timing.TIMED_STEPS)
        key = {"case": case.name, "method": method, "seed": seed, "steps": steps, "amp": config.amp}
        key["hardware"] = timing.hardware(self.runtime)
        key |= {name: v for name, v in config.options.items() if v != METHODS[method].options[name].default}
        row = next((row for row in read_rows(path) if key.items() <= row.items()), None)
        if row is None and not self.report_only:
            row = key | {"ms": timing.milliseconds_per_step(config, self.runtime, steps)}
            write_rows(path, [*read_rows(path), row])
            say(f"{method} on {case.name}, seed {seed}: {row['ms']:.2f} ms a step")
        return row


def _require_same(run: RunFolder, config: Config) -> None:
    saved = with_options(checkpoint.load(run.path).config).settings()
    for name, value in config.settings().items():
        if saved.get(name) != value and name not in ("score_samples", "score_every"):
            raise UserError(f"{run.path} holds a run with another {name}. Move it, or change --out.")
