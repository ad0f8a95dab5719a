"""Scores against closed forms, SciPy and torchmetrics."""

import hashlib
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch.nn.functional import interpolate

from gan.config import configure
from gan.data import published
from gan.data.points import MIXTURES
from gan.kinds import kind_of
from gan.metrics import digits, extractors, swd
from gan.metrics.features import InceptionScore as OurScore
from gan.metrics.modes import mixture_scores, stacked_scores
from gan.metrics.swd import laplacian_pyramid
from gan.system.runtime import Runtime
from tests.gan.builders import (
    CPU,
    Projection,
    Trap,
    as_files,
    assert_same_run,
    given,
    read_json,
    read_log,
    saved,
)


@pytest.mark.parametrize(("name", "modes"), [("ring", 8), ("grid", 25)])
def test_true_data_scores_as_a_chi_squared_predicts(name, modes):
    scores = mixture_scores(MIXTURES[name].sample(50_000, 1).split(999), MIXTURES[name])
    assert scores == {"modes": modes, "high_quality": pytest.approx(1 - math.exp(-4.5), abs=2e-3)}


def test_only_a_good_sample_finds_a_mode():
    points = torch.tensor([[0.0, 0.149], [0.1, 0.1], [2.11, 2.11], [4.0, -4.0], [math.nan, 0.0]])
    assert mixture_scores([points], MIXTURES["grid"]) == {"modes": 2, "high_quality": 0.6}


def test_stacked_modes_and_kl():
    assert stacked_scores(torch.cartesian_prod(*[torch.arange(10)] * 3).split(64)) == {
        "modes": 1000,
        "kl": pytest.approx(0),
    }
    scores = stacked_scores([torch.tensor([[1, 2, 3]] * 3 + [[3, 2, 1]])])
    assert scores == {"modes": 2, "kl": pytest.approx(0.75 * math.log(750) + 0.25 * math.log(250))}


