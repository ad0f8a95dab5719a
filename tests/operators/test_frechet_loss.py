import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bench import cases as bench_cases
from bures_ops import BuresLoss, FrechetLoss, Moments, frechet_distance
from bures_ops.backends.cpp import CppBackend
from bures_ops.linalg import average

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
    if len(weighted) > 1:
        earlier = y.detach()[len(last) :] / (1 - share).sqrt()
        steering = steering + (1 - share) * drift_term(x, last, earlier, share)
    return value.detach() + (steering - steering.detach())


def drift_term(x, batch, earlier, share):
    """Each row's pull by the change that the other rows show. x and `earlier` are factors of covariances."""
    _, deviations, axes = torch.linalg.svd(x, full_matrices=False)
    live = deviations > 1e-7 * deviations[0]
    target, axes, n = deviations[live].square(), axes[live].mT, len(batch)
    z, past = (batch - batch.mean(0)) @ axes, axes.mT @ earlier.mT @ earlier @ axes
    fixed = z.detach()
    variances = torch.maximum(past.diagonal().lerp(fixed.var(0), share), fixed.var(0) / 4)
    s = (target * (target + variances) / 2).sqrt()
    curvature = torch.outer(target / s, target / s) / (s[:, None] + s)
    pulls = [fixed[i] @ (curvature * (fixed[torch.arange(n) != i].mT.cov() - past)) for i in range(n)]
    return min(1, (n - 2) / len(s)) * 2 / (n - 1) * (z * torch.stack(pulls)).sum()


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


def test_a_singular_target_in_mixed_units(data_dir):
    a = torch.tensor(np.load(data_dir / "mixed_units.npz")["sensors_singular"]).double()
    units = a.diagonal().sqrt()
    values, vectors = torch.linalg.eigh(a / units / units[:, None])
    real = gaussian(0, 800, 362) @ (vectors[:, 4:] * values[4:].sqrt()).mT * units
    real -= real.mean(0)
    expected = 2 / 799 * (0.7 - 1) * real
    found = gradients(FrechetLoss(Moments().update(real)), 0.7 * real)[1]
    assert ((found - expected).norm(dim=0) <= 1e-2 * expected.norm(dim=0)).all()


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


def test_eval_mode_scores_its_features_alone_and_keeps_nothing():
    target, batches = Moments().update(gaussian(0, 5000, 16)), gaussian(1, 301 * 32, 16).split(32)
    loss = FrechetLoss(target)
    for batch in batches[1:]:
        loss(batch)
    before, collapsed = loss.state_dict(), batches[0] / 10
    found = gradients(loss.eval(), collapsed)
    torch.testing.assert_close(found, gradients(lambda y: frechet_distance(target, y), collapsed))
    assert found[0] == pytest.approx(13.3, abs=0.3)
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)
    assert loss.train()(batches[0]) < 0.1
    loss.reset()
    torch.testing.assert_close(loss(collapsed), found[0])


@pytest.mark.parametrize(("n", "d"), [(8, 64), (32, 16), (256, 16)])
@pytest.mark.parametrize("place", [0, 100])
@pytest.mark.parametrize("wild", [lambda batch: 100 * batch, lambda batch: batch + 100], ids=["wide", "far"])
def test_a_wild_batch_is_soon_forgotten(n, d, place, wild):
    target = Moments.from_statistics(torch.zeros(d), torch.eye(d))
    loss, batches = FrechetLoss(target), gaussian(0, 250 * n, d).split(n)
    values = [
        loss(wild(batch) if step == place else batch) for step, batch in enumerate(batches[: place + 130])
    ]
    alone = frechet_distance(target, torch.stack(batches)).max()
    assert values[place] > 10
    assert max(values[place + 2 :]) < 1.001 * alone
    assert values[-1] < alone / 5


