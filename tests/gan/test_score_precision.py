"""No score depends on TF32 or autocast."""

import pytest
import torch

from gan.metrics import digits
from gan.metrics.features import extracted
from gan.metrics.swd import distributions
from tests.gan.builders import CPU

PIXELS = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
SCORES = {
    "features": lambda: next(
        extracted(lambda x: (x.float().flatten(1) @ torch.ones(768, 2), None), [PIXELS], CPU)
    ),
    "digits": lambda: digits.classify(digits.digit_classifier(), torch.zeros(2, 28, 28, dtype=torch.uint8)),
    "swd": lambda: distributions([PIXELS], 0, CPU),
}


def settings():
    switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    return *(switch.fp32_precision for switch in switches), torch.is_autocast_enabled("cpu")


@pytest.fixture
def tf32_products():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("score", SCORES)
def test_every_product_of_a_score_runs_in_full_float32(score, tf32_products):
    seen = set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("conv2d", "linear", "matmul", "__matmul__"):
                seen.add(settings())
            return function(*arguments, **options or {})

    with torch.autocast("cpu"), Watching():
        SCORES[score]()
        assert settings() == ("tf32", "tf32", True)
    assert seen == {("ieee", "ieee", False)}
    assert torch.backends.cudnn.allow_tf32  # torch raises here if the switches were left in a mixed state
