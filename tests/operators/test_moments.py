import collections
import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bures_ops import Moments, frechet_distance
from bures_ops.statistics import moments as module

from .cases import F32, F64, gaussian


@pytest.fixture(params=["in place", "in place, in inference mode", "in plain torch"])
def each_update(request, monkeypatch):
    if request.param == "in plain torch":
        monkeypatch.setattr(module, "_native", lambda: None)
    elif module._native() is None:
        pytest.skip("the C++ kernels are missing")
    with torch.inference_mode(request.param.endswith("mode")):
        yield request.param


def assert_describes(moments, rows, offset=0.0):
    assert moments.count == len(rows)
    torch.testing.assert_close(moments.mean, rows.double().mean(0) + offset, rtol=1e-14, atol=1e-14)
    torch.testing.assert_close(moments.covariance, rows.double().mT.cov(), rtol=1e-12, atol=1e-12)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 200), max_size=8), st.sampled_from([0.0, 1e12]), st.booleans())
def test_chunking_merging_and_a_large_offset_change_nothing(cuts, offset, by_merging):
    rows = (64 * gaussian(0, 200, 6)).round() / 64  # exact under the offset
    moments = Moments()
    for chunk in (rows + offset).tensor_split(sorted(cuts)):
        moments.merge(Moments().update(chunk)) if by_merging else moments.update(chunk)
    assert_describes(moments, rows, offset)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32])
def test_accumulates_a_long_batch_in_float64_without_a_graph(dtype):
    rows = gaussian(0, 9000, 3, dtype=dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        moments = Moments().update(rows)
    assert_describes(moments, rows.detach())
    assert not moments.covariance.requires_grad


def test_shares_no_memory_with_batches_results_or_other_moments():
    rows = gaussian(0, 20, 4)
    buffer = rows[:10].clone()
    first = Moments().update(buffer)
    Moments().merge(first).update(rows[10:])
    for tensor in (buffer, first.mean, first.covariance):
        tensor.zero_()
    assert_describes(first, rows[:10])


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (torch.ones(4), ValueError, "must have shape"),
        (torch.ones(2, 5), ValueError, "5 features, but these Moments have 4"),
        (torch.ones(2, 4, dtype=torch.complex64), TypeError, "must have dtype"),
        (np.full((2, 4), "1"), TypeError, "must hold real numbers"),
        ([[1.0] * 4] * 2, TypeError, "must be a tensor or a NumPy array"),
        (np.ma.masked_equal(np.eye(4), 1), ValueError, "masked"),
        (torch.tensor([[1e200] * 4, [-1e200] * 4], dtype=F64), ValueError, "overflow"),
        (torch.cat([torch.ones(5000, 4), torch.full((1, 4), torch.nan)]), ValueError, "NaN"),
        (torch.full((1, 4), torch.inf), ValueError, "infinite"),
    ],
)
def test_a_refused_batch_changes_no_bit(each_update, batch, error, message):
    rows = gaussian(0, 10, 4)
    moments = Moments().update(rows[:6])
    before = moments.state_dict()
    with pytest.raises(error, match=message):
        moments.update(batch)
    torch.testing.assert_close(moments.state_dict(), before, rtol=0, atol=0)
    assert_describes(moments.update(rows[6:]), rows)


def test_a_refused_first_batch_fixes_no_width(each_update):
    moments, rows = Moments(), gaussian(0, 10, 4)
    with pytest.raises(ValueError, match="NaN"):
        moments.update(torch.full((3, 7), torch.nan))
    assert_describes(moments.update(rows), rows)


@pytest.mark.parametrize("d", [1, 7, 33, 130, 300])
def test_any_width_and_number_of_rows(each_update, d):
    rows, moments = gaussian(0, 400, d, dtype=F32), Moments()
    for chunk in rows.tensor_split([1, 2, 40, 170]):
        scatter = moments.tally.scatter
        moments.update(chunk)
    assert (moments.tally.scatter is scatter) == each_update.startswith("in place")
    assert moments.count == 400
    torch.testing.assert_close(moments.mean, rows.double().mean(0), rtol=1e-13, atol=1e-14)
    torch.testing.assert_close(moments.covariance, rows.double().mT.cov().view(d, d), rtol=1e-12, atol=1e-13)
    assert torch.equal(moments.covariance, moments.covariance.mT)


def through_torch_load(anything):
    file = io.BytesIO()
    torch.save(anything, file)
    return torch.load(io.BytesIO(file.getvalue()))


