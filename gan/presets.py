"""The paper's settings, one row for each data set and network."""

from dataclasses import dataclass, replace

OWN_IMAGES, OWN_POINTS = "your images", "your points"


@dataclass(frozen=True)
class Preset:
    steps: int
    image_size: int | None = None  # None: points
    channels: int | None = 3  # an image's colours or a point's coordinates; None: as the data has
    batch_size: int = 256
    latent_size: int = 100
    learning_rate: float = 1e-3
    beta1: float = 0.5
    beta2: float = 0.999
    linear_decay: bool = False
    alternate: bool = False  # G steps on two groups of fakes and then D steps, instead of both at once
    pixel_noise: bool = False
    log_every: int = 10
    score_samples: int = 10_000
    score_splits: int = 1
    score_every: int = 0  # 0: only the last step is scored


_POINTS = Preset(
    steps=25_000, channels=2, latent_size=256, log_every=100, score_samples=3_000, score_every=5_000
)
_RESNET = Preset(
    steps=200_000,
    image_size=32,
    batch_size=64,
    latent_size=128,
    learning_rate=5e-4,
    beta1=0.0,
    beta2=0.9,
    linear_decay=True,
    alternate=True,
    pixel_noise=True,
    score_samples=50_000,
    score_splits=10,
    score_every=10_000,
)

# The first row of a data set is its default.
PRESETS = {
    ("grid", "mlp"): _POINTS,
    ("ring", "mlp"): _POINTS,
    ("stacked-mnist", "conv3"): Preset(steps=25_000, image_size=28),
    ("stacked-mnist", "conv2"): Preset(steps=25_000, image_size=28),
    ("stacked-mnist", "conv4"): Preset(steps=25_000, image_size=28, batch_size=64, learning_rate=2e-4),
    ("mnist", "dcgan"): Preset(steps=25_000, image_size=28, channels=1),
    ("mnist", "resnet"): replace(_RESNET, channels=1),
    ("cifar10", "dcgan"): Preset(steps=100_000, image_size=32),
    ("cifar10", "resnet"): _RESNET,
    ("cifar100", "dcgan"): Preset(steps=100_000, image_size=32),
    ("cifar100", "resnet"): _RESNET,
    ("stl10", "dcgan"): Preset(steps=150_000, image_size=96, score_samples=5_000),
    ("stl10", "resnet"): replace(_RESNET, steps=300_000, image_size=48),
    ("stl10", "resnet96"): replace(_RESNET, steps=300_000, image_size=96),
    (OWN_IMAGES, "dcgan"): Preset(steps=100_000, image_size=32, channels=None),
    (OWN_IMAGES, "resnet"): replace(_RESNET, channels=None),
    (OWN_POINTS, "mlp"): replace(_POINTS, channels=None, score_samples=10_000),
}
NAMED_DATA = tuple(dict.fromkeys(data for data, _ in PRESETS if data not in (OWN_IMAGES, OWN_POINTS)))
