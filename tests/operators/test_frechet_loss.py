import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bench import cases as bench_cases
from bures_ops import FrechetLoss, Moments, frechet_distance
from bures_ops.backends.cpp import CppBackend

from ..subject import gradients
from . import exact
from .cases import F32, F64, gaussian
from .test_moments import through_torch_load
from .test_units import assert_columns


def weighted_distance(real, decay, *batches):
    """From all rows at once, by an SVD, with the gradient scaled as the loss promises."""
    real, batches = real.double(), [batch.double() for batch in reversed(batches)]
    weights = torch.tensor([(len(batch) - 1) * decay**age for age, batch in enumerate(batches)], dtype=F64)
    weighted = [
        (share, batch) for share, batch in zip(weights / weights.sum(), batches, strict=True) if share
    ]
    x = (real - real.mean(0)) / (len(real) - 1) ** 0.5
    y = torch.cat([(batch - batch.mean(0)) * (share / (len(batch) - 1)).sqrt() for share, batch in weighted])
    singular = torch.linalg.svdvals(x @ y.mT)[: min(len(y) - len(weighted), len(x) - 1, x.shape[1])]
    spread, (share, last) = x.square().sum() + y.square().sum() - 2 * singular.sum(), weighted[0]
    value = (sum(share * batch.mean(0) for share, batch in weighted) - real.mean(0)).square().sum() + spread
    shift = (last.mean(0) - real.mean(0)).square().sum() - (1 - share) * last.var(0).sum() / len(last)
    steering = shift + spread / share
    return value.detach() + (steering - steering.detach())


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("decay", [0, 0.7])
def test_value_and_gradient_at_every_step(backend, dtype, decay):
    real = gaussian(0, 40, 9, dtype=dtype) * torch.linspace(1, 3, 9, dtype=dtype) + 100
    batches = [2 * gaussian(n, n, 9, dtype=dtype) + 101 for n in (3, 4, 20)]
    loss = FrechetLoss(Moments().update(real), decay=decay, backend=backend.name)
    for step, batch in enumerate(batches):
        found = gradients(lambda y: loss(y.to(backend.device)).cpu(), batch)
        expected = gradients(
            lambda y, before=batches[:step]: weighted_distance(real, decay, *before, y), batch
        )
        tolerance = 1e-5 if dtype == F32 else 1e-8
        torch.testing.assert_close(
            found, (expected[0].to(dtype), expected[1]), rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("decades", [4, 8])
def test_every_variable_counts_whatever_its_unit(shipped, dtype, decades):
    mixing = (torch.eye(12) + 0.3 * gaussian(2, 12, 12)) * torch.logspace(0, decades, 12).roll(5)
    x, y = (gaussian(0, 60, 12) @ mixing).to(dtype), (gaussian(1, 40, 12) @ mixing / 2).to(dtype)
    _, expected, _, trace_term = exact.rows_gradients(x, y)
    expected += 2 * (y.double().mean(0) - x.double().mean(0)) / len(y)
    assert_columns(
        gradients(FrechetLoss(Moments().update(x), backend=shipped.name), y)[1], expected, trace_term
    )


@pytest.mark.parametrize("error", [1.01, 1e-9])
def test_an_inverse_root_that_went_wrong_is_not_used(cpp, monkeypatch, error):
    real, fake = gaussian(0, 40, 12), gaussian(1, 30, 12)
    expected, forward = gradients(FrechetLoss(Moments().update(real)), fake), CppBackend.inverse_root

    def spoilt(*given):
        result = forward(*given)
        result[-1] *= error
        result[:, -1] *= error
        return result

    monkeypatch.setattr(CppBackend, "inverse_root", spoilt)
    torch.testing.assert_close(
        gradients(FrechetLoss(Moments().update(real)), fake), expected, rtol=0, atol=1e-11
    )


def test_real_features_whose_spectrum_spans_many_decades():
    real, fake = bench_cases.features(bench_cases.Case(700, 200))
    loss, batches = FrechetLoss(Moments().update(real), decay=0.9), fake.split(140)
    for step, batch in enumerate(batches):
        value, gradient = gradients(loss, batch)
        expected = gradients(lambda y, before=batches[:step]: weighted_distance(real, 0.9, *before, y), batch)
        assert abs(value - expected[0]) <= 1e-5 * (real.var(0).sum() + fake.var(0).sum())
        assert (gradient - expected[1]).norm() <= 1e-3 * expected[1].norm()


def test_needs_no_warm_up_and_its_gradient_does_not_shrink_with_decay():
    target, sizes = Moments().update(gaussian(0, 500, 8)), []
    batches = (3 * gaussian(1, 6400, 8) + 1).split(64)
    for decay in (0, 0.9, 0.999):
        loss = FrechetLoss(target, decay=decay)
        torch.testing.assert_close(
            gradients(loss, batches[0]), gradients(lambda y: frechet_distance(target, y), batches[0])
        )
        sizes.append(torch.stack([gradients(loss, batch)[1].norm() for batch in batches]).mean().item())
    # Each of the 64 x 8 entries y is pulled by (1 + 2 (y - 1) / 3) * 2 / 64.
    assert sizes == pytest.approx([2 / 64 * (64 * 8 * 5) ** 0.5] * 3, rel=0.03)


def test_at_the_target_the_loss_falls_to_nothing_and_pulls_neither_in_nor_out():
    target = Moments.from_statistics(torch.zeros(6), torch.eye(6))
    loss, values, pulls = FrechetLoss(target, decay=0.999), [], []
    for batch in gaussian(0, 8000, 6).split(8):
        value, gradient = gradients(loss, batch)
        alone = gradients(lambda y: frechet_distance(target, y), batch)[1]
        values.append(value)
        pulls.append([(g * batch).sum().item() for g in (gradient, alone)])  # the slope for a common scale
    averaged, alone = torch.tensor(pulls[200:]).mean(0)
    assert values[-1] < 0.01 < 1 < values[0]
    assert abs(averaged) < 0.3 < 3 < alone


def warmed(**options):
    loss = FrechetLoss(Moments().update(gaussian(0, 40, 4)), decay=0.8, **options)
    for seed in (1, 2):
        loss(2 * gaussian(seed, 6, 4))
    return loss


BATCH = gaussian(3, 5, 4)


def test_eval_mode_gives_the_same_loss_and_keeps_nothing():
    loss = warmed().eval()
    before = loss.state_dict()
    found = gradients(loss, BATCH)
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(gradients(loss.train(), BATCH), found, rtol=0, atol=0)
    assert loss(BATCH) != found[0]
    loss.reset()
    torch.testing.assert_close(loss(BATCH), frechet_distance(gaussian(0, 40, 4), BATCH))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e200])
