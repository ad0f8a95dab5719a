import pytest
import torch

import bures_ops
from bures_ops.selection.table import load, select

ROWS, SQUARE = torch.ones(4, 3), torch.eye(3)


@pytest.mark.parametrize(
    ("real", "fake", "options", "error", "message"),
    [
        (torch.ones(3), ROWS, {}, ValueError, r"phi_real must have shape .* got \(3,\)"),
        (ROWS, torch.ones(0, 3), {}, ValueError, "phi_fake needs at least one row"),
        (ROWS, torch.ones(1, 3), {"covariance": "unbiased"}, ValueError, "phi_fake needs at least two rows"),
        (
            ROWS,
            torch.ones(4, 5),
            {},
            ValueError,
            "phi_real and phi_fake must have the same number of features",
        ),
        (torch.ones(2, 4, 3), torch.ones(3, 4, 3), {}, ValueError, "phi_real and phi_fake must broadcast"),
        (ROWS, ROWS.long(), {}, TypeError, "phi_fake must have dtype .* got torch.int64"),
        (ROWS.cfloat(), ROWS, {}, TypeError, "phi_real must have dtype"),
        (ROWS, None, {}, TypeError, "phi_fake must be a tensor"),
        (ROWS.to_sparse(), ROWS, {}, TypeError, "phi_real must be a dense tensor"),
        (ROWS, ROWS.double(), {}, TypeError, "phi_real and phi_fake must have the same dtype"),
        (ROWS, ROWS.to("meta"), {}, ValueError, "phi_real and phi_fake must be on the same device"),
        (ROWS, ROWS, {"covariance": "biased"}, ValueError, "covariance must be one of .* got 'biased'"),
        (ROWS, ROWS, {"expression": "dual"}, ValueError, "expression must be one of"),
        (ROWS, ROWS, {"backend": "cuda"}, ValueError, "backend must be one of"),
        (ROWS, ROWS, {"eps": 0.0}, ValueError, "eps must be positive"),
        (ROWS, ROWS, {"eps": float("nan")}, ValueError, "eps must be positive"),
        (ROWS.tolist(), ROWS, {}, TypeError, "phi_real must be a tensor, got list"),
    ],
)
def test_distance_names_the_wrong_argument(real, fake, options, error, message):
    with pytest.raises(error, match=message):
        bures_ops.distance(real, fake, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bures_ops.sqrtm(ROWS), ValueError, "a must be square"),
        (lambda: bures_ops.sqrtm(SQUARE.int()), TypeError, "a must have dtype"),
        (lambda: bures_ops.sqrtm(SQUARE, backend="scipy"), ValueError, "backend must be one of"),
        (lambda: bures_ops.inv_sqrtm(SQUARE, rtol=-1.0), ValueError, "rtol must be"),
        (lambda: bures_ops.covariance_distance(SQUARE, ROWS), ValueError, "b must be square"),
        (
            lambda: bures_ops.covariance_distance(SQUARE, torch.eye(2)),
            ValueError,
            "a and b must have the same",
        ),
        (lambda: bures_ops.frechet_distance(ROWS, ROWS[:1]), ValueError, "y needs at least two rows"),
        (lambda: bures_ops.frechet_distance(ROWS, ROWS[:, :2]), ValueError, "x and y must have the same"),
        (lambda: bures_ops.BuresLoss(reduction="max"), ValueError, "reduction must be one of"),
        (lambda: bures_ops.BuresLoss(covariance="n"), ValueError, "covariance must be one of"),
        (lambda: bures_ops.BuresLoss(process_group=object()), ValueError, "distributed=True"),
    ],
)
def test_the_other_functions_name_the_wrong_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_named_backend_raises_its_reason_and_auto_moves_on(monkeypatch):
    monkeypatch.setattr(load("cpp"), "decline", lambda device: "it is on strike")
    with pytest.raises(RuntimeError, match="'cpp' cannot take this call: it is on strike"):
        bures_ops.distance(ROWS, ROWS, backend="cpp")
    assert select("auto", torch.device("cpu")).name == "torch"


def test_auto_prefers_cpp_on_a_cpu(cpp):
    assert select("auto", cpp.device).name == "cpp"
