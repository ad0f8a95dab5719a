"""Which scores a run gets, how they are stored, and how they read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import bures_ops
from gan.config import Config
from gan.data import load_pixels
from gan.data.draws import Source, seed_for
from gan.data.images import Images
from gan.data.points import MIXTURES
from gan.metrics import digits, extractors
from gan.metrics.features import extract, inception_score
from gan.metrics.modes import mixture_scores, stacked_scores
from gan.metrics.swd import sliced_wasserstein
from gan.run.folder import RunFolder
from gan.run.sampling import generate
from gan.system.console import say
from gan.system.errors import UserError
from gan.system.files import read_rows, write_json, write_rows
from gan.system.runtime import STANDARD_EXTRACTOR, Runtime

Scores = dict[str, Any]

SWD_SAMPLES = 10_000
SCORE_NAMES = {
    "modes": "modes {}",
    "high_quality": "{:.1%} within 3 sigma",
    "kl": "KL {:.3f}",
    "is": "IS {:.2f}",
    "fid": "FID {:.2f}",
    "classifier_score": "classifier score {:.2f}",
    "frechet_distance": "Frechet distance {:.2f}",
    "swd": "SWD {:.2f}",
}
_BEST = {"is": max, "classifier_score": max, "fid": min, "frechet_distance": min, "swd": min}


def describe(scores: Scores) -> str:
    found = [text.format(scores[name]) for name, text in SCORE_NAMES.items() if name in scores]
    basis = f"{scores['samples']:,} samples" + (f", {scores['extractor']}" if "extractor" in scores else "")
    return f"Step {scores['step']:,}: {', '.join(found) or 'no scores'} ({basis})"


class Scorer:
    """Scores the generators of one run. Real statistics are computed once and kept."""

    def __init__(self, config: Config, runtime: Runtime, source: Source | None = None) -> None:
        self.config, self.runtime, self.source = config, runtime, source
        self.basis: Scores = {"samples": config.score_samples}
        self.parts: list[Callable[[Tensor], Scores]]
        if config.is_points:
            self.parts = [lambda points: mixture_scores(points, MIXTURES[config.data])]
        elif config.data == "stacked-mnist":
            self.basis["extractor"] = "mnist-classifier"
            self.parts = [self._digit_modes]
        else:
            self.basis["extractor"] = extractors.label(runtime.extractor, runtime.extractor_weights)
            self.parts = [self._swd, self._feature_scores]

    def known(self, run: RunFolder, step: int) -> Scores | None:
        """The complete scores that the run already has for this step, extractor and sample count."""
        rows = [row for row in self._comparable(run) if row["step"] == step and "errors" not in row]
        return rows[-1] if rows else None

    def score(self, run: RunFolder, step: int, generator: nn.Module) -> Scores:
        """Score, print and record. A part that fails is listed under `errors`, and the others still count."""
        scores: Scores = {"step": step, **self.basis}
        samples = None
        for part in self.parts:
            try:
                if samples is None:
                    seed = seed_for("scores", self.config.seed)
                    samples = generate(generator, self.config, self.config.score_samples, seed)
                scores |= part(samples)
            except Exception as error:  # whatever goes wrong here must not end a training run
                message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                scores["errors"] = list(dict.fromkeys([*scores.get("errors", []), message]))
        if self.config.score_every:
            rows = [*self._comparable(run), scores]
            seen = {name: [row[name] for row in rows if name in row] for name in _BEST}
            scores["best"] = {name: _BEST[name](values) for name, values in seen.items() if values}
        say(describe(scores))  # before the writes, which a read-only folder would refuse
        write_rows(run.score_history, [*read_rows(run.score_history), scores])
        if "errors" not in scores or not run.scores.exists():
            write_json(run.scores, scores)
        return scores

    def image_count(self) -> int | None:
        return len(self.source.pixels) if isinstance(self.source, Images) else None

    def obstacle_to_best(self) -> str | None:
        """Why scores during training would fail. Past weights are not kept to score later."""
        if not self.config.score_every or self._feature_scores not in self.parts:
            return None
        try:
            _ = self._extractor
        except Exception as error:
            return str(error)
        return None

    def missed_steps(self, run: RunFolder) -> list[int]:
        """The steps that `best` should cover and does not."""
        due = range(self.config.score_every, self.config.steps, self.config.score_every or self.config.steps)
        scored = {row["step"] for row in self._comparable(run) if "errors" not in row}
        return [step for step in due if step and step not in scored]

    def _comparable(self, run: RunFolder) -> list[Scores]:
        return [row for row in read_rows(run.score_history) if self.basis.items() <= row.items()]

    def _digit_modes(self, pixels: Tensor) -> Scores:
        classifier, accuracy = digits.cached_classifier(self.runtime.data_root, self.runtime.device)
        channels = digits.classify(classifier, pixels.permute(0, 3, 1, 2).flatten(0, 1))
        return stacked_scores(channels.view(-1, 3)) | {"classifier_accuracy": accuracy}

    @cached_property
    def _real(self) -> Tensor:
        if isinstance(self.source, Images):
            return self.source.pixels
        return load_pixels(self.config, self.runtime.data_root)

    def _swd(self, pixels: Tensor) -> Scores:
        count = min(len(pixels), len(self._real), SWD_SAMPLES)
        chosen = torch.randperm(len(self._real), generator=torch.Generator().manual_seed(0))[:count]
        swd = sliced_wasserstein(self._real[chosen], pixels[:count], self.runtime.device)
        return {"swd": swd, "swd_samples": count}

    @cached_property
    def _extractor(self) -> extractors.Extractor:
        return extractors.load(self.runtime.extractor, self.runtime.extractor_weights, self.runtime.device)

    @cached_property
    def _real_moments(self) -> bures_ops.Moments:
        if len(self._real) < 2:
            raise UserError("The Frechet distance needs at least 2 real images.")
        return extract(self._extractor, self._real, self.runtime.device, "Real features", keep_logits=False)[
            0
        ]

    def _feature_scores(self, pixels: Tensor) -> Scores:
        standard = self.basis["extractor"] == STANDARD_EXTRACTOR
        distance_name, score_name = ("fid", "is") if standard else ("frechet_distance", "classifier_score")
        moments, logits = extract(self._extractor, pixels, self.runtime.device, "Generated features")
        distance = bures_ops.frechet_distance(self._real_moments, moments)
        if not distance.isfinite():
            raise UserError(f"{self.basis['extractor']} gave features that are not finite.")
        scores: Scores = {distance_name: float(distance), "real_samples": len(self._real)}
        if logits is not None:
            splits = min(self.config.score_splits, len(logits))
            mean, std = inception_score(logits, splits)
            scores |= {score_name: mean, f"{score_name}_std": std, "splits": splits}
        return scores