def test_a_batch_that_is_not_finite_spoils_only_its_own_step(backend, bad):
    loss, batch = warmed().to(backend.device), BATCH.to(backend.device, copy=True)
    loss.backend, batch[2, 1] = backend.name, bad
    before = loss.state_dict()
    value, gradient = gradients(loss, batch)
    assert not value.isfinite()
    assert bad == 1e200 or not gradient.isfinite().all()  # which is how a gradient scaler learns of it
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)


def test_a_batch_whose_loss_overflows_float32_spoils_only_its_own_step():
    loss = warmed()
    before = loss.state_dict()
    assert not loss(BATCH.float() * 1e25).isfinite()
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)
    assert loss(BATCH.float()).isfinite()


def test_collapsed_features_and_a_flat_target_give_finite_gradients(backend):
    flat = gaussian(0, 40, 4) * torch.tensor([1, 0, 0, 1])
    for real, fake in ((flat, BATCH), (BATCH, torch.ones_like(BATCH)), (0 * flat, BATCH)):
        loss = FrechetLoss(Moments().update(real), backend=backend.name)
        value, gradient = gradients(loss, fake.to(backend.device))
        torch.testing.assert_close(value.cpu(), frechet_distance(real, fake))
        assert gradient.isfinite().all()


def test_a_checkpoint_holds_the_average_and_the_target_and_no_cast_narrows_them():
    loss, resumed = warmed(), FrechetLoss(Moments().update(BATCH[:2]), decay=0.8).half()
    state = loss.state_dict()
    with torch.inference_mode():
        resumed.load_state_dict(through_torch_load(state))
    twin, expected = copy.deepcopy(loss).to(torch.bfloat16), gradients(loss, BATCH)
    for each in (resumed, twin):
        torch.testing.assert_close(gradients(each, BATCH), expected, rtol=0, atol=0)
    torch.testing.assert_close(state, warmed().state_dict(), rtol=0, atol=0)
    assert {t.device.type for t in loss.to("meta").state_dict().values()} == {"meta"}


