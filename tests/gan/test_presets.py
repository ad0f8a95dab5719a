import pytest

from gan.config import configure

ADAM, RESNET_ADAM = (1e-3, 0.5, 0.999), (5e-4, 0.0, 0.9)


@pytest.mark.parametrize(
    ("data", "network", "steps", "batch", "side", "adam", "samples", "splits"),
    [
        ("stacked-mnist", "conv2", 25_000, 256, 28, ADAM, 10_000, 1),
        ("stacked-mnist", "conv3", 25_000, 256, 28, ADAM, 10_000, 1),
        ("stacked-mnist", "conv4", 25_000, 64, 28, (2e-4, 0.5, 0.999), 10_000, 1),
        ("cifar10", "dcgan", 100_000, 256, 32, ADAM, 10_000, 1),
        ("cifar100", "dcgan", 100_000, 256, 32, ADAM, 10_000, 1),
        ("stl10", "dcgan", 150_000, 256, 96, ADAM, 5_000, 1),
        ("cifar10", "resnet", 200_000, 64, 32, RESNET_ADAM, 50_000, 10),
        ("stl10", "resnet", 300_000, 64, 48, RESNET_ADAM, 50_000, 10),
        ("stl10", "resnet96", 300_000, 64, 96, RESNET_ADAM, 50_000, 10),
    ],
)
def test_the_image_presets_are_the_papers(data, network, steps, batch, side, adam, samples, splits):
    config = configure(data, network)
    assert (config.steps, config.batch_size, config.image_size) == (steps, batch, side)
    assert (config.learning_rate, config.beta1, config.beta2) == adam
    assert (config.score_samples, config.score_splits) == (samples, splits)
