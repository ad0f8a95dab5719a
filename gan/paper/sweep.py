"""The runs behind a table: each is found, resumed or started."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gan.config import Config, configure
from gan.paper import timing
from gan.paper.published import Case
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.scoring import Scorer, Scores
from gan.system.console import say, warn
from gan.system.errors import Diverged, UserError
from gan.system.files import read_rows, write_rows
from gan.system.runtime import Runtime
from gan.training import loop

DIVERGED: Scores = {"diverged": True}


@dataclass(frozen=True)
class Sweep:
    out: Path
    runtime: Runtime
    overrides: dict[str, Any]  # departures from the presets, the same for every run
    report_only: bool

    def config(self, case: Case, method: str, seed: int) -> Config:
        size = {"batch_size": case.batch_size} if case.batch_size else {}
        return configure(case.data, case.network, method=method, seed=seed, **size, **self.overrides)

    def folder(self, case: Case, config: Config) -> Path:
        """Tables that share a case share its runs. Runs of another length or precision lie apart."""
        steps = f"-{config.steps}steps" if config.steps != configure(case.data, case.network).steps else ""
        return self.out / f"{case.name}{steps}{'-amp' * config.amp}" / f"{config.method}-seed{config.seed}"

    def scores(self, case: Case, method: str, seed: int) -> Scores | None:
        """The finished run's scores; None if it has not run or could not be scored."""
        config = self.config(case, method, seed)
        run = RunFolder(self.folder(case, config))
        scorer, started, diverged = (
            Scorer(config, self.runtime),
            run.checkpoint.exists(),
            run.path / "diverged",
        )
        if started:
            _require_same(run, config)
        if not scorer.known(run, config.steps) and not self.report_only and not diverged.exists():
            if obstacle := scorer.obstacle_to_best():
                raise UserError(f"This table needs scores during training, which would fail: {obstacle}")
            try:
                loop.train(config, run, self.runtime, resume=started)
            except Diverged as error:
                warn(str(error))
                diverged.write_text(f"{error}\n", encoding="utf-8")
        if scores := scorer.known(run, config.steps):
            if missed := scorer.missed_steps(run):
                warn(f"{run.path}: its best score leaves out {len(missed)} steps with no such score.")
            return scores | scores.get("best", {})
        return DIVERGED if diverged.exists() else None

    def timing(self, case: Case, method: str, seed: int) -> Scores | None:
        config, path = self.config(case, method, seed), self.out / "timings.jsonl"
        steps = self.overrides.get("steps", timing.TIMED_STEPS)
        key = {"case": case.name, "method": method, "seed": seed, "steps": steps, "amp": config.amp}
        key["hardware"] = timing.hardware(self.runtime)
        row = next((row for row in read_rows(path) if key.items() <= row.items()), None)
        if row is None and not self.report_only:
            row = key | {"ms": timing.milliseconds_per_step(config, self.runtime, steps)}
            write_rows(path, [*read_rows(path), row])
            say(f"{method} on {case.name}, seed {seed}: {row['ms']:.2f} ms a step")
        return row


def _require_same(run: RunFolder, config: Config) -> None:
    saved, state = checkpoint.load(run.checkpoint)
    if checkpoint.method_has_changed(saved, state):
        raise UserError(f"{run.path} was trained by an older {saved.method}. Move it, or change --out.")
    different = [field for field, value in vars(config).items() if getattr(saved, field) != value]
    if different := [field for field in different if field != "score_samples"]:
        raise UserError(f"{run.path} holds a run with another {different[0]}. Move it, or change --out.")