def test_a_batch_five_times_too_wide_leaves_a_small_batchs_average():
    target, batches = Moments().update(gaussian(0, 500, 64)), gaussian(1, 100, 8, 64)
    loss = FrechetLoss(target)
    for batch in (*batches[1:], 5 * batches[0]):
        loss(batch)
    torch.testing.assert_close(loss(batches[0]), frechet_distance(target, batches[0]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_leap_gets_no_gradient_unless_it_lasts(compiled):
    loss = warmed()
    torch.compiler.reset()
    step = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    assert not gradients(step, 100 * BATCH)[1].any()
    assert gradients(step, 100 * BATCH)[1].all()


@pytest.mark.parametrize(("n", "d"), [(2, 64), (8, 64), (32, 128), (256, 16)])
def test_a_steady_stream_with_heavy_tails_keeps_its_whole_average(n, d):
    rows = gaussian(0, 200 * n, d, dtype=F32) * (gaussian(1, 200 * n, 1, dtype=F32) / 4).exp()
    loss = FrechetLoss(Moments().update(rows))
    for batch in rows.split(n):
        loss(batch)
    assert loss.state_dict()["weight"] == pytest.approx((n - 1) * (1 - 0.99**200) / 0.01)


def test_jitter_stops_the_average_until_single_batches_have_shrunk_the_generator():
    target, batches = Moments.from_statistics(torch.zeros(16), torch.eye(16)), gaussian(0, 600, 16, 16)
    loss, jitters = FrechetLoss(target), torch.eye(16) + gaussian(1, 400, 16, 16) / 12
    for batch in batches[:400] @ jitters:
        loss(batch)
    resumed = FrechetLoss(target)
    resumed.load_state_dict(loss.state_dict())
    assert resumed.state_dict()["weight"] < -average.HOLD + 400
    for batch in 0.8 * batches[400:]:
        assert resumed(batch) == loss(batch)
    assert loss.state_dict()["weight"] > 0


@pytest.mark.parametrize("kind", ["full", "repeated and dead", "one direction", "constant", "mixed units"])
def test_a_large_batch_in_parts_gives_what_it_gives_whole(shipped, monkeypatch, kind):
    mixing = torch.eye(12) + 0.3 * gaussian(2, 12, 12, dtype=F32)
    if kind == "mixed units":
        mixing *= torch.logspace(0, 8, 12)
    real, (earlier, batch) = (
        gaussian(0, 99, 12, dtype=F32) @ mixing,
        gaussian(1, 2, 203, 12, dtype=F32) @ mixing,
    )
    for rows in (earlier, batch):
        if kind == "repeated and dead":
            rows[:, 1], rows[:, 4] = rows[:, 0], 0
        elif kind in ("one direction", "constant"):
            rows[:] = rows[:, :1] * (kind != "constant") + 0.1
    found = []
    for large in (average.LARGE, 1):
        monkeypatch.setattr(average, "LARGE", large)
        loss = FrechetLoss(Moments().update(real), backend=shipped.name)
        found.append([gradients(loss, rows) for rows in (earlier, batch)])
    for (value, gradient), (split_value, split_gradient) in zip(*found, strict=True):
        assert abs(split_value - value) <= 1e-5 * real.var(0).sum()
        assert ((split_gradient - gradient).norm(dim=0) <= 1e-3 * gradient.norm(dim=0)).all()


def test_a_large_batch_takes_a_few_times_its_memory():
    batch = torch.randn(2**17, 32, generator=torch.Generator().manual_seed(0))
    loss = FrechetLoss(Moments().update(batch[:99]))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        gradients(loss, batch)
    changes = [event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())])
    assert batch.nbytes < held.cumsum(0).max() < 5.5 * batch.nbytes


def test_takes_arrays_and_pooled_features():
    expected = warmed()(BATCH)
    for batch in (BATCH.numpy(), BATCH[..., None, None], BATCH.numpy()[..., None, None]):
        assert warmed()(batch) == expected
    real, fake = gaussian(0, 9, 4), BATCH.float()
    torch.testing.assert_close(
        gradients(lambda y: BuresLoss()(real.numpy(), y[..., None, None]), fake),
        gradients(lambda y: BuresLoss()(real.float(), y), fake),
    )
    assert BuresLoss()(real.numpy(), BATCH.numpy()) == BuresLoss()(real, BATCH)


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
    expected = torch.autograd.functional.hessian(lambda y: weighted_distance(real, 0.8, y), BATCH)
    torch.testing.assert_close(torch.autograd.functional.hessian(loss, BATCH), expected)
    torch.testing.assert_close(torch.func.hessian(loss)(BATCH), expected)
    value, gradient = gradients(loss, BATCH)
    torch.testing.assert_close(torch.func.jvp(loss, (BATCH,), (BATCH,))[1], (gradient * BATCH).sum())
    torch.testing.assert_close(
        torch.vmap(loss)(torch.stack([BATCH, -BATCH])), torch.stack([value, loss(-BATCH)])
    )
    program = torch.export.export(loss, (BATCH,), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])
    torch.testing.assert_close(program.module()(real * 2), loss(real * 2))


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
        (lambda: warmed()(torch.ones(5, 4, 2, 2)), ValueError, r"features\.flatten\(1\)"),
        (lambda: warmed()(torch.ones(5, 3, 4)), ValueError, r"features\.flatten\(0, 1\)"),
        (lambda: warmed()([[1.0] * 4] * 2), TypeError, "tensor or a NumPy array"),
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
