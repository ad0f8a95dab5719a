import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from bures_ops import Moments, frechet_distance
from gan.score import app
from tests.gan.builders import Trap, read_json

REAL, FAKE = np.random.default_rng(0).integers(0, 256, (2, 30, 8, 8, 3), dtype=np.uint8)
# What the stand-in extractor gives.
FEATURES = [images.transpose(0, 3, 1, 2).reshape(30, -1)[:, :10] for images in (REAL, FAKE)]
MU, SIGMA = FEATURES[0].mean(0), np.cov(FEATURES[0].T)
EXPECTED = pytest.approx(frechet_distance(*FEATURES).item(), rel=1e-9)


def scored(line):
    result = CliRunner().invoke(app, [*line.split(), "--json", "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _files(_sandbox):
    Path("real").mkdir()
    for number, image in enumerate(REAL):
        Image.fromarray(image).save(f"real/{number}.png")
    np.save("fake.npy", FAKE)
    np.savez("images.npz", x_train=REAL.transpose(0, 3, 1, 2), x_test=FAKE, y_train=np.arange(30))
    np.save("features.npy", FEATURES[0].astype(np.float32))
    torch.save(torch.tensor(FEATURES[0]).half(), "features.pt")
    torch.save(FEATURES[0], "array.pt")
    torch.save({"features": torch.tensor(FEATURES[0]), "step": 3}, "only.pt")
    torch.save({"real": {"features": FEATURES[0]}, "labels": torch.arange(30)}, "named.pt")
    np.savez("fid.npz", mu=MU, sigma=SIGMA)
    np.savez("pairs.npz", mu_a=MU, sigma_a=SIGMA, mu_b=MU, sigma_b=2 * SIGMA)
    torch.save({"mean": torch.tensor(MU), "cov": SIGMA}, "statistics.pt")


@pytest.mark.parametrize(
    ("side", "kind", "count"),
    [
        ("real", "images", 30),
        ("images.npz", "images", 30),
        ("features.npy", "features", 30),
        ("features.pt", "features", 30),
        ("array.pt", "features", 30),
        ("only.pt", "features", 30),
        ("named.pt --array-a real.features", "features", 30),
        ("fid.npz", "statistics", None),
        ("statistics.pt", "statistics", None),
        ("pairs.npz --array-a mu_a,sigma_a", "statistics", None),
    ],
)
def test_every_kind_of_side_gives_the_same_score(extractor, side, kind, count):
    result = scored(f"{side} fake.npy")
    assert result["fid"] == result["frechet_distance"] == EXPECTED
    assert (result["a"]["kind"], result["a"]["samples"], result["b"]["samples"]) == (kind, count, 30)
    assert (result["extractor"], result["features"]) == ("inception-2015", 10)


def test_prints_the_score_with_its_extractor_and_counts_and_shows_progress(run, extractor):
    printed = run("score real images.npz --array-b x_test --extractor tiny")
    assert "Features of real 30/30" in printed
    assert f"Frechet distance {EXPECTED.expected:.5g} (timm/tiny; real: 30 samples; images.npz: 30" in printed
    assert "fid.npz does not name its extractor" in run("score fid.npz fake.npy")


def test_features_and_statistics_need_no_extractor_and_are_not_called_fid():
    np.save("other.npy", FEATURES[1])
    result = scored("fid.npz other.npy")
    assert (result["frechet_distance"], result["extractor"], "fid" in result) == (EXPECTED, None, False)


def test_saved_statistics_serve_again_but_only_for_their_own_extractor(run, extractor):
    run("score real --extractor tiny --save-a real.npz")
    assert scored("real.npz fake.npy --extractor timm/tiny --save-b fake.npz")["frechet_distance"] == EXPECTED
    again = scored("real.npz fake.npz")
    assert (again["frechet_distance"], again["extractor"]) == (EXPECTED, "timm/tiny")
    assert Moments.load("real.npz").count == 30
    run("score fake.npy --save-a standard.npz")
    seen = extractor.seen
    for line in ("real.npz fake.npy", "fake.npy real.npz --extractor other", "real.npz standard.npz"):
        assert "real.npz" in (printed := run(f"score {line}", status=1))
        assert "'timm/tiny'" in printed
    assert extractor.seen == seen


def test_a_run_gets_the_number_that_training_gave_it(run, extractor):
    np.save("large.npy", REAL.repeat(2, 1).repeat(2, 2))
    run(
        "train --data large.npy --image-size 8 --batch-size 4 --steps 2 --samples 20 --extractor tiny --out r"
    )
    Path("copy.pt").write_bytes(Path("r/checkpoint.pt").read_bytes())
    for line in ("large.npy r", "copy.pt large.npy"):
        result = scored(line)
        assert result["frechet_distance"] == pytest.approx(read_json("r/scores.json")["frechet_distance"])
    assert (result["extractor"], result["a"]["samples"], result["a"]["step"]) == ("timm/tiny", 20, 2)


def test_features_from_a_file_are_not_credited_to_the_other_sides_extractor(run, extractor):
    assert "features.npy does not name its extractor" in run("score features.npy real --save-a x.npz")
    assert scored("x.npz real")["a"]["extractor"] is None
    assert scored("features.npy --extractor tiny --save-a y.npz")["a"]["extractor"] == "timm/tiny"


def test_saved_statistics_give_a_run_the_score_of_their_images_or_are_refused(run, extractor):
    np.save("large.npy", REAL.repeat(2, 1).repeat(2, 2))
    np.save("oblong.npy", REAL.repeat(2, 1))
    run("train --data large.npy --image-size 8 --batch-size 4 --steps 1 --samples 20 --no-score --out r")
    run("score large.npy oblong.npy --save-a large.npz --save-b oblong.npz")
    for line in ("large.npz r", "large.npz real --image-size 8", "r oblong.npz"):
        assert "Save them again with --image-size 8" in run(f"score {line}", status=1)
    for line, name in (("large.npy --image-size 8", "resized.npz"), ("real", "small.npz")):
        run(f"score {line} --save-a {name}")
        assert scored(f"{name} r")["fid"] == pytest.approx(scored(f"{line} r")["fid"])
    assert "The sizes differ" in run("score large.npz real")
    assert "size" not in run("score small.npz fake.npy")
    assert "fid.npz does not give its image size" in run("score fid.npz r")


def test_a_runs_own_data_is_read_as_the_run_read_it(run, extractor):
    np.savez("deep.npz", first=REAL.astype(np.uint16) * 8, second=FAKE.astype(np.uint16) * 8)
    run(
        "train --data deep.npz --array second --pixel-range 0 4095 --image-size 8 --batch-size 4 --steps 1",
        *("--samples", 20, "--extractor", "tiny", "--out", "r"),
    )
    trained = pytest.approx(read_json("r/scores.json")["frechet_distance"])
    for line in ("deep.npz r", "r/checkpoint.pt deep.npz"):
        assert scored(line)["frechet_distance"] == trained
    for option in ("--array-a first", "--pixel-range 0 2047"):
        assert scored(f"deep.npz r {option}")["frechet_distance"] != trained


def test_square_boolean_features_are_scored():
    np.save("bits.npy", bits := FEATURES[0][:10] > 127)
    expected = frechet_distance(bits, FEATURES[0]).item()
    assert scored("bits.npy features.npy")["frechet_distance"] == pytest.approx(expected)


def test_a_run_on_points_is_scored_on_the_points(run):
    np.save("points.npy", np.random.default_rng(1).standard_normal((50, 3)))
    run("train --data points.npy --batch-size 4 --steps 1 --no-score --out r")
    result = scored("r points.npy --samples 40")
    assert (result["features"], result["a"]["samples"], result["extractor"]) == (3, 40, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("real", "Give two sides"),
        ("real missing", "missing does not exist"),
        ("real empty", "empty"),
        ("real pairs.npz", "several pairs of a mean and a covariance. Give --array-b MEAN,COVARIANCE"),
        ("real two.npz", "choose one with --array-b"),
        ("real named.pt", "Give --array-b NAME or MEAN,COVARIANCE of ['real.features', 'labels']"),
        ("real named.pt --array-b x", "has no array 'x'"),
        ("real trap.pt --array-b mu", "could run code"),
        ("real narrow.npy", "narrow.npy has 4 and inception-2015 has 10"),
        ("real negated.npz", "negative eigenvalue"),
        ("real precision.npz", "symmetric matrix, not features"),
        ("real nan.npy", "NaN"),
        ("one.npy real", "fewer than 2 samples"),
        ("real trap.pt", "could run code"),
        ("real real/0.png", "not a whole .npz"),
        ("real fake.npy --array-a x", "--array-a does not apply"),
        ("real fake.npy --samples 9", "only to a run"),
        ("real fake.npy --save-a fake.npy", "fake.npy would be overwritten"),
        ("real fake.npy --save-a s.npz --save-b ./s.npz", "would be overwritten"),
        ("real fake.npy --save-b nowhere/s.npz", "Cannot save"),
    ],
)
def test_what_is_wrong_is_named_before_any_long_work(run, extractor, line, message):
    Path("empty").mkdir()
    np.savez("two.npz", first=REAL, second=FAKE)
    np.savez("negated.npz", mu=MU, sigma=-SIGMA)
    np.savez("precision.npz", mean=MU, precision=SIGMA)
    for name, rows in (
        ("narrow", FEATURES[0][:, :4]),
        ("nan", FEATURES[0] * np.nan),
        ("one", FEATURES[0][:1]),
    ):
        np.save(name, rows)
    torch.save({"mu": Trap()}, "trap.pt")
    assert message in run(f"score {line}", status=1)
    assert extractor.seen <= 1
    assert not Path("code-ran").exists()
