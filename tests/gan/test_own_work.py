"""People's own networks, points and grey images, averaged weights, and starting from another run."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import sqrtm

from bures_ops import Moments, frechet_distance
from gan.config import configure
from gan.kinds import kind_of
from gan.methods import METHODS
from gan.run import checkpoint
from gan.run.sampling import open_sampler
from gan.system.runtime import Runtime
from tests.gan.builders import CPU, as_version, assert_same_run, given, read_json, saved

QUICK = "train --batch-size 8 --no-score"
MINE = "--network mine:Net"
SOURCE = """
import math, pathlib, torch
from torch import nn

pathlib.Path("imported").touch()


class Judge(nn.Module):
    def __init__(self, inputs, norm=nn.Identity):
        super().__init__()
        first = nn.utils.spectral_norm(nn.Linear(inputs, 6))
        self.body = nn.Sequential(first, norm(6), nn.Tanh(), nn.Dropout())
        self.head, self.unused = nn.Linear(6, 1), nn.Linear(1, 1)
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, *inputs):
        features = self.body(torch.cat([x.view(len(x), -1) for x in inputs], 1)) * self.frozen
        return (self.head(features), features[..., None, None]) if len(inputs) == 1 else self.head(features)


class Net:
    def __init__(self, shape, latent_size):
        self.shape, self.size, self.latent_size = shape, math.prod(shape), latent_size

    def generator(self):
        return nn.Sequential(nn.LazyLinear(self.size), nn.Softsign(), nn.Unflatten(1, self.shape))

    def discriminator(self):
        return Judge(self.size, nn.BatchNorm1d)


class Whole(Net):
    def discriminator(self, pack, with_batch_norm):
        return Judge(pack * self.size, nn.BatchNorm1d if with_batch_norm else nn.Identity)

    def encoder(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(self.size, self.latent_size))

    reconstructor = encoder

    def joint_discriminator(self):
        return Judge(self.latent_size + self.size)


class Logits(Net):
    def discriminator(self):
        return nn.Linear(self.size, 1)


class Wide(Net):
    def generator(self):
        return nn.Linear(self.latent_size, 5)


class Broken(Net):
    def generator(self):
        return nn.Linear(self.no_such_size, 2)


class Twin(Net):
    def generator(self):
        return nn.Sequential(nn.LazyLinear(self.size), nn.Identity(), nn.Unflatten(1, self.shape))


class Fixed(Net):
    def generator(self):
        return nn.Linear(7, 2)


class Sigmoid(Net):
    ending = nn.Sigmoid

    def generator(self):
        return nn.Sequential(nn.LazyLinear(self.size), self.ending(), nn.Unflatten(1, self.shape))


class Tanh(Sigmoid):
    ending = nn.Tanh


class Relu(Sigmoid):
    ending = nn.ReLU


class Odds(Net):
    def discriminator(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(self.size, 1), nn.Sigmoid(), nn.Flatten(0))