def test_keeps_its_own_target_and_trains_after_inference_mode():
    real = gaussian(0, 40, 4)
    with torch.inference_mode():
        loss = FrechetLoss(target := Moments().update(real), decay=0.8)
        loss(BATCH)
    target.update(3 * real)
    expected = gradients(lambda y: weighted_distance(real, 0.8, BATCH, y), 2 * BATCH)
    torch.testing.assert_close(gradients(loss, 2 * BATCH), expected)


def test_two_steps_may_share_one_backward():
    together, apart, batches = warmed(), warmed(), (BATCH, 2 * BATCH)
    found = gradients(lambda a, b: together(a) + together(b), *batches)[1:]
    torch.testing.assert_close(found, tuple(gradients(apart, batch)[1] for batch in batches))


def test_half_precision_and_autocast_change_only_the_input():
    batch = BATCH.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value, gradient = gradients(warmed(), batch)
    assert (value.dtype, gradient.dtype) == (F32, torch.bfloat16)
    assert value == warmed()(batch.float())


def test_higher_derivatives_and_transforms():
    loss, real = warmed().eval(), gaussian(0, 40, 4)
    earlier = [2 * gaussian(seed, 6, 4) for seed in (1, 2)]
    expected = torch.autograd.functional.hessian(lambda y: weighted_distance(real, 0.8, *earlier, y), BATCH)
    torch.testing.assert_close(torch.autograd.functional.hessian(loss, BATCH), expected)
    torch.testing.assert_close(torch.func.hessian(loss)(BATCH), expected)
    value, gradient = gradients(loss, BATCH)
    torch.testing.assert_close(torch.func.jvp(loss, (BATCH,), (BATCH,))[1], (gradient * BATCH).sum())
    torch.testing.assert_close(
        torch.vmap(loss)(torch.stack([BATCH, -BATCH])), torch.stack([value, loss(-BATCH)])
    )
    torch.testing.assert_close(torch.export.export(loss, (BATCH,)).module()(BATCH), value)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_whole(compiler):
    loss, eager = (FrechetLoss(Moments().update(gaussian(0, 40, 4)), decay=0.8) for _ in range(2))
    torch.compiler.reset()
    step = torch.compile(loss, fullgraph=True, backend=compiler)
    for rows in (5, 5, 5) if compiler == "inductor" else (5, 5, 5, 7):
        torch.testing.assert_close(
            gradients(step, gaussian(rows, rows, 4)), gradients(eager, gaussian(rows, rows, 4))
        )
    torch.testing.assert_close(loss.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FrechetLoss(BATCH), TypeError, "target must be Moments"),
        (lambda: FrechetLoss(Moments()), ValueError, "empty"),
        (
            lambda: warmed().load_state_dict(FrechetLoss(Moments().update(BATCH.mT)).state_dict()),
            RuntimeError,
            "shapes must be",
        ),
        (lambda: FrechetLoss(Moments(), decay=1), ValueError, "decay must be"),
        (lambda: warmed()(BATCH[:1]), ValueError, "two rows"),
        (lambda: warmed()(BATCH[:, :3]), ValueError, r"shape \(rows, 4\), got \(5, 3\)"),
        (lambda: warmed()(BATCH[..., None, None]), ValueError, "Flatten"),
    ],
)
def test_names_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_refused_before_a_batch_counts_twice(reentrant):
    criterion = FrechetLoss(Moments().update(gaussian(0, 50, 4)))
    loss = checkpoint(criterion, gaussian(1, 9, 4).requires_grad_(), use_reentrant=reentrant)
    before = criterion.state_dict()
    with pytest.raises(RuntimeError, match="count this batch twice"):
        loss.backward()
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)
