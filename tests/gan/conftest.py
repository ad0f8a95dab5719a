import importlib
import os
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from gan.metrics import extractors
from gan.training.trainer import Trainer
from tests.gan.builders import Projection

# Models from the hub stay in the usual cache, so that they are fetched once.
HF_HOME = os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface"


@pytest.fixture(autouse=True)
def _sandbox(tmp_path, monkeypatch):
    """Runs and caches land in the test's folder, and torch's and torchvision's downloads fail."""

    def offline(*args, **kwargs):
        raise urllib.error.URLError("no network in tests")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(HF_HOME))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(urllib.request, "urlopen", offline)
    monkeypatch.setattr(torch.hub, "urlopen", offline)


@pytest.fixture
def run():
    """Call a command in this process, on the CPU, and return what it printed."""

    def call(line, *more, status=0):
        name, *words = line.split()
        result = CliRunner().invoke(
            importlib.import_module(f"gan.{name}").app,
            ["--device", "cpu", *words, *map(str, more)],
            catch_exceptions=False,
        )
        assert result.exit_code == status, result.output
        return result.output

    return call


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), dtype=np.uint8)


@pytest.fixture
def own(pixels):
    """The options for a quick run on twelve small images."""
    np.savez("own.npz", images=pixels)
    return "--data own.npz --image-size 8 --batch-size 4"


@pytest.fixture
def extractor(monkeypatch):
    """A stand-in for whichever extractor is asked for."""
    stand_in = Projection()
    monkeypatch.setattr(extractors, "load", lambda *_: stand_in)
    return stand_in


@pytest.fixture
def after_step(monkeypatch):
    """Make something happen once, when a trainer has finished the given step."""

    def arrange(step, event):
        advance, pending = Trainer.advance, [event]

        def watched(trainer):
            losses = advance(trainer)
            if trainer.step == step and pending:
                pending.pop()(trainer)
            return losses

        monkeypatch.setattr(Trainer, "advance", watched)

    return arrange
