"""How a run's scores are taken, stored and worded."""

from typing import Any

from gan.kinds.base import Kind, Scores
from gan.run import checkpoint
from gan.run.folder import RunFolder
from gan.run.sampling import Sampler
from gan.system.console import note, say, warn
from gan.system.errors import Damaged, UserError
from gan.system.files import first_unused, read_rows, write_json, write_rows

SCORE_NAMES = {
    "modes": "modes {modes}",
    "high_quality": "{high_quality:.1%} within 3 sigma",
    "kl": "KL {kl:.3f}",
    "is": "IS {is:.2f}",
    "fid": "FID {fid:.2f}",
    "classifier_score": "classifier score {classifier_score:.2f}",
    "frechet_distance": "Frechet distance {frechet_distance:.5g}",
    "swd": "SWD {swd:.2f}",
    "swd_floor": "real against real {swd_floor:.2f} at {swd_samples:,} images",
}
_BASIS = {
    "ema": "averaged weights",
    "columns": "{columns} columns",
    "extractor": "{extractor}",
    "data": "against {data}",
    "array": "array {array}",
}
_BEST = {"is": max, "classifier_score": max, "fid": min, "frechet_distance": min, "swd": min}


def describe(scores: Scores) -> str:
    found = [text.format_map(scores) for name, text in SCORE_NAMES.items() if name in scores]
    basis = [
        f"{scores['samples']:,} samples",
        *(t.format_map(scores) for n, t in _BASIS.items() if n in scores),
    ]
    return f"Step {scores['step']:,}: {', '.join(found) or 'no scores'} ({', '.join(basis)})"


class Scorer:
    """The scores of one run. A row of its history that is marked `apart` never stands for the run."""

    def __init__(self, kind: Kind, run: RunFolder) -> None:
        self.kind, self.run = kind, run

    def known(self, step: int) -> Scores | None:
        """The complete scores that the run already has for this step, extractor and sample count."""
        rows = [row for row in self._comparable() if row["step"] == step and "errors" not in row]
        return rows[-1] if rows else None

    def missed_steps(self) -> list[int]:
        """The steps that `best` should cover and does not."""
        config = self.kind.config
        due = range(config.score_every, config.steps, config.score_every or config.steps)
        scored = {row["step"] for row in self._comparable() if "errors" not in row}
        return [step for step in due if step and step not in scored]

    def score(self, sampler: Sampler, apart: str | None = None, latest: bool = True) -> Scores:
        """Score, print and record. A part that fails is listed under `errors`, and the others still count."""
        kind, config = self.kind, self.kind.config
        marks = {"array": kind.reading.array, "ema": config.ema, "apart": apart}
        scores: Scores = {
            "step": sampler.step,
            **kind.basis(),
            "data": config.data,
            "data_digest": kind.digest,
        }
        scores |= {name: value for name, value in marks.items() if value is not None}
        for measure in kind.measures():
            try:
                scores |= measure(sampler.scored)
            except Exception as error:  # whatever goes wrong here must not end a training run
                message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                scores["errors"] = list(dict.fromkeys([*scores.get("errors", []), message]))
        if config.score_every and not apart:
            rows = [*self._comparable(), scores]
            seen = {name: [row[name] for row in rows if name in row] for name in _BEST}
            if best := {name: _BEST[name](values) for name, values in seen.items() if values}:
                scores["best"] = best
        say(describe(scores))  # before the writes, which a read-only folder would refuse
        write_rows(self.run.score_history, [*read_rows(self.run.score_history), scores])
        if latest and not apart and ("errors" not in scores or not self.run.scores.exists()):
            write_json(self.run.scores, scores)
        return scores

    def keep_if_best(self, scores: Scores, state: dict[str, Any]) -> None:
        """Keep `state` as the best checkpoint, unless that has a score on the same basis that is as good.

        One that was scored on another basis may well be better, so it stays under another name.
        """
        held: Scores = {}
        try:
            held = checkpoint.load(self.run.best).state["scores"] if self.run.best.is_file() else {}
        except Damaged as error:
            warn(str(error))
        data = {"data_digest": self.kind.digest}
        alike = (self.kind.basis() | data).items() <= held.items()
        if self.kind.merit(scores) > (self.kind.merit(held) if alike else ()):
            keep_as = None
            if held and not alike:
                keep_as = first_unused(self.run.path / f"{self.run.best.stem}-step{held['step']}", ".pt")
            checkpoint.save(self.run.best, self.kind.config, state | {"scores": scores | data}, keep_as)
            if keep_as:
                note(f"The best checkpoint so far was scored in another way, and is kept as {keep_as}.")

    def set_apart_outdated(self, step: int) -> None:
        """For a run that goes on from `step`: mark the scores of later weights or of other data."""
        rows = read_rows(self.run.score_history)
        for row in rows:
            if row.get("data_digest", self.kind.digest) != self.kind.digest:
                row.setdefault("apart", "other data")
            elif row["step"] > step:
                row.setdefault("apart", "lost weights")
        if rows:
            write_rows(self.run.score_history, rows)

    def _comparable(self) -> list[Scores]:
        basis = self.kind.basis().items()
        rows = [row for row in read_rows(self.run.score_history) if basis <= row.items()]
        # Image scores with no digest are of format versions 1 and 2, taken with stale batch-norm statistics.
        return [
            row for row in rows if "apart" not in row and ("data_digest" in row or "extractor" not in row)
        ]
