"""The benchmarks' inputs: real data where BURES_TEST_DATA has it, else look-alikes."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Case(NamedTuple):
    rows: int
    features: int
    problems: int = 1

    def __str__(self) -> str:
        shape = f"{self.rows}x{self.features}"
        return shape if self.problems == 1 else f"{self.problems} of {shape}"


PAPER_SHAPES = (Case(256, 128), Case(64, 200), Case(64, 2048), Case(256, 4096), Case(256, 18432))
TINY_PROBLEMS = Case(32, 16, problems=2048)


def _data_folder() -> Path | None:
    folder = os.environ.get("BURES_TEST_DATA")
    return Path(folder) if folder else None


def source() -> str:
    return "synthetic features" if _data_folder() is None else "real discriminator features"


def features(case: Case, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """A float32 real and fake batch: Grid's features up to 128 wide, and CIFAR-10's above."""
    generator = torch.Generator().manual_seed(0)
    pair = _stored_pair("grid" if case.features <= 128 else "cifar10", generator)
    rows, width = pair.shape[1:]
    if case.features > width:  # one more layer, with random weights
        layer = torch.randn(width, case.features - width, generator=generator) / width**0.5
        pair = torch.cat([pair, torch.nn.functional.leaky_relu(pair @ layer, 0.3)], -1)
    elif case.features < width:
        pair = pair[..., torch.randperm(width, generator=generator)[: case.features]]
    if case.rows > rows:  # points between two stored rows, bent so that they add rank
        first, second = pair[:, torch.randint(rows, (2, case.rows - rows), generator=generator)].unbind(1)
        share = torch.rand(case.rows - rows, 1, generator=generator)
        pair = torch.cat([pair, torch.lerp(first, second, share) + 0.1 * first * second], 1)
    if case.problems > 1:
        pair = pair[
            :, torch.rand(case.problems, pair.shape[1], generator=generator).argsort(-1)[:, : case.rows]
        ]
    real, fake = pair[..., : case.rows, :]
    return real.contiguous().to(device), fake.contiguous().to(device)


def _stored_pair(name: str, generator: torch.Generator) -> Tensor:
    folder = _data_folder()
    if folder is not None:
        with np.load(folder / f"features/{name}.npz") as archive:
            return torch.from_numpy(np.stack([archive["real"], archive["fake"]])).float()
    # A random network on a few latent dimensions has the same quickly falling spectrum.
    latent, width = (2, 128) if name == "grid" else (32, 4096)
    pair = torch.randn(2, 256, latent, generator=generator)
    pair[1] *= 0.8
    for size in (128, width):
        pair = torch.tanh(
            pair @ torch.randn(pair.shape[-1], size, generator=generator) / pair.shape[-1] ** 0.5
        )
    return pair


def gaussian(case: Case, condition: float) -> tuple[Tensor, Tensor]:
    """A float32 real and fake batch on the same random axes, with near but unequal means and variances."""
    generator, d = torch.Generator().manual_seed(0), case.features
    axes = torch.linalg.qr(torch.randn(d, d, generator=generator)).Q
    deviations = _spectrum(d, condition).sqrt().float() * (
        0.75 + 0.5 * torch.rand(2, 1, 1, d, generator=generator)
    )
    means = 0.5 + 0.02 * torch.randn(2, 1, 1, d, generator=generator)
    pair = torch.randn(2, case.problems, case.rows, d, generator=generator) * deviations @ axes + means
    real, fake = pair.squeeze(1)
    return real, fake


def covariances(
    d: int, count: int = 1, condition: float = 1e4, seed: int = 0, rank: int | None = None
) -> Tensor:
    """float64 matrices of shape (count, d, d) with random axes and a geometric spectrum."""
    generator = torch.Generator().manual_seed(seed)
    axes = torch.linalg.qr(torch.randn(count, d, rank or d, generator=generator, dtype=torch.float64)).Q
    a = axes * _spectrum(rank or d, condition) @ axes.mT
    return (a + a.mT) / 2


def relu_covariance(d: int, seed: int = 0) -> Tensor:
    """Of 3 d / 4 rows of a sparse layer, in which some units seldom fire and some never."""
    generator = torch.Generator().manual_seed(seed)
    latent, layer = (torch.randn(n, 64, generator=generator, dtype=torch.float64) for n in (3 * d // 4, d))
    return (latent @ layer.mT / 8 - 3 * torch.rand(d, generator=generator)).relu().mT.cov()


def bfloat16_covariance(d: int, seed: int = 0) -> Tensor:
    """Of rank d / 2 until it was rounded, as under autocast, which leaves it indefinite."""
    return covariances(d, condition=1e2, seed=seed, rank=d // 2)[0].bfloat16().double()


def sensor_covariance(d: int, seed: int = 0) -> Tensor:
    """Of the last d of 366 MEG and EEG channels, whose units are far apart. Projections took 4 ranks."""
    if (folder := _data_folder()) is None:
        units = torch.tensor([1e-12, 1e-12, 1e-13, 1e-6], dtype=torch.float64)[torch.arange(d) % 4]
        return covariances(d, condition=1e3, seed=seed, rank=d - 4)[0] * units * units[:, None]
    with np.load(folder / "mixed_units.npz") as archive:
        return torch.from_numpy(archive["sensors_singular"][-d:, -d:]).double()


def digit_covariance(d: int, digit: int = 0) -> Tensor:
    """Of the first d of 784 pixels, over one class of MNIST's test images."""
    if (folder := _data_folder()) is None:
        return relu_covariance(d, digit)

    def read(name: str, header: int) -> Tensor:
        packed = (folder / f"MNIST/raw/t10k-{name}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 784)[read("labels-idx1", 8) == digit]
    return (images[:, :d].double() / 255).mT.cov()


def _spectrum(size: int, condition: float) -> Tensor:
    return condition ** -torch.linspace(0, 1, size, dtype=torch.float64)
