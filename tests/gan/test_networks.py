"""Layer shapes against the paper's Tables 12, 13 and 15 to 24."""

import math

import pytest
import torch
from torch import nn

from gan.config import configure
from gan.methods import METHODS
from gan.networks import architecture
from gan.networks.classifier import digit_classifier
from gan.networks.mlp import Tanh
from gan.networks.resnet import Block

pytestmark = pytest.mark.usefixtures("full_size")

WORDS = {
    "ReLU": "relu",
    "LeakyReLU": "leaky",
    "Tanh": "tanh",
    "BatchNorm1d": "bn",
    "BatchNorm2d": "bn",
    "Dropout": "dropout",
    "Flatten": "",
}


def layers(module, x):
    """One word for each layer: its kind, or its output as `width` or `channels@side`."""
    words = []
    for layer in module:
        x = layer(x)
        shape = f"{x.shape[1]}@{x.shape[2]}" if x.ndim == 4 else str(x.shape[-1])
        words.append(WORDS.get(type(layer).__name__, shape))
    return " ".join(filter(None, words))


def trace(data, network, part):
    config = configure(data, network)
    with torch.device("meta"):
        module = getattr(architecture(config), part)()
        x = torch.empty(2, *((config.latent_size,) if part == "generator" else config.sample_shape))
        if part == "discriminator":
            module = [*module.body, module.head]
        return f"{x.shape[1]}: {layers(module, x)}"


MNIST_END = "128@7 relu bn 64@14 relu bn 3@28 tanh"
MNIST_G = f"100: 12544 relu bn 256@7 {MNIST_END}"
MNIST_D = "3: 64@14 leaky 128@7 leaky bn"
TABLES = {
    "grid mlp generator": "256: 128 tanh 128 tanh 2",
    "grid mlp discriminator": "2: 128 tanh 128 tanh 1",
    "grid mlp encoder": "2: 128 tanh 256",
    "grid mlp reconstructor": "2: 128 relu 128 relu 256",
    "stacked-mnist conv4 generator": f"100: 2048 relu bn 512@2 256@4 relu bn {MNIST_END}",
    "stacked-mnist conv4 discriminator": f"{MNIST_D} 256@4 leaky bn 512@2 leaky bn 1",
    "stacked-mnist conv3 generator": MNIST_G,
    "stacked-mnist conv3 discriminator": f"{MNIST_D} 256@4 leaky bn 1",
    "stacked-mnist conv2 generator": MNIST_G,
    "stacked-mnist conv2 discriminator": f"{MNIST_D} 1",
    "stacked-mnist conv3 encoder": "3: 3@14 relu bn 64@7 relu bn 128@7 relu bn 100",
    "cifar10 dcgan generator": "100: 16384 relu bn 256@8 128@8 relu bn 64@16 relu bn 3@32 tanh",
    "cifar10 dcgan discriminator": "3: 64@16 leaky 128@8 leaky bn 256@4 leaky bn 1",
    "cifar10 dcgan encoder": "3: 3@16 relu bn 64@8 relu bn 128@8 relu bn 100",
    "cifar10 dcgan reconstructor": "3: 128 relu 128 relu 100",
    "stl10 dcgan generator": "100: 36864 relu bn 256@12 256@12 relu bn "
    "128@24 relu bn 64@48 relu bn 3@96 tanh",
    "stl10 dcgan discriminator": "3: 64@48 leaky 128@24 leaky bn 256@12 leaky bn 512@6 leaky bn 1",
    "stl10 dcgan encoder": "3: 3@48 relu bn 64@24 relu bn 128@12 relu bn 256@12 relu bn 100",
    "cifar10 resnet generator": "128: 3200 200@4 200@8 200@16 200@32 bn relu 3@32 tanh",
    "cifar10 resnet discriminator": "3: 200@16 200@8 200@4 200@4 200@4 relu 200 1",
    "stl10 resnet generator": "128: 7200 200@6 200@12 200@24 200@48 bn relu 3@48 tanh",
    "stl10 resnet discriminator": "3: 200@24 200@12 200@6 200@3 200@3 200@3 relu 200 1",
    "stl10 resnet96 generator": "128: 7200 200@6 200@12 200@24 200@48 200@96 bn relu 3@96 tanh",
    "stl10 resnet96 discriminator": "3: 200@48 200@24 200@12 200@6 200@6 200@6 relu 200 1",
}


