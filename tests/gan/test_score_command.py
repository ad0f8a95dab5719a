import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from typer.testing import CliRunner

from bures_ops import Moments, frechet_distance, frechet_estimate
from gan import score
from gan.data import published, table
from gan.metrics import extractors, features
from tests.gan.builders import Trap, as_files, read_json

REAL, FAKE = np.random.default_rng(0).integers(0, 256, (2, 30, 8, 8, 3), dtype=np.uint8)
# What the stand-in extractor gives.
FEATURES = [images.transpose(0, 3, 1, 2).reshape(30, -1)[:, :10] for images in (REAL, FAKE)]
MU, SIGMA = FEATURES[0].mean(0), np.cov(FEATURES[0].T)
EXPECTED = pytest.approx(frechet_distance(*FEATURES).item(), rel=1e-9)


@pytest.fixture(autouse=True)
def _files(_sandbox):
    as_files(REAL, "real")
    np.save("fake.npy", FAKE)
    np.savez("images.npz", x_train=REAL.transpose(0, 3, 1, 2), x_test=FAKE, y_train=np.arange(30))
    np.save("features.npy", FEATURES[0].astype(np.float32))
    torch.save(torch.tensor(FEATURES[0]).half(), "features.pt")
    torch.save(FEATURES[0], "array.pt")
    torch.save({"features": torch.tensor(FEATURES[0]), "step": 3}, "only.pt")
    torch.save({"real": {"features": FEATURES[0]}, "labels": torch.arange(30)}, "named.pt")
    np.save("pooled.npy", FEATURES[0][..., None, None])
    np.savetxt("features.csv", FEATURES[0], delimiter=",")
    torch.save(torch.from_numpy(REAL), "images.pt")
    shutil.make_archive("real", "zip", "real")
    np.savez("fid.npz", mu=MU, sigma=SIGMA)
    np.savez("pairs.npz", mu_a=MU, sigma_a=SIGMA, mu_b=MU, sigma_b=2 * SIGMA)
    torch.save({"mean": torch.tensor(MU), "cov": SIGMA}, "statistics.pt")


@pytest.mark.parametrize(
    ("side", "kind", "count"),
    [
        ("real", "images", 30),
        ("images.npz", "images", 30),
        ("real.zip", "images", 30),
        ("images.pt", "images", 30),
        ("features.npy", "features", 30),
        ("pooled.npy", "features", 30),
        ("features.csv", "features", 30),
        ("features.pt", "features", 30),
        ("array.pt", "features", 30),
        ("only.pt", "features", 30),
        ("named.pt --array-a real.features", "features", 30),
        ("fid.npz", "statistics", None),
        ("statistics.pt", "statistics", None),
        ("pairs.npz --array-a mu_a,sigma_a", "statistics", None),
    ],
)
def test_every_kind_of_side_gives_the_same_score(scored, extractor, side, kind, count):
    result = scored(f"{side} fake.npy")
    assert result["fid"] == result["frechet_distance"] == EXPECTED
    assert (result["a"]["kind"], result["a"]["samples"], result["b"]["samples"]) == (kind, count, 30)
    assert (result["extractor"], result["features"]) == ("inception-2015", 10)


def test_prints_the_score_with_its_extractor_and_counts_and_shows_progress(run, extractor):
    printed = run("score real images.npz --array-b x_test --extractor tiny")
    assert "Features of real 30/30" in printed
    assert f"Frechet distance {EXPECTED.expected:.5g} (timm/tiny; real: 30 samples; images.npz: 30" in printed
    assert "same size, resized in the same way. pytorch-fid's" in run("score fid.npz fake.npy")


def test_features_and_statistics_need_no_extractor_and_are_not_called_fid(scored):
    np.save("other.npy", FEATURES[1])
    result = scored("fid.npz other.npy")
    assert (result["frechet_distance"], result["extractor"], "fid" in result) == (EXPECTED, None, False)


def test_saved_statistics_serve_again_but_only_for_their_own_extractor(scored, run, extractor):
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


def test_a_run_gets_the_number_that_training_gave_it(scored, run, extractor):
    np.save("large.npy", REAL.repeat(2, 1).repeat(2, 2))
    run(
        "train --data large.npy --image-size 8 --batch-size 4 --steps 2 --samples 20 --extractor tiny --out r"
    )
    Path("copy.pt").write_bytes(Path("r/checkpoint.pt").read_bytes())
    for line in ("large.npy r", "copy.pt large.npy"):
        result = scored(line)
        assert result["frechet_distance"] == pytest.approx(read_json("r/scores.json")["frechet_distance"])
    assert (result["extractor"], result["a"]["samples"], result["a"]["step"]) == ("timm/tiny", 20, 2)