def restored(state):
    moments = Moments()
    moments.load_state_dict(state)
    return moments


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda moments: pickle.loads(pickle.dumps(moments)),
    "torch.load": lambda moments: through_torch_load({"step": 3, "real": moments})["real"],
    "state_dict": lambda moments: restored(moments.state_dict()),
    "merged into nothing": lambda moments: Moments().merge(moments),
    "from_statistics": lambda moments: Moments.from_statistics(
        moments.mean, moments.covariance, moments.count
    ),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_and_its_original_grow_apart(each_update, how):
    rows = gaussian(0, 30, 4)
    original = Moments().update(rows[:10])
    twin = COPIES[how](original)
    original.update(rows[10:20])
    assert_describes(twin, rows[:10])
    assert_describes(twin.update(rows[20:]), torch.cat([rows[:10], rows[20:]]))
    assert_describes(original, rows[:20])


def test_an_update_changes_nothing_that_was_handed_out_or_handed_in(each_update):
    rows, cpu = gaussian(0, 30, 4), torch.device("cpu")
    first, part = Moments().update(rows[:10]), Moments().update(rows[10:15])
    mean, covariance, state = first.mean, first.covariance, first.state_dict()
    tensors = [mean, covariance, state, first.factored(cpu), part.state_dict()]
    before = copy.deepcopy(tensors)
    for moments in (first, restored(state), Moments.from_statistics(mean, covariance, 10)):
        assert_describes(moments.merge(part).update(rows[15:]), rows)
    torch.testing.assert_close([*tensors[:-1], part.state_dict()], before, rtol=0, atol=0)


CHANGES = {
    "update": Moments.update,
    "long update": lambda moments, rows: moments.update(rows.repeat(300, 1)),
    "merge": lambda moments, rows: moments.merge(Moments().update(rows)),
    "load_state_dict": lambda moments, rows: moments.load_state_dict(Moments().update(rows).state_dict()),
}


@pytest.mark.parametrize("d", [5, 400])
@pytest.mark.parametrize("change", CHANGES)
def test_no_kept_factor_outlives_a_change(each_update, change, d):
    x, y = gaussian(0, 40, d), gaussian(1, 9, d)
    moments, others = Moments().update(x[:20]), (y, y.float(), Moments().update(y))
    before = [frechet_distance(moments, other) for other in others]
    CHANGES[change](moments, 3 * x[20:])
    for other, old in zip(others, before, strict=True):
        assert frechet_distance(moments, other) == frechet_distance(copy.deepcopy(moments), other) != old


@pytest.mark.parametrize("d", [5, 400])
def test_an_update_between_forward_and_backward_leaves_the_gradient_alone(d):
    x, y = gaussian(0, 40, d), gaussian(1, 9, d).requires_grad_()
    moments = Moments().update(x[:20])
    expected = torch.autograd.grad(frechet_distance(moments, y), y)
    value = frechet_distance(moments, y)
    frechet_distance(moments.update(x[20:]), y)
    torch.testing.assert_close(torch.autograd.grad(value, y), expected, rtol=0, atol=0)


def test_an_update_inside_a_compiled_function():
    rows, moments = gaussian(0, 30, 4), Moments()
    torch.compiler.reset()
    step = torch.compile(lambda batch: moments.update(2 * batch).mean, backend="aot_eager")
    for batch in rows.split(10):
        step(batch)
    assert_describes(moments, 2 * rows)