@pytest.mark.parametrize("name", TABLES)
def test_layers_match_the_tables(name):
    assert trace(*name.split()) == TABLES[name]


def test_the_classifier_matches_table_17():
    found = layers(digit_classifier(), torch.zeros(1, 1, 28, 28))
    assert found == "32@24 relu 32@12 64@8 relu 64@4 1024 relu dropout 10"


@pytest.mark.parametrize(
    ("data", "network", "width"),
    [
        ("ring", "mlp", 128),
        ("stacked-mnist", "conv2", 6272),
        ("stacked-mnist", "conv3", 4096),
        ("stacked-mnist", "conv4", 2048),
        ("cifar100", "dcgan", 4096),
        ("stl10", "dcgan", 18432),
        ("stl10", "resnet", 200),
    ],
)
def test_feature_widths(data, network, width):
    config = configure(data, network)
    with torch.device("meta"):
        logits, features = architecture(config).discriminator()(torch.empty(3, *config.sample_shape))
    assert (logits.shape, features.shape) == ((3,), (3, width))


@pytest.mark.parametrize("side", [8, 9, 30, 50, 64, 255])
def test_a_dcgan_fits_any_image_size(side):
    with torch.device("meta"):
        family = architecture(configure("cifar10", image_size=side))
        images = family.generator()(torch.empty(2, 100))
        assert images.shape == (2, 3, side, side)
        assert family.discriminator()(images)[0].shape == (2,)
        assert family.encoder()(images).shape == (2, 100)


def test_veegan_joins_the_latent_to_the_convolutional_features():
    judge = architecture(configure("cifar10")).joint_discriminator().judge
    assert layers([*judge.body, judge.head], torch.zeros(1, 100 + 4096)) == "512 relu 512 relu 1"


def of_kind(network, *kinds):
    return [layer for layer in network.modules() if isinstance(layer, kinds)]


def test_dcgan_constants():
    family = architecture(configure("cifar10", image_size=8))
    generator, discriminator = family.generator(), family.discriminator()
    assert all(layer.bias is None for layer in of_kind(generator, nn.Linear, nn.ConvTranspose2d))
    assert {(layer.eps, layer.momentum) for layer in of_kind(discriminator, nn.BatchNorm2d)} == {(1e-3, 0.01)}
    assert {layer.negative_slope for layer in of_kind(discriminator, nn.LeakyReLU)} == {0.3}
    last = of_kind(discriminator, nn.Conv2d)[-1]
    assert last.weight.var().item() == pytest.approx(2 / (25 * (128 + 256)), rel=0.02)
    assert not last.bias.any()


@pytest.mark.parametrize("method", ["wgan-gp", "unrolled"])
def test_no_batch_norm_where_the_discriminator_is_differentiated_twice(method):
    networks = METHODS[method].build(architecture(configure("cifar10", image_size=8)))
    assert not of_kind(networks["discriminator"], nn.BatchNorm2d)


def test_resnet_blocks():
    family = architecture(configure("cifar10", "resnet"))
    up, (first, down, _, flat, _) = (
        of_kind(family.generator(), Block)[0],
        of_kind(family.discriminator(), Block),
    )

    def kinds(block):
        return " ".join(type(layer).__name__ for layer in block.residual)

    assert kinds(up) == "BatchNorm2d ReLU Upsample Conv2d BatchNorm2d ReLU Conv2d"
    assert kinds(first) == "Conv2d ReLU Conv2d AvgPool2d"
    assert kinds(down) == "GroupNorm ReLU Conv2d GroupNorm ReLU Conv2d AvgPool2d"
    assert not list(flat.shortcut.parameters())
    assert (down.residual[0].num_groups, up.residual[0].running_mean) == (1, None)
    assert down.residual[2].weight.abs().max().item() == pytest.approx(math.sqrt(3 * 4 / 3600), rel=1e-3)
    assert down.shortcut[1].weight.abs().max().item() == pytest.approx(math.sqrt(3 * 2 / 400), rel=1e-3)


def test_the_fast_tanh_equals_torchs_to_the_second_derivative():
    x = torch.linspace(-30, 30, 6001, requires_grad=True)

    def derivatives(y):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(first.sum(), x)[0]

    torch.testing.assert_close(derivatives(Tanh()(x)), derivatives(x.tanh()), rtol=0, atol=1e-6)
