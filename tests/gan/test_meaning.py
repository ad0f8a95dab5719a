"""Samples, scores and forecasts mean what they appear to mean."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gan.config import configure
from gan.data.images import to_pixels
from gan.kinds import kind_of
from gan.methods import with_options
from gan.metrics import swd
from gan.run.sampling import Sampler
from gan.system import console
from gan.system.runtime import Runtime
from gan.training.trainer import Trainer
from tests.gan.builders import CPU, as_version, given, peak_megabytes, read_json, read_log, small_trainer


def test_samples_have_the_spread_of_training_however_stale_the_running_statistics():
    trainer = small_trainer("gan", "dcgan")
    trainer.advance()
    kind, state = kind_of(trainer.config, Runtime()), trainer.state_dict()
    before = {key: value.clone() for key, value in state["networks"]["generator"].items()}
    spread = torch.cat(list(Sampler(kind, state).batches(256, 0))).float().std(0).mean()
    torch.testing.assert_close(trainer.networks["generator"].state_dict(), before, rtol=0, atol=0)

    generator, latents = trainer.networks["generator"], torch.randn(256, 100)
    stale, live = (to_pixels(generator.train(mode)(latents)).float().std(0).mean() for mode in (False, True))
    assert spread.item() == pytest.approx(live.item(), rel=0.05)
    assert stale < live / 3


@pytest.mark.parametrize("version", [2, 3])
def test_a_score_against_other_data_is_named_and_leaves_the_runs_own(run, own, pixels, extractor, version):
    run(f"train {own} --steps 1 --samples 8 --score-every 1 --out r")
    if version == 2:
        as_version(2, "r")
    scores = read_json("r/scores.json")
    assert scores["data"] == str(Path("own.npz").resolve())
    np.savez("other.npz", pixels // 2)
    assert f"against {Path('other.npz').resolve()}" in run("evaluate r --data other.npz")
    other = read_log("r", "scores.jsonl")[-1]
    assert (Path(other["data"]).name, other["apart"]) == ("other.npz", "other data")
    assert other["fid"] != scores["fid"]
    assert read_json("r/scores.json") == scores
    run("train --resume --out r")
    assert read_json("r/scores.json") == scores
    Path("own.npz").rename("moved.npz")
    run("evaluate r --data moved.npz")
    assert Path(read_json("r/scores.json")["data"]).name == "moved.npz"


def test_data_that_changed_in_place_is_other_data(run, own, pixels, extractor):
    run(f"train {own} --steps 1 --samples 8 --out r")
    scores = read_json("r/scores.json")
    np.savez("own.npz", images=pixels // 2)
    assert "not the data that the run trained on" in run("evaluate r")
    assert read_json("r/scores.json") == scores
    run("train --resume --data own.npz --out r")
    assert read_json("r/scores.json")["fid"] != scores["fid"]


def test_real_statistics_are_cached_by_content_and_extractor(pixels, extractor):
    def extracted(name, images):
        np.savez(name, images)
        kind, extractor.seen = kind_of(configure(name, image_size=8, score_samples=4), Runtime()), 0
        fid = kind.measures()[-1](given(pixels))["fid"]
        return extractor.seen - 4, pytest.approx(fid, rel=1e-9)

    count, fid = extracted("a.npz", pixels)
    assert (count, extracted("copy.npz", pixels)) == (12, (0, fid))
    (cached,) = Path("cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:99])
    assert extracted("a.npz", pixels) == (12, fid)
    assert extracted("a.npz", pixels // 2)[0] == 12
    extractor.scale += 1
    assert extracted("a.npz", pixels)[0] == 12


def test_swd_from_histograms_equals_swd_from_sorting():
    random = torch.Generator().manual_seed(0)
    first, second = torch.randint(256, (2, 40, 32, 32, 3), dtype=torch.uint8, generator=random)
    for other in (second, second.sort(1).values):
        sets = list(enumerate([[first], [other]]))
        a, b = (torch.cat(list(swd.projections(s, seed, CPU)), 2).sort().values for seed, s in sets)
        found = swd.sliced_wasserstein(*(swd.distributions(s, seed, CPU) for seed, s in sets))
        assert found == pytest.approx(100 * (a - b).abs().mean().item(), rel=1e-3)


def test_real_images_score_the_floor_that_swd_shows(run, data_dir):
    images = np.load(data_dir / "cifar10_10k.npz")["images"]
    np.savez("real.npz", images[:200])
    scores = kind_of(configure("real.npz"), Runtime()).measures()[0](given(images[200:]))
    assert scores["swd_samples"] == 100
    assert (scores["swd"], scores["swd_floor"]) == pytest.approx((5.0, 5.0), rel=0.25)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scoring_takes_no_more_memory_for_more_samples():
    """Keeping the 5,000 images, their logits or their patches would take 61, 80 or 188 MB."""
    setup = """
import torch
from gan.metrics import features, swd
cpu = torch.device("cpu")
def score(count):
    def batches(side):
        return (torch.randint(256, (50, side, side, 3), dtype=torch.uint8) for _ in range(count // 50))
    extractor = lambda x: (x[:, 0, 0, :9].float(), x.flatten(1)[:, :4_000].float())
    on_logits = features.InceptionScore(count, 10).add
    features.moments_of(features.extracted(extractor, batches(64), cpu, on_logits))
    swd.distributions(batches(8), 0, cpu)
score(500)
"""
    assert peak_megabytes(setup, "score(5_000)") < 40


def test_a_long_run_says_its_eta_in_its_first_seconds_and_then_ever_more_rarely(run, own, monkeypatch):
    """On a clock where a step takes 2 s, and the first, which compiles, 100 s."""
    clock, advance = [0], Trainer.advance

    def timed(trainer):
        clock[0] += 2 if trainer.step else 100
        return advance(trainer) if trainer.step < 9 else sys.exit(7)

    monkeypatch.setattr(console, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Trainer, "advance", timed)
    output = run(f"train {own} --no-score", status=7)
    assert "Training 2/100,000  ETA 2 days, 7:33:16" in output
    assert output.count("Training") == 1


@pytest.mark.parametrize(("data", "wanted"), [("grid", (10, 5)), ("ring", (10, 5)), ("cifar10", (5, 10))])
def test_wgan_gp_has_the_authors_settings_on_points(data, wanted):
    options = with_options(configure(data, method="wgan-gp")).options
    assert (options["critic_steps"], options["weight"]) == wanted


def test_a_folder_for_samples_may_have_a_dot_in_its_name(run, own):
    run(f"train {own} --steps 1 --no-score --out r")
    run("sample r --count 2 --out fakes_lr0.001")
    assert sorted(path.name for path in Path("fakes_lr0.001").iterdir()) == ["000000.png", "000001.png"]
    assert "not a .jpg file" in run("sample r --out fakes.jpg", status=1)
