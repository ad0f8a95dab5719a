"""`modules-1.pt` holds pickles and `state_dict`s of format 1, from before the loss kept an eigenbasis.

The loss in it has seen the first three `batches`. `values` are what that code gave for the other three.
"""

from pathlib import Path

import pytest
import torch
from torchmetrics import MetricCollection

from bures_ops import FrechetLoss, Moments, frechet_distance
from bures_ops.metrics import FrechetDistance

from ..subject import gradients


@pytest.fixture(params=["pickle", "state_dict"])
def stored(request):
    found = torch.load(Path(__file__).with_name("modules-1.pt"), weights_only=False)
    if request.param == "state_dict":
        found |= {"moments": Moments(), "metric": FrechetDistance()}
        found["loss"] = FrechetLoss(Moments().update(found["batches"][0]))
        for name, state in found["states"].items():
            found[name].load_state_dict(state)
    return found


def test_the_loss_gives_its_old_values_and_the_gradients_of_a_new_one(stored):
    new = FrechetLoss(stored["moments"])
    expected = [gradients(new, batch)[1] for batch in stored["batches"]][3:]
    found = [gradients(stored["loss"], batch) for batch in stored["batches"][3:]]
    torch.testing.assert_close(found, list(zip(stored["values"], expected, strict=True)), rtol=0, atol=1e-10)


def test_the_metric_goes_on_and_stays_out_of_compute_groups(stored):
    both = MetricCollection({"a": stored["metric"], "b": stored["metric"].clone()})
    both.update(stored["batches"][1], real=False)
    expected = frechet_distance(stored["real"], torch.cat(stored["batches"][:2]))
    torch.testing.assert_close(both.compute(), {"a": expected, "b": expected})
    assert len(both.compute_groups) == 2
