import contextlib
import functools
import importlib
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from gan.kinds import pictures, points
from gan.metrics import extractors
from gan.training.trainer import Trainer
from tests.gan.builders import Projection, narrow_networks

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
def full_size():
    """Keeps `_light` away."""


@pytest.fixture(autouse=True)
def _light(request, monkeypatch):
    """Wide image networks, plots and waiting for the disk are nearly all of a short run's time."""
    if "full_size" not in request.fixturenames:
        narrow_networks(monkeypatch)
        monkeypatch.setattr(pictures, "panels", lambda draw, views: repr(list(views)).encode())
        monkeypatch.setattr(points.Points, "picture_count", 64)
        monkeypatch.setattr(os, "fsync", lambda _: None)


@functools.cache
def _command(name):
    return typer.main.get_command(importlib.import_module(f"gan.{name}").app)


@pytest.fixture
def run(capsys):
    """Call a command in this process, on the CPU, and return what it printed."""

    def call(line, *more, status=0):
        name, *words = line.split()
        capsys.readouterr()
        with pytest.raises(SystemExit) as end, contextlib.redirect_stderr(sys.stdout):
            _command(name).main(["--device", "cpu", *words, *map(str, more)], name)
        output = capsys.readouterr().out
        assert end.value.code == status, output
        return output

    return call


@pytest.fixture
def scored(run):
    """The result of gan.score, which is the last line."""
    return lambda line: json.loads(run(f"score {line} --json").splitlines()[-1])


@pytest.fixture(scope="session")
def mnist_root(data_dir, tmp_path_factory):
    """A data root where torchvision can unpack the archives."""
    root = tmp_path_factory.mktemp("store")
    (root / "MNIST" / "raw").mkdir(parents=True)
    for archive in (data_dir / "MNIST" / "raw").glob("*.gz"):
        (root / "MNIST" / "raw" / archive.name).symlink_to(archive)
    return root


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
