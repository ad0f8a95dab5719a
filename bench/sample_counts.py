"""Draws docs/images/estimate.png: three scores against the sample count, where the truth is known.

    python -m bench.sample_counts IMAGES.npz

The file's `images` are uint8, of shape (n, height, width, 3). Their features are a population, as are those
of noisy copies. Samples are drawn with replacement, so the truth is the two populations' distance.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from torch import Tensor

from bures_ops import fid, frechet_distance, frechet_estimate

PICTURE = Path(__file__).parents[1] / "docs/images/estimate.png"
NETWORK, SIDE, NOISE = "resnet18.a1_in1k", 64, 0.03
COUNTS, DRAWS = (1024, 2048, 4096, 8192), 10
# The usual extrapolation fits a line to this many subsets, from half of the rows to all.
SUBSETS = 10


@torch.inference_mode()
def features(images: Tensor) -> Tensor:
    network = timm.create_model(NETWORK, pretrained=True, num_classes=0).eval()
    inputs = timm.data.resolve_model_data_config(network)
    mean, std = (torch.tensor(inputs[key])[:, None, None] for key in ("mean", "std"))
    resized = (torch.nn.functional.interpolate(batch, SIDE, mode="bilinear") for batch in images.split(100))
    return torch.cat([network((batch - mean) / std) for batch in resized]).double()


def extrapolated(x: Tensor, y: Tensor) -> float:
    """Where a line through the plain scores against 1 / n meets 0."""
    counts = np.linspace(len(x) / 2, len(x), SUBSETS).astype(int)
    scores = [float(frechet_distance(*(rows[torch.randperm(len(x))[:n]] for rows in (x, y)))) for n in counts]
    return float(np.polyfit(1 / counts, scores, 1)[1])


def draw(p: Tensor, q: Tensor, count: int) -> tuple[float, ...]:
    x, y = (rows[torch.randint(len(rows), (count,))] for rows in (p, q))
    found = frechet_estimate(x, y)
    return found.plain, extrapolated(x, y), found.value, found.standard_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    images = torch.tensor(np.load(parser.parse_args().images)["images"]).permute(0, 3, 1, 2) / 255
    torch.manual_seed(0)
    real, noisy = features(images), features((images + NOISE * torch.randn_like(images)).clamp(0, 1))
    np.set_printoptions(suppress=True)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for panel, title, other in zip(figure.subplots(1, 2), ("real", "noisy"), (real, noisy), strict=True):
        truth = fid(real.mean(0), real.mT.cov(correction=0), other.mean(0), other.mT.cov(correction=0))
        scores = np.array([[draw(real, other, count) for _ in range(DRAWS)] for count in COUNTS])
        plain, line, value, error = scores.mean(1).T
        print(f"{title}: truth {truth:.2f}; plain, extrapolated, estimate, error:\n{scores.mean(1).round(2)}")
        print(f"spread of a draw:\n{scores.std(1, ddof=1).round(2)}")
        panel.axhline(truth, color="black", linewidth=0.8, label="truth")
        panel.plot(COUNTS, plain, "o-", color="#d55e00", label="frechet_distance")
        panel.plot(COUNTS, line, "s--", color="grey", label="extrapolation in 1 / n")
        label = "frechet_estimate, ± 2 standard errors"
        panel.errorbar(COUNTS, value, 2 * error, fmt="o-", color="#0072b2", capsize=4, label=label)
        panel.set(title=f"Real against {title}", xlabel="samples a side", ylabel="score", xscale="log")
        panel.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
        panel.xaxis.set_minor_formatter(NullFormatter())
    figure.axes[0].legend(frameon=False)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