WHOLE = np.arange(36).reshape(9, 4) ** 2 % 23
AS_USERS_HOLD_THEM = {
    "int64": WHOLE,
    "uint8 tensor": torch.tensor(WHOLE, dtype=torch.uint8),
    "float16": WHOLE.astype(np.float16),
    "long double": WHOLE.astype(np.longdouble),
    "big-endian": WHOLE.astype(">f4"),
    "Fortran order": np.asfortranarray(WHOLE, np.float32),
    "negative strides": WHOLE[::-1].astype(float)[::-1],
    "read-only": np.broadcast_to(WHOLE.astype(float), WHOLE.shape),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", AS_USERS_HOLD_THEM)
def test_takes_arrays_and_integers(kind):
    rows = AS_USERS_HOLD_THEM[kind]
    assert_describes(Moments().update(rows[:1]).update(rows[1:]), torch.tensor(WHOLE))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.real = torch.nn.Linear(2, 2), Moments()


@pytest.mark.parametrize("seen", [0, 1, 20])
def test_a_checkpoint_resumes_to_the_bit(seen):
    rows, model, resumed = gaussian(0, 30, 4) + 1e9, Model(), Model()
    model.real.update(rows[:seen])
    resumed.real.update(torch.ones(3, 9))
    resumed.load_state_dict(through_torch_load(model.state_dict()))
    for each in (model, resumed):
        each.real.update(rows[seen:])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed.real.count == 30


def test_statistics_without_a_count_survive_a_checkpoint():
    covariance = gaussian(0, 30, 4).mT.cov()
    for how in ("torch.load", "state_dict"):
        twin = COPIES[how](Moments.from_statistics(np.ones(4), covariance))
        assert (twin.count, twin.mean.tolist()) == (None, [1] * 4)
        torch.testing.assert_close(twin.covariance, covariance, rtol=1e-15, atol=0)


def test_a_checkpoint_from_before_moments_were_in_it_opens_and_a_cut_one_does_not():
    rows, model, old = gaussian(0, 9, 4), Model(), Model()
    model.real.update(rows)
    del old.real
    model.load_state_dict(old.state_dict())
    for lost in (["scatter"], Moments.ENTRIES):
        state = model.state_dict()
        for name in lost:
            del state[f"real.{name}"]
        with pytest.raises(RuntimeError, match=r"Missing key.*real\.scatter"):
            model.load_state_dict(state)
    for scatter, cause in ((torch.eye(5), "shapes must be"), (torch.eye(4) / 0, "NaN")):
        with pytest.raises(RuntimeError, match=cause):
            model.load_state_dict(model.state_dict() | {"real.scatter": scatter})
    assert_describes(model.real, rows)


@pytest.mark.parametrize(
    "cast", [Model.half, Model.float, lambda m: m.to("cpu", torch.bfloat16), lambda m: m.type(torch.half)]
)
def test_no_cast_narrows_the_statistics(cast):
    rows, model = gaussian(0, 30, 4), Model().double()
    model.real.update(rows[:20])
    assert cast(model).layer.weight.dtype != F64
    assert_describes(model.real.update(rows[20:]), rows)


def test_moves_with_its_module_even_while_empty():
    model, empty = Model(), Model()
    model.real.update(gaussian(0, 9, 4))
    empty.to("meta").real.load_state_dict(model.real.state_dict())
    for moved in (model.to("meta", torch.half).real, empty.real):
        assert (moved.count, moved.covariance.device.type, moved.covariance.dtype) == (9, "meta", F64)
    assert model.to_empty(device="cpu").real.count == 0


def test_what_release_0_1_0_stored_opens_with_plain_torch_load(monkeypatch):
    rows = gaussian(0, 30, 4)
    state = collections.namedtuple("_State", "rows origin offset scatter", module="bures_ops.moments")
    old = type("Moments", (), {"__module__": "bures_ops.moments"})()
    old._state, old._factored = state(20, rows[0], rows[:20].mean(0) - rows[0], 19 * rows[:20].mT.cov()), {}
    with monkeypatch.context() as patch:
        patch.setattr(module, "_State", state)
        patch.setattr(module, "Moments", type(old))
        torch.save(old, file := io.BytesIO())
    assert b"bures_ops.moments\n_State" in file.getvalue()
    assert_describes(torch.load(io.BytesIO(file.getvalue())).update(rows[20:]), rows)


@pytest.mark.parametrize(
    ("mean", "covariance", "count", "message"),
    [
        ([0, 0], np.eye(3), None, r"mean must have shape \(d,\) and covariance"),
        ([0, np.inf], np.eye(2), None, "mean must hold finite"),
        ([0, 0], np.eye(2) * np.nan, None, "covariance must hold finite"),
        ([0, 0], [[1, 2], [2, 1]], None, "negative eigenvalue of -1"),
        *(([0, 0], np.eye(2), count, "count must be a whole number") for count in (1, 2.5, np.inf, [2, 3])),
    ],
)
def test_from_statistics_names_what_is_wrong(mean, covariance, count, message):
    with pytest.raises(ValueError, match=message):
        Moments.from_statistics(mean, covariance, count)


def test_from_statistics_takes_rounding_for_what_it_is():
    with torch.autocast("cpu", torch.bfloat16):
        singular = gaussian(0, 6, 12, dtype=F32).mT.cov()
    for covariance in (singular, torch.tensor([[300, 100], [100.5, 200]]).bfloat16(), torch.zeros(3, 3)):
        moments = Moments.from_statistics(torch.zeros(len(covariance)), covariance)
        assert frechet_distance(moments, gaussian(1, 9, len(covariance))).isfinite()