@pytest.mark.parametrize("splits", [1, 10])
def test_inception_score_equals_torchmetrics(splits, monkeypatch):
    from torchmetrics.image.inception import InceptionScore

    logits = 3 * torch.randn(200, 30, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    reference = InceptionScore(feature=torch.nn.Identity(), splits=splits)
    reference.update(logits)
    monkeypatch.setattr(torch, "randperm", torch.arange)  # torchmetrics shuffles before it splits
    wanted_mean, wanted_std = reference.compute()
    ours = OurScore(200, splits)
    for batch in logits.split(33):
        ours.add(batch)
    mean, std = ours.mean_and_std()
    assert mean == pytest.approx(wanted_mean.item(), rel=1e-9)
    assert std == pytest.approx(wanted_std.nan_to_num().item() * math.sqrt(1 - 1 / splits), rel=1e-6)


def scores_of(fake, data, runtime=None, **choices):
    kind = kind_of(configure(data, score_samples=len(fake), **choices), runtime or Runtime())
    return kind.measures()[-1](given(fake))


def swd_between(first, second):
    return swd.sliced_wasserstein(swd.distributions([first], 0, CPU), swd.distributions([second], 1, CPU))


def test_fid_equals_torchmetrics_on_the_same_features(extractor):
    from torchmetrics.image.fid import FrechetInceptionDistance

    real, fake = (
        np.random.default_rng(0).integers(0, [[[[[256]]]], [[[[200]]]]], (2, 130, 8, 8, 3)).astype(np.uint8)
    )
    np.savez("real.npz", real)
    scores = scores_of(fake[:70], "real.npz", image_size=8)

    class Features(Projection):
        def forward(self, images):
            return super().forward(images)[0]

    reference = FrechetInceptionDistance(feature=Features())
    reference.update(torch.from_numpy(real).permute(0, 3, 1, 2), real=True)
    reference.update(torch.from_numpy(fake[:70]).permute(0, 3, 1, 2), real=False)
    assert scores["fid"] == pytest.approx(reference.compute().item(), rel=1e-6)
    assert scores["real_samples"] == 130


@pytest.mark.parametrize(("side", "sides"), [(8, [8]), (32, [32, 16]), (96, [96, 48, 24]), (37, [37, 19])])
def test_the_pyramid_equals_scipys(side, sides):
    def blur(x):
        taps = np.array([1, 4, 6, 4, 1]) / 16
        return ndimage.convolve(x, np.outer(taps, taps)[None, None], mode="mirror")

    image = np.random.default_rng(0).random((2, 3, side, side))
    levels = laplacian_pyramid(torch.from_numpy(image))
    assert [level.shape[-1] for level in levels] == sides
    for level in levels[:-1]:
        smaller, spread = blur(image)[..., ::2, ::2], np.zeros_like(image)
        spread[..., ::2, ::2] = smaller
        np.testing.assert_allclose(level, image - 4 * blur(spread), atol=1e-12)
        image = smaller
    np.testing.assert_allclose(levels[-1], image, atol=1e-12)


def test_swd_of_noise_against_flat_images_is_the_mean_size_of_a_unit_normal():
    noise = torch.randint(
        256, (200, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    assert swd_between(noise, torch.full_like(noise, 77)) == pytest.approx(
        100 * math.sqrt(2 / math.pi), rel=0.01
    )


@pytest.mark.slow
def test_swd_ranks_real_images_above_blurred_ones(data_dir):
    real, other = torch.from_numpy(np.load(data_dir / "cifar10_10k.npz")["images"][:4000]).chunk(2)
    blurred = torch.from_numpy(ndimage.gaussian_filter(other.numpy(), (0, 1.5, 1.5, 0)))
    assert swd_between(real, other) < swd_between(real, blurred) / 3


def test_a_scoring_failure_keeps_the_run_and_the_other_scores(run, own):
    output = run(f"train {own} --steps 2 --samples 8 --out r")
    assert "weights-inception-2015-12-05-6726825d.pth at" in output[: output.index("Training")]
    assert "python -m gan.evaluate r" in output
    scores = read_json("r/scores.json")
    assert saved("r")["step"] == 2
    assert scores["swd"] > 0
    assert "fid" not in scores
    assert "no network in tests" in run("evaluate r", status=1)


def test_scoring_as_it_trains_reports_the_best_and_changes_no_weight(run, own, extractor):
    run(f"train {own} --steps 6 --score-every 2 --samples 20 --out r")
    run(f"train {own} --steps 6 --no-score --out unscored")
    history, best = read_log("r", "scores.jsonl"), read_json("r/scores.json")["best"]
    assert [row["step"] for row in history] == [2, 4, 6]
    assert (best["fid"], best["is"]) == (min(r["fid"] for r in history), max(r["is"] for r in history))
    assert_same_run("r", "unscored")


def test_a_run_remembers_its_data_root_and_extractor(run, pixels, monkeypatch, extractor):
    asked = []

    def cifar(root):
        asked.append(root.resolve())
        return pixels

    monkeypatch.setitem(published.IMAGE_SETS, "cifar10", cifar)
    Path("store").mkdir()
    options = "--image-size 8 --batch-size 4 --samples 4 --data-root store --extractor tiny"
    run(f"train --data cifar10 {options} --steps 1 --out r")
    run("train --resume --steps 2 --out r")
    run("evaluate r")
    assert asked == [Path("store").resolve()] * 3
    assert [row["extractor"] for row in read_log("r", "scores.jsonl")] == ["timm/tiny"] * 3


def test_a_weights_file_cannot_run_code(run, own):
    torch.save({"weights": Trap()}, "weights.pth")
    assert "more than tensors" in run(f"train {own} --steps 1 --extractor-weights weights.pth", status=1)
    assert not Path("code-ran").exists()


@pytest.fixture(scope="module")
def random_inception(tmp_path_factory):
    """Only 4 features are alive, since torch-fidelity's eigenvalues of a singular product lose digits."""
    from torch_fidelity import feature_extractor_inceptionv3 as module

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = module.FeatureExtractorInceptionV3("random", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # or the signal dies out on its way
    for name, branch in network.Mixed_7c.named_children():
        if name == "branch_pool" or name[-1] in "ab":
            branch.bn.weight.data[name[-1] in "ab" :] = 0
    network.Mixed_7c.branch1x1.bn.weight.data[:] = 0
    torch.nn.init.normal_(network.fc.bias, std=3)
    torch.nn.init.normal_(network.fc.weight)
    path = tmp_path_factory.mktemp("inception") / "random.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.mark.slow
def test_fid_and_is_equal_torch_fidelitys(scored, random_inception, monkeypatch):
    import torch_fidelity
    from torch_fidelity import metric_fid

    # Its means are float32, which moves its own eighth digit from one CPU to the next.
    statistics = metric_fid.fid_features_to_statistics
    monkeypatch.setattr(metric_fid, "fid_features_to_statistics", lambda rows: statistics(rows.double()))
    random = np.random.default_rng(0)
    real, fake = (
        random.integers(0, random.integers(*tops, (8, 1, 1, 3)), (8, 9, 9, 3), np.uint8)
        for tops in ((150, 256), (20, 60))
    )
    wanted = torch_fidelity.calculate_metrics(
        input1=as_files(fake, "fake"),
        input2=as_files(real, "real"),
        feature_extractor_weights_path=str(random_inception),
        **{"isc": True, "isc_splits": 1, "fid": True, "cuda": False, "save_cpu_ram": True, "verbose": False},
    )
    digest = hashlib.sha256(random_inception.read_bytes()).hexdigest()[:8]
    result = scored(f"real fake --extractor-weights {random_inception}")
    assert result["frechet_distance"] == pytest.approx(wanted["frechet_inception_distance"], rel=1e-8)
    assert (result["extractor"], "fid" in result) == (f"inception-2015@{digest}", False)

    monkeypatch.setattr(extractors, "STANDARD_SHA256", digest)
    scores = scores_of(fake, "real", Runtime(extractor_weights=random_inception), image_size=9)
    assert scores["is"] - 1 == pytest.approx(wanted["inception_score_mean"] - 1, rel=1e-3)
    assert scores["fid"] == pytest.approx(wanted["frechet_inception_distance"], rel=1e-8)


@pytest.mark.slow
def test_dinov2_is_scored_as_published_under_a_name_of_its_own(run, scored, data_dir):
    import timm
    from torchvision import transforms

    name, images = "timm/vit_small_patch14_dinov2.lvd142m", np.load(data_dir / "stl10_128.npz")["images"][:3]
    published_transform = transforms.Compose(
        [
            transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    with torch.no_grad():
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        batch = torch.stack([published_transform(Image.fromarray(image)) for image in images])
        # The authors' forward pass, by hand.
        grid = model.pos_embed[:, 1:].reshape(1, 37, 37, -1).permute(0, 3, 1, 2)
        tokens = model.patch_embed.proj(batch) + interpolate(grid, scale_factor=16.1 / 37, mode="bicubic")
        first = (model.cls_token + model.pos_embed[:, :1]).expand(3, -1, -1)
        rows = model.norm(model.blocks(torch.cat([first, tokens.flatten(2).mT], 1)))[:, 0]
    np.savez("theirs.npz", mu=rows.mean(0), sigma=np.cov(rows.T))
    np.save("images.npy", images)
    result = scored(f"theirs.npz images.npy --extractor {name}")
    assert (result["frechet_distance"] < 1e-3, result["extractor"]) == (True, f"{name}+bicubic224")
    np.savez("old.npz", mu=rows.mean(0), sigma=np.cov(rows.T), extractor=name)
    assert "save them again" in run(f"score old.npz images.npy --extractor {name}", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["timm/resnet18.a1_in1k", "timm/inception_v3.tv_in1k"])
def test_a_timm_model_stands_in_under_its_own_name(run, data_dir, model):
    images = np.load(data_dir / "stl10_128.npz")["images"]
    np.savez("own.npz", images[:16])
    run(f"train --data own.npz --batch-size 4 --steps 1 --samples 8 --out r --extractor {model}")
    scores = read_json("r/scores.json")
    assert (scores["extractor"], scores["samples"], scores["real_samples"]) == (model, 8, 16), scores
    assert not {"fid", "is", "errors"} & scores.keys()
    real = scores_of(images[16:24, ::3, ::3].copy(), "own.npz", Runtime(extractor=model))
    assert real["frechet_distance"] < scores["frechet_distance"]
    assert real["classifier_score"] > scores["classifier_score"]


@pytest.mark.slow
def test_the_classifier_is_trained_once_and_reads_stacked_real_digits(run, mnist_root):
    root = mnist_root
    output = run(
        f"train --data stacked-mnist --batch-size 4 --steps 1 --samples 20 --out r --data-root {root}"
    )
    assert "The MNIST classifier reached" in output
    assert "classifier reached" not in run("evaluate r")
    classifier, accuracy = digits.cached_classifier(Path("no-data-needed"), CPU)
    test_pixels, labels = published.mnist(root, train=False)
    found = digits.classify(classifier, test_pixels)
    assert (found == labels).double().mean() == accuracy == read_json("r/scores.json")["classifier_accuracy"]
    assert accuracy >= 0.984

    rows = torch.randint(10_000, (500, 3), generator=torch.Generator().manual_seed(0))
    scores = scores_of(test_pixels[rows].permute(0, 2, 3, 1), "stacked-mnist")
    assert scores["kl"] == pytest.approx(stacked_scores([labels[rows]])["kl"], abs=0.03)