"""


def sampler_of(folder, network=None):
    return open_sampler(checkpoint.load(Path(folder)), CPU, network)


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize("method", METHODS)
def test_an_own_network_trains_with_every_method_and_resumes_exactly(run, own, method):
    line = f"train {own} --network mine:Whole --method {method} --no-score"
    run(f"{line} --steps 2 --out whole")
    run(f"{line} --steps 1 --out parts")
    first = saved("parts")["networks"]["generator"]["0.weight"]
    run(f"{line} --steps 2 --out parts --resume")
    assert_same_run("whole", "parts")
    assert not first.equal(saved("parts")["networks"]["generator"]["0.weight"])


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    ("network", "method", "cause"),
    [
        ("Net", "pacgan2", "needs discriminator(pack)"),
        ("Net", "wgan-gp", "needs a discriminator without batch norm"),
        ("Net", "mdgan-v1", "needs a method encoder()"),
        ("Net", "veegan", "needs a method joint_discriminator()"),
        ("Logits", "alt-bures", "returns (logits, features)"),
        ("Wide", "gan", "must give shape (3, 2) for 3 inputs, not (3, 5)"),
        ("Broken", "gan", "mine.py, line 5"),
        ("Fixed", "gan", "(3, 256) by --latent-size"),
        ("Odds", "gan", "discriminator ends in a sigmoid. Return the logits"),
        ("Tanh", "gan", "generator ends in a tanh. Points are not bounded, so end in a linear layer"),
        ("Sigmoid", "gan", "generator ends in a sigmoid"),
        ("Missing", "gan", "has no attribute 'Missing'"),
    ],
)
def test_a_missing_or_wrong_part_is_named_before_anything_is_written(run, network, method, cause):
    assert cause in run(f"train --network mine:{network} --method {method} --out r", status=1)
    assert not Path("r").exists()


@pytest.mark.usefixtures("mine")
def test_logits_alone_will_do_for_a_method_without_features(run):
    assert "modes" in run("train --network mine:Logits --method wgan-gp --batch-size 8 --steps 1")


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize("line", ["sample r", "evaluate r", "train --resume --steps 2 --out r"])
def test_a_checkpoint_imports_nothing_by_itself(run, line):
    run(f"{QUICK} {MINE} --steps 1 --out r")
    del sys.modules["mine"]
    Path("imported").unlink()
    assert f"add {MINE}" in run(line, status=1)
    assert "does not fit" in run(f"{QUICK} --init r --out other", status=1)
    assert not Path("imported").exists()
    run(f"{line} {MINE}")
    assert Path("imported").exists()


@pytest.mark.usefixtures("mine")
def test_an_image_generator_must_reach_black_but_a_stored_one_always_opens(run, own):
    line = f"train {own} --steps 1 --no-score --out r --network mine:"
    for ending in ("Sigmoid", "Relu"):
        assert f"ends in a {ending.lower()}. Images run from -1 to 1" in run(line + ending, status=1)
    run(line + "Tanh")
    run("train --resume --steps 2 --no-score --out r --network mine:Tanh=mine:Sigmoid")
    assert (saved("r")["step"], saved("r")["config"]["network"]) == (2, "mine:Tanh")


@pytest.mark.usefixtures("mine")
def test_the_latent_size_is_a_setting_of_the_run(run):
    run(f"{QUICK} --network mine:Fixed --latent-size 7 --steps 1 --out r")
    assert "64 samples" in run("sample r --count 64 --network mine:Fixed")
    assert "--latent-size 7, which" in run("train --resume --latent-size 8 --out r", status=1)


@pytest.mark.usefixtures("mine")
def test_each_run_gets_its_own_class_or_is_refused(run, scored):
    for name, network in {"net": "mine:Net", "twin": "mine:Twin", "mlp": "mlp"}.items():
        run(f"{QUICK} --network {network} --steps 1 --samples 50 --out {name}")
    for line in ("sample twin", "evaluate twin", "train --resume --out twin"):
        assert "has --network mine:Twin, not mine:Net" in run(f"{line} {MINE}", status=1)
    assert "add --network mine:Twin" in run(f"score net twin {MINE}", status=1)
    assert "Neither side is a run with --network mine:Net" in run(f"score mlp grid {MINE}", status=1)
    samples = {
        name: torch.cat(list(sampler_of(name, network).scored(50))).double()
        for name, network in {"net": "mine:Net", "twin": "mine:Twin", "mlp": None}.items()
    }
    for other, flag in (("twin", "--network mine:Twin"), ("mlp", "")):
        wanted = frechet_distance(samples["net"], samples[other]).item()
        assert scored(f"net {other} {flag} {MINE}")["frechet_distance"] == pytest.approx(wanted)


def test_the_manuals_network_trains(run, own, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    Path("my_nets.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(Path.cwd())
    run(f"train {own} --network my_nets:Small --steps 1 --no-score --out r")
    assert "64 samples" in run("sample r --network my_nets:Small")


@pytest.fixture
def points():
    """Columns in very different units, the last one constant."""
    rows = np.random.default_rng(0).standard_normal((500, 4)) * [1e3, 1, 1e-3, 0] + [1.7e9, 0, 5, 7]
    np.save("points.npy", rows)
    return rows


def test_own_points_are_sampled_in_their_own_units_and_scored_standardised(run, scored, points):
    run("train --data points.npy --batch-size 64 --steps 200 --samples 2000 --out r")
    Moments().update(points).save("statistics.npz")
    others = [
        scored(line)["frechet_distance"] for line in ("r points.npy", "statistics.npz r --save-b r.npz")
    ]
    np.testing.assert_allclose(Moments.load("r.npz").mean[[0, 2]], [1.7e9, 5], rtol=1e-3)
    Path("points.npy").unlink()
    run("sample r")
    run("sample r --count 500 --out fakes.npz")
    fakes = np.load("fakes.npz")["points"]
    assert (fakes[:, 3] == 7).all()
    assert (abs(fakes.mean(0) - points.mean(0))[:3] < points.std(0)[:3]).all()
    np.testing.assert_allclose(fakes.std(0), points.std(0), rtol=0.5)

    samples = torch.cat(list(sampler_of("r").scored(2_000))).numpy()
    x, y = ((rows - points.mean(0))[:, :3] / points.std(0, ddof=1)[:3] for rows in (points, samples))
    a, b = np.cov(x.T), np.cov(y.T)
    wanted = ((x.mean(0) - y.mean(0)) ** 2).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert [read_json("r/scores.json")["frechet_distance"], *others] == pytest.approx([wanted] * 3, rel=1e-5)


def test_small_columns_count_in_the_score_of_points(data_dir):
    real = np.load(data_dir / "mixed_units.npz")["breast_cancer"].astype(np.float64)
    np.save("real.npy", real)
    kind = kind_of(configure("real.npy"), Runtime())
    kind.load()
    bootstrap = real[np.random.default_rng(0).integers(0, len(real), len(real))]
    flattened = np.where(real.std(0) >= np.sort(real.std(0))[-4], real, real.mean(0))
    good, bad = (kind.measures()[0](given(rows))["frechet_distance"] for rows in (bootstrap, flattened))
    assert good < 1 < 15 < bad


@pytest.mark.parametrize("data", ["grid", "points.npy"])
def test_a_default_run_on_points_is_scored_as_it_goes(points, data):
    config = configure(data)
    assert config.steps / config.score_every == 5


def test_own_points_are_drawn_on_their_principal_axes_with_a_legend():
    from matplotlib.figure import Figure

    random = np.random.default_rng(0)
    rows = random.standard_normal((400, 5)) @ random.standard_normal((5, 5))
    np.savez("a.npz", features=rows, labels=np.eye(400, 3))
    kind, axes = kind_of(configure("a.npz"), Runtime()), Figure().subplots()
    kind.load()
    view = kind.view(torch.from_numpy(rows))
    np.testing.assert_allclose(
        np.cov(view.T), np.diag(np.linalg.eigvalsh(np.corrcoef(rows.T))[:-3:-1]), atol=1e-9
    )
    kind.draw(axes, view)
    assert axes.get_legend_handles_labels()[1][:2] == ["real", "generated"]


@pytest.mark.parametrize(("method", "width"), [("mdgan-v1", 5), ("veegan", 5), ("pacgan2", 1)])
def test_every_part_of_the_mlp_takes_any_number_of_coordinates(run, method, width):
    np.save("a.npy", np.random.default_rng(0).integers(0, 9, (20, width)))
    assert "Frechet distance" in run(f"train --data a.npy --method {method} --batch-size 8 --steps 1")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (np.array([[1, 2], [3, np.nan]]), "", "the first at [1, 1]"),
        (np.zeros((1, 3)), "", "N at least 2"),
        (np.zeros((2, 5_000)), "", "k at most 4,096"),
        (np.zeros((9, 784)), "--image-size 28", "An array of images has 3 or 4 dimensions"),
        (np.zeros(9), "", "no array of images or points"),
    ],
)
def test_points_that_cannot_train_name_the_cause(run, rows, options, cause):
    np.save("a.npy", rows)
    assert cause in run(f"train --data a.npy {options}", status=1)


@pytest.mark.parametrize("options", ["--method mdgan-v2", "--method pacgan2"])
def test_grey_images_train_sample_and_score_in_one_channel(run, pixels, extractor, options):
    Path("grey").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image[..., 0]).convert("RGB" if number % 2 else "L").save(f"grey/{number}.png")
    run(f"train --data grey --image-size 8 --batch-size 4 --steps 1 --samples 4 {options} --out r")
    assert {"fid", "swd"} <= read_json("r/scores.json").keys()
    run("sample r --count 2 --out fakes")
    assert Image.open("fakes/000001.png").mode == Image.open("r/samples.png").mode == "L"


def test_a_stored_run_on_grey_images_keeps_its_three_channels(run, own, pixels):
    run(f"train {own} --steps 1 --no-score --out r")
    as_version(2, "r")
    np.savez("own.npz", images=pixels[..., 0])
    assert "images of 3 x 8 x 8" in run("train --resume --steps 2 --no-score --out r")


def test_mnist_trains_in_grey(run, mnist_root):
    run(f"{QUICK} --data mnist --steps 1 --out r --data-root", mnist_root)
    run("sample r --count 3 --out fakes.npz")
    assert (np.load("fakes.npz")["images"].shape, saved("r")["data_count"]) == ((3, 28, 28, 1), 60_000)


def test_the_average_is_of_the_steps_taken_and_is_what_is_sampled(run):
    history = []
    for step in (1, 2, 3):
        run(f"{QUICK} --ema 0.5 --steps {step} --out r" + " --resume" * (step > 1))
        history.append(saved("r")["networks"]["generator"])
    wanted = {key: sum(2**i * state[key] for i, state in enumerate(history)) / 7 for key in history[0]}
    torch.testing.assert_close(sampler_of("r").generator.state_dict(), wanted, rtol=0, atol=1e-7)
    assert "averaged weights" in run("evaluate r")
    run(f"{QUICK} --steps 3 --out plain")
    torch.testing.assert_close(saved("plain")["networks"], saved("r")["networks"], rtol=0, atol=0)
    run("evaluate plain")
    assert "ema" not in read_json("plain/scores.json")


def test_init_takes_the_weights_that_fit_and_nothing_else(run):
    run(f"{QUICK} --steps 3 --out first")
    run(f"{QUICK} --data ring --init first --seed 1 --learning-rate 0 --steps 1 --out second")
    first, second = saved("first"), saved("second")
    torch.testing.assert_close(second["networks"], first["networks"], rtol=0, atol=0)
    assert (second["step"], second["optimizers"]["generator"][0]["step"]) == (1, 1)
    output = run(f"{QUICK} --method pacgan2 --init first/checkpoint.pt --steps 1")
    assert "no discriminator that fits" in output
    assert "Starting from the generator of" in output


def test_init_takes_the_averaged_generator(run):
    run(f"{QUICK} --steps 3 --ema 0.5 --out first")
    assert "averaged generator" in run(f"{QUICK} --init first --learning-rate 0 --steps 1 --out second")
    torch.testing.assert_close(
        saved("second")["networks"]["generator"], saved("first")["average"], rtol=0, atol=0
    )


def test_init_refuses_a_generator_that_does_not_fit(run, own):
    run(f"{QUICK} --steps 1 --out first")
    assert "has --network mlp for samples of shape (2,)" in run(f"train {own} --init first --out r", status=1)
    assert not Path("r").exists()