def test_features_from_a_file_are_not_credited_to_the_other_sides_extractor(scored, run, extractor):
    assert "features.npy does not say how it was made" in run("score features.npy real --save-a x.npz")
    assert scored("x.npz real")["a"]["extractor"] is None
    assert scored("features.npy --extractor tiny --save-a y.npz")["a"]["extractor"] == "timm/tiny"


def test_saved_statistics_give_a_run_the_score_of_their_images_or_are_refused(scored, run, extractor):
    np.save("large.npy", REAL.repeat(2, 1).repeat(2, 2))
    np.save("oblong.npy", REAL.repeat(2, 1))
    run("train --data large.npy --image-size 8 --batch-size 4 --steps 1 --samples 20 --no-score --out r")
    run("score large.npy oblong.npy --save-a large.npz --save-b oblong.npz --keep-sizes")
    for line in ("large.npz r", "large.npz real", "r oblong.npz"):
        assert "Save them again with --image-size 8" in run(f"score {line}", status=1)
    for line, name in (("large.npy --image-size 8", "resized.npz"), ("real", "small.npz")):
        run(f"score {line} --save-a {name}")
        assert scored(f"{name} r")["fid"] == pytest.approx(scored(f"{line} r")["fid"])
    assert scored("resized.npz large.npy")["fid"] == scored("large.npz large.npy")["fid"] == 0
    assert scored("large.npz real --keep-sizes")["fid"] == pytest.approx(
        scored("large.npy real --keep-sizes")["fid"]
    )
    assert "does not say" not in run("score small.npz fake.npy")


def test_a_runs_own_data_is_read_as_the_run_read_it(scored, run, extractor):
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


@pytest.mark.usefixtures("extractor")
def test_sizes_are_matched_unless_a_flag_keeps_them_apart(run, scored):
    photos = [Image.fromarray(image).resize((20 + number, 24)) for number, image in enumerate(REAL)]
    as_files(map(np.asarray, photos), "mixed")
    as_files([np.asarray(photo.resize((24, 24))) for photo in photos], "large")
    for name in ("mixed", "large"):
        small = [ImageOps.fit(Image.open(p), (8, 8), Image.Resampling.LANCZOS) for p in Path(name).iterdir()]
        np.save("small.npy", small)
        result = scored(f"{name} small.npy")
        assert (result["image_size"], result["a"]["resized"], result["b"]["resized"]) == (8, True, False)
        assert result["fid"] < 1e-6 < 100 < scored(f"{name} small.npy --keep-sizes")["fid"]
    assert "large: 30 samples, resized to 8 x 8" in run("score small.npy large")
    np.save("oblong.npy", REAL.repeat(2, 1))
    assert "--image-size N to crop and resize both, or --keep-sizes" in run(
        "score mixed oblong.npy", status=1
    )
    assert scored("mixed mixed")["image_size"] is None


@pytest.mark.usefixtures("extractor")
def test_a_runs_samples_are_resized_too(run, scored):
    for size in (8, 16):
        run(f"train --data real --image-size {size} --batch-size 4 --steps 1 --samples 20 --out r{size}")
    assert [scored("r8 r16")[side]["resized"] for side in "ab"] == [False, True]
    assert [scored("real r16")[side]["resized"] for side in "ab"] == [True, False]
    assert scored("real r16 --image-size 8")["fid"] != scored("real r16 --keep-sizes")["fid"]


@pytest.mark.usefixtures("extractor")
def test_both_sides_have_one_scale_or_the_flags_are_asked_for(run, scored):
    light = 120 + REAL // 2
    np.save("light.npy", light / 127.5 - 1)
    assert "--pixel-range-b LOW HIGH" in run(f"score {as_files(light)} light.npy", status=1)
    assert (
        scored("set light.npy --pixel-range -1 1")["fid"]
        == scored("set light.npy --pixel-range-b -1 1")["fid"]
        == 0
    )

    np.save("full.npy", REAL.astype(np.int16) * 8)
    np.save("half.npy", REAL.astype(np.int16) * 4)
    assert "--pixel-range-a LOW HIGH" in run("score full.npy half.npy", status=1)
    assert scored("full.npy half.npy --pixel-range 0 2040")["fid"] > 1e4
    assert scored("full.npy half.npy --pixel-range 0 2040 --pixel-range-b 0 1020")["fid"] == 0

    np.save("signed.npy", REAL / 127.5 - 1)
    np.save("unit.npy", REAL / 255)
    assert "seem to have two scales" in run("score signed.npy unit.npy", status=1)
    assert scored("signed.npy unit.npy --pixel-range-b 0 1")["fid"] == 0


