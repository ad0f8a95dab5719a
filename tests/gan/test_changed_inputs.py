"""A run notices when what it depends on has changed, and never feeds on its own output."""

from pathlib import Path

import numpy as np
import pytest

from gan.run import checkpoint
from tests.gan.builders import as_files

QUICK = "--image-size 8 --batch-size 4 --steps 1 --no-score"


@pytest.fixture
def photos(pixels):
    as_files(pixels, "photos/cats")


def said(output):
    return " ".join(output.split())


@pytest.mark.usefixtures("photos")
def test_runs_and_samples_stay_apart_from_the_data(run):
    for out in ("photos", "photos/cats"):
        assert "holds training images" in said(run(f"train --data photos {QUICK} --out {out}", status=1))
    Path("photos/cats/checkpoint.pt").touch()  # another program's
    run(f"train --data photos {QUICK} --out photos/run")
    assert "inside the training data" in said(run("sample photos/run --out photos/fakes", status=1))
    run("sample photos/run")
    assert "Read 12 images" in run("train --resume --out photos/run --steps 2 --no-score")


@pytest.mark.usefixtures("photos")
def test_resuming_on_other_images_must_be_asked_for(run):
    run(f"train --data photos {QUICK} --out r")
    Path("photos/cats/00.png").unlink()
    assert "trained on 12 images" in said(run("train --resume --out r --steps 2 --no-score", status=1))
    output = said(run("train --resume --out r --steps 2 --no-score --data photos"))
    assert "trained on 12 images" in output
    assert "now gives 11" in output
    assert "trained on" not in said(run("train --resume --out r --steps 3 --no-score --data photos"))
    assert checkpoint.load(Path("r")).state["data_count"] == 11


def test_a_missing_weights_file_is_not_forgotten(run, own):
    weights = Path("weights.pth")
    weights.touch()
    run(f"train {own} --steps 1 --no-score --extractor-weights weights.pth --out r")
    weights.unlink()
    run("train --resume --out r --steps 2 --no-score")
    for command in ("train --resume --out r --steps 3", "evaluate r", "score r own.npz"):
        assert "weights.pth, which is gone" in said(run(command, status=1))
    run("train --resume --out r --steps 3 --extractor inception-2015 --samples 4")


def test_a_damaged_log_line_is_named(run):
    run("train --steps 2 --log-every 1 --out r")
    log = Path("r/log.jsonl")
    log.write_bytes(log.read_bytes() + b"\0\0\0\n")
    assert "Line 3 of" in run("train --resume --out r --steps 3", status=1)


def test_a_table_of_best_scores_does_not_start_without_its_extractor(run):
    assert "needs scores during training" in said(run("tables 5 --seeds 0 --out t", status=1))
    assert not list(Path().glob("t/**/checkpoint.pt"))


def test_resuming_notices_images_that_changed_in_place(run, own, pixels):
    run(f"train {own} --steps 1 --no-score --out r")
    np.savez("own.npz", images=255 - pixels)
    assert "now gives other ones" in run("train --resume --out r --steps 2 --no-score", status=1)
    assert "now gives other ones" in said(run("train --resume --out r --steps 2 --no-score --data own.npz"))
