"""The MNIST classifier behind the Stacked MNIST scores: trained once, then cached."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from gan.data import published
from gan.data.draws import layers_seeded
from gan.data.images import from_pixels
from gan.metrics.precision import full_float32
from gan.networks.classifier import digit_classifier
from gan.system.console import progress, say
from gan.system.errors import Damaged, UserError
from gan.system.files import cache_folder, read_tensors, write_tensors

REQUIRED_ACCURACY = 0.984
MAX_EPOCHS = 10
BATCH_SIZE = 100


@torch.no_grad()
@full_float32()
def classify(classifier: nn.Module, pixels: Tensor) -> Tensor:
    """The digit in each (28, 28) uint8 image."""
    device = next(classifier.eval().parameters()).device
    batches = (from_pixels(batch.to(device))[:, None] for batch in pixels.split(BATCH_SIZE))
    return torch.cat([classifier(batch).argmax(1) for batch in batches]).cpu()


def cached_classifier(data_root: Path, device: torch.device) -> tuple[nn.Module, float]:
    """The classifier and its accuracy on the 10,000 test digits."""
    path = cache_folder() / "mnist-classifier-1.pt"
    with layers_seeded(0, device):
        classifier = digit_classifier().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        with suppress(FileNotFoundError, Damaged):
            saved = read_tensors(path)
            classifier.load_state_dict(saved["weights"])
            return classifier, saved["accuracy"]
        accuracy = _fit(classifier, data_root, device)
    write_tensors(path, {"weights": classifier.state_dict(), "accuracy": accuracy})
    say(f"The MNIST classifier reached {accuracy:.2%} on the test digits. It is kept in {path}.")
    return classifier, accuracy


@full_float32()
def _fit(classifier: nn.Module, data_root: Path, device: torch.device) -> float:
    pixels, labels = (tensor.to(device) for tensor in published.mnist(data_root))
    test_pixels, test_labels = published.mnist(data_root, train=False)
    optimizer = torch.optim.Adam(classifier.parameters(), fused=True)
    for epoch in range(1, MAX_EPOCHS + 1):
        classifier.train()
        batches = torch.randperm(len(pixels)).to(device).split(BATCH_SIZE)
        with progress(f"MNIST classifier, epoch {epoch}", len(batches)) as report:
            for done, rows in enumerate(batches):
                optimizer.param_groups[0]["lr"] = 2e-3 / epoch * (1 - done / len(batches))
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    classifier(from_pixels(pixels[rows])[:, None]), labels[rows]
                ).backward()
                optimizer.step()
                report(done + 1, "")
        accuracy = int((classify(classifier, test_pixels) == test_labels).sum()) / len(test_labels)
        if accuracy >= REQUIRED_ACCURACY:
            return accuracy
    raise UserError(f"The MNIST classifier reached only {accuracy:.2%}; scores need {REQUIRED_ACCURACY:.1%}.")