@pytest.mark.usefixtures("extractor")
def test_a_named_data_set_is_a_side_unless_a_file_has_its_name(scored, monkeypatch):
    monkeypatch.setitem(published.IMAGE_SETS, "cifar10", {Path("store"): REAL}.get)
    assert scored("cifar10 fake.npy --data-root store")["fid"] == EXPECTED
    as_files(FAKE, "cifar10")
    assert scored("cifar10 fake.npy")["fid"] == 0
    # Each axis has a variance of 8 on Grid, and of 2.5^2 / 2 on Ring.
    assert scored("grid ring")["frechet_distance"] == pytest.approx(2 * (8**0.5 - 3.125**0.5) ** 2, rel=0.03)
    monkeypatch.setattr(published, "mnist", lambda _: (torch.from_numpy(REAL[..., 0]), None))
    np.save("grey.npy", REAL[..., 0])
    assert scored("mnist grey.npy")["fid"] == 0
    stacked = published.stacked_digits(Path())
    np.testing.assert_array_equal(np.sort(stacked, 0), np.sort(REAL[..., [0, 0, 0]], 0))
    assert (stacked[..., 0] != stacked[..., 1]).any()
    assert scored("stacked-mnist grey.npy")["a"]["samples"] == 30


@pytest.mark.usefixtures("extractor")
@pytest.mark.parametrize("kept_in_memory", [0, 1 << 20])
def test_the_estimate_stands_beside_the_score_when_there_are_enough_rows(
    run, scored, monkeypatch, kept_in_memory
):
    monkeypatch.setattr(table, "ROWS_LIMIT", kept_in_memory)
    Path("real/cut.png").write_bytes(Path("real/00.png").read_bytes()[:-60])
    for line, a in (
        ("real", FEATURES[0]),
        ("features.npy", FEATURES[0]),
        ("fid.npz", Moments.load("fid.npz")),
    ):
        wanted = frechet_estimate(a, FEATURES[1], generator=torch.Generator().manual_seed(0))
        assert scored(f"{line} fake.npy")["estimate"] == pytest.approx(wanted._asdict())
    assert f"bias: {wanted.value:.2f} +- {wanted.standard_error:.3g}" in run("score fid.npz fake.npy")
    np.save("few.npy", FAKE[:19])
    assert "With 20 samples a side" in run("score real few.npy")
    assert "estimate" not in scored("real few.npy") | scored("fid.npz fid.npz")


def test_the_features_for_the_estimate_wait_on_disk(scored, monkeypatch):
    """They are 12.8 MB, and the tracer sees NumPy's memory."""

    def extracted(model, batches, device):
        return (torch.randn(len(batch), 400, dtype=torch.float64) for batch in batches)

    monkeypatch.setattr(extractors, "load", lambda *_: None)
    monkeypatch.setattr(features, "extracted", extracted)
    monkeypatch.setattr(table, "ROWS_LIMIT", 1 << 20)
    np.save("many.npy", np.resize(REAL, (2_000, 8, 8, 3)))
    tracemalloc.start()
    try:
        found, peak = scored("many.npy many.npy")["estimate"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8e6
    assert abs(found["value"]) < found["plain"] / 10


@pytest.mark.usefixtures("extractor")
def test_only_the_result_goes_to_stdout():
    result = CliRunner().invoke(score.app, ["real", "fake.npy", "--json", "--device", "cpu"])
    assert json.loads(result.stdout)["fid"] == EXPECTED


def test_square_boolean_features_are_scored(scored):
    np.save("bits.npy", bits := FEATURES[0][:10] > 127)
    expected = frechet_distance(bits, FEATURES[0]).item()
    assert scored("bits.npy features.npy")["frechet_distance"] == pytest.approx(expected)


def test_a_run_on_points_is_scored_on_the_points(scored, run):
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
        ("real two.pt", "--array-b NAME, or statistics as MEAN,COVARIANCE. It holds a.x (30, 10), y"),
        ("real fake.npy --keep-sizes --image-size 8", "not both"),
        ("fid.npz features.npy --pixel-range 0 1", "applies to neither side"),
        ("real named.pt --array-b x", "has no array 'x'"),
        ("real trap.pt --array-b mu", "could run code"),
        ("real narrow.npy", "narrow.npy has 4 and inception-2015 has 10"),
        ("real negated.npz", "negative eigenvalue"),
        ("real precision.npz", "symmetric matrix, not features"),
        ("real nan.npy", "NaN"),
        ("one.npy real", "fewer than 2 samples"),
        ("real trap.pt", "could run code"),
        ("real real/00.png", "is not supported"),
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
    torch.save({"a": {"x": FEATURES[0]}, "y": FEATURES[1]}, "two.pt")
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
