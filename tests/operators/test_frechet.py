import copy
import functools
import itertools
import operator

import numpy as np
import pytest
import scipy.linalg
import torch
from torchmetrics.image.fid import _compute_fid

import bures_ops
from bench import oracle
from bures_ops import FrechetLoss, Moments
from bures_ops.selection.table import load

from ..subject import gradients
from . import cases
from .cases import F32, F64, UNBIASED, gaussian


def expected_distance(x, y):
    return cases.oracle_distance(x, y, **UNBIASED) + (x.double().mean(-2) - y.double().mean(-2)).square().sum(
        -1
    )


def test_agrees_with_torchmetrics_and_pytorch_fid_on_real_features(matrix_backend, data_dir, monkeypatch):
    calculate_frechet_distance = pytest.importorskip("pytorch_fid.fid_score").calculate_frechet_distance
    x, y = (t[:, ::64] for t in cases.real_features(data_dir, "cifar10", F64))
    statistics = [x.mean(0), x.mT.cov(), y.mean(0), y.mT.cov()]
    assert torch.linalg.matrix_rank(statistics[1]) == torch.linalg.matrix_rank(statistics[3]) == 64
    # pytorch-fid passes `disp`, which newer SciPy has dropped.
    sqrtm = scipy.linalg.sqrtm
    monkeypatch.setattr("pytorch_fid.fid_score.linalg.sqrtm", lambda a, disp: (sqrtm(a), None))
    peers = [_compute_fid(*statistics).item(), calculate_frechet_distance(*(t.numpy() for t in statistics))]
    moments = [Moments().update(t.to(matrix_backend.device)) for t in (x, y)]
    assert [bures_ops.fid(*(t.numpy() for t in statistics))] * 2 == pytest.approx(peers, rel=1e-6)
    for pair in [(x, y), moments, (moments[0], y), (x, moments[1])]:
        assert [matrix_backend.frechet_distance(*pair).item()] * 2 == pytest.approx(peers, rel=1e-6)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "m", "d"), [(40, 30, 6), (40, 5, 20), (4, 30, 9)])
@pytest.mark.parametrize("fixed", [False, True])
def test_value_and_gradient_from_features_or_moments(backend, dtype, n, m, d, fixed):
    x, y = gaussian(0, n, d, dtype=dtype) + 1000, 2 * gaussian(1, 2, m, d, dtype=dtype) + 1001
    first = Moments().update(x) if fixed else x
    value, gradient = gradients(lambda y: backend.frechet_distance(first, y), y)
    expected, _, expected_gradient = gradients(expected_distance, x.double(), y.double())
    assert value.dtype == dtype
    assert ((value - expected).abs() <= cases.VALUE_BOUND[dtype] * oracle.terms(x, y, **UNBIASED)[0]).all()
    cases.assert_gradient(gradient, expected_gradient, 0)


def test_fixed_statistics_are_factored_once_until_they_change(monkeypatch):
    calls = []
    for name in ("cpp", "torch"):
        original = load(name).checked_cholesky
        monkeypatch.setattr(load(name), "checked_cholesky", lambda *a, f=original: calls.append(1) or f(*a))
    x, y = gaussian(0, 30, 5), gaussian(1, 9, 5)
    fixed = Moments().update(x[:20])
    for _ in range(3):
        bures_ops.frechet_distance(fixed, y)
    assert len(calls) == 1
    torch.testing.assert_close(bures_ops.frechet_distance(fixed.update(x[20:]), y), expected_distance(x, y))


class Loss(torch.nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, y):
        return bures_ops.frechet_distance(self.fixed, y)


def compiled(loss):
    torch.compiler.reset()
    return torch.compile(loss, fullgraph=True, backend="aot_eager")


FIRST_USES = {
    "inference": lambda loss, y: torch.inference_mode()(loss)(y),
    "compile": lambda loss, y: gradients(compiled(loss), y)[0],
    "compiled inference": lambda loss, y: torch.inference_mode()(compiled(loss))(y),
    "grad": lambda loss, y: torch.func.grad_and_value(loss)(y)[1],
    "vmap": lambda loss, y: torch.vmap(loss)(y[None])[0],
    "export": lambda loss, y: torch.export.export(loss, (y,)).module()(y),
}


@pytest.mark.parametrize("first_use", FIRST_USES)
def test_moments_serve_training_whatever_their_first_use(first_use):
    x, y = gaussian(0, 30, 5), gaussian(1, 9, 5)
    with torch.inference_mode():
        loss = Loss(Moments().update(x))
    value, _, gradient = gradients(expected_distance, x, y)
    torch.testing.assert_close(FIRST_USES[first_use](loss, y), value)
    for later in (loss, copy.deepcopy(loss)):
        torch.testing.assert_close(gradients(later, y), (value, gradient))


class Pool:
    """A compiler that treats outputs as CUDA graphs do: a run overwrites those of the run before.

    Only an operator that torch keeps out of such graphs has results in ordinary memory.
    """

    def __init__(self):
        self.pooled, self.graphs = [], 0

    def __call__(self, graph, _):
        self.graphs += 1
        sources = [
            n.args[0] if n.target is operator.getitem else n for n in graph.graph.output_node().args[0]
        ]
        is_pooled = [torch.Tag.cudagraph_unsafe not in getattr(n.target, "tags", ()) for n in sources]

        def run(*inputs):
            for t in self.pooled:
                t.data.fill_(-1)
            outputs = graph(*inputs)
            self.pooled = list(itertools.compress(outputs, is_pooled))
            return outputs

        return run


@pytest.mark.parametrize("kind", [Loss, lambda fixed: FrechetLoss(fixed, decay=0.5)])
def test_nothing_that_is_kept_lies_in_a_graphs_memory(kind):
    x, pool = gaussian(0, 60, 5), Pool()
    fixed = Moments().update(x[:30])
    loss, eager = kind(fixed), kind(twin := copy.deepcopy(fixed))
    torch.compiler.reset()
    step = torch.compile(loss, fullgraph=True, backend=pool)
    for seed in range(1, 7):
        if seed == 4:
            assert pool.graphs == (2 if kind is Loss else 1)  # a second one has no factor to compute
            fixed.update(x[30:]), twin.update(x[30:])
        torch.testing.assert_close(
            gradients(step, gaussian(seed, 9, 5)), gradients(eager, gaussian(seed, 9, 5))
        )


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("example", [4, 20])
def test_exports_with_a_dynamic_batch(example, decomposed):
    x, rows = gaussian(0, 30, 8), torch.export.Dim("rows", min=2)
    program = torch.export.export(
        Loss(Moments().update(x)), (gaussian(1, example, 8),), dynamic_shapes=[{0: rows}]
    )
    module = (program.run_decompositions() if decomposed else program).module()
    for m in (2, 8, 9, 50):
        torch.testing.assert_close(module(gaussian(m, m, 8)), expected_distance(x, gaussian(m, m, 8)))


@pytest.mark.parametrize("first", [gaussian(0, 30, 5), Moments().update(gaussian(0, 30, 5))], ids=type)
@pytest.mark.parametrize("m", [3, 9])
def test_vmap_over_an_empty_stack(first, m):
    distance, stack = functools.partial(bures_ops.frechet_distance, first), torch.ones(0, m, 5, dtype=F64)
    assert torch.vmap(distance)(stack).shape == (0,)
    assert torch.vmap(torch.func.grad(distance))(stack).shape == stack.shape


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("n", "m"), [(900, 2), (900, 50), (900, 519), (150, 40), (30, 40)])
def test_few_rows_against_wide_moments(cpp, monkeypatch, dtype, n, m):
    units = torch.logspace(0, 2, 520, dtype=dtype).roll(170)
    x, y = gaussian(0, n, 520, dtype=dtype) * units + 50, 2 * gaussian(1, m, 520, dtype=dtype) * units + 51
    x[:, 7] = 1
    monkeypatch.setattr("bures_ops.frechet._against_rows", lambda *_: pytest.fail("the general route ran"))
    value, gradient = gradients(lambda y: cpp.frechet_distance(Moments().update(x), y), y)
    expected, _, expected_gradient = gradients(expected_distance, x.double(), y.double())
    assert value.dtype == gradient.dtype == dtype
    assert (value - expected).abs() <= cases.VALUE_BOUND[dtype] * oracle.terms(x, y, **UNBIASED)[0]
    if m < n:  # otherwise it is not unique
        cases.assert_gradient(gradient, expected_gradient, 0)


def test_few_rows_keep_small_distances_nans_and_second_derivatives():
    x, y = gaussian(0, 12, 520), gaussian(1, 6, 520).requires_grad_()
    fixed = Moments().update(x)
    assert bures_ops.frechet_distance(fixed, x, squared=False) < 1e-10
    assert bures_ops.frechet_distance(fixed, y.detach().index_fill(0, torch.tensor(1), torch.nan)).isnan()
    assert bures_ops.frechet_distance(fixed, 0 * y).item() == pytest.approx(
        expected_distance(x, 0 * y).item()
    )

    def penalised(first, y):
        return torch.autograd.grad(bures_ops.frechet_distance(first, y), y, create_graph=True)[0].pow(4).sum()

    torch.testing.assert_close(*(gradients(functools.partial(penalised, first), y) for first in (fixed, x)))


def test_arrays_integers_and_mixed_dtypes_are_promoted():
    x, y = (8 * gaussian(0, 30, 5)).round(), (4 * gaussian(1, 20, 5)).round()
    expected = bures_ops.frechet_distance(x, y)
    for first in (x.numpy(), x.long(), x.numpy().astype(np.int8), x.float(), x.half(), Moments().update(x)):
        for second in (y, y.numpy(), y.int()):
            torch.testing.assert_close(
                bures_ops.frechet_distance(first, second), expected, rtol=1e-12, atol=0
            )
    assert bures_ops.frechet_distance(x.float().numpy(), y.half().numpy()).dtype == F32
    gradient = gradients(lambda y: bures_ops.frechet_distance(x.numpy(), y), y.float())[1]
    torch.testing.assert_close(gradient, gradients(bures_ops.frechet_distance, x, y)[2].float())


def statistics_of(*batches):
    return [part for rows in batches for part in (rows.numpy().mean(0), np.cov(rows.numpy(), rowvar=False))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n", "m", "d"), [(40, 30, 12), (5, 30, 12), (4, 6, 20), (9, 9, 1)])
def test_fid_takes_what_scripts_give_scipy(matrix_backend, n, m, d):
    x, y = gaussian(0, n, d), 2 * gaussian(1, m, d) + 1
    given = [torch.tensor(part, device=matrix_backend.device) for part in statistics_of(x, y)]
    score = bures_ops.fid(*given, backend=matrix_backend.name)
    assert type(score) is float
    assert score == pytest.approx(expected_distance(x, y).item(), rel=1e-10)
    assert bures_ops.fid(*statistics_of(x, x)) == 0


def test_fid_promotes_to_float64():
    mu1, sigma1, mu2, sigma2 = statistics_of(gaussian(0, 40, 6), gaussian(1, 40, 6))
    narrow = [mu1.astype(np.float32), sigma1.astype(np.float32)]
    expected = bures_ops.fid(*(part.astype(float) for part in narrow), mu2, sigma2)
    assert bures_ops.fid(*narrow, mu2[None], torch.tensor(sigma2, requires_grad=True)) == expected
    assert bures_ops.fid([0, 0], [[4, 0], [0, 9]], np.uint8([3, 4]), np.eye(2, dtype=int)) == pytest.approx(
        30
    )


@pytest.mark.filterwarnings("ignore:bures_ops gives NaN")
@pytest.mark.parametrize(
    ("mu2", "sigma2", "message"),
    [
        (np.zeros(3), np.eye(3), "same number of features, got 2 and 3"),
        (np.eye(2), np.zeros(2), "mu2 must have shape"),
        (np.zeros(2), np.eye(2) * np.nan, "sigma2 must hold finite"),
        (np.zeros(2), -np.eye(2), "sigma2 is no covariance"),
        (np.zeros(2), np.tri(2), "sigma2 is no covariance"),
    ],
)
def test_fid_names_what_is_wrong(mu2, sigma2, message):
    with pytest.raises(ValueError, match=message):
        bures_ops.fid(np.zeros(2), np.eye(2), mu2, sigma2)


def test_names_what_is_wrong_with_moments():
    rows = gaussian(0, 9, 3)
    with pytest.raises(ValueError, match="empty"):
        bures_ops.frechet_distance(Moments(), rows)
    with pytest.raises(ValueError, match="at least two"):
        bures_ops.frechet_distance(Moments().update(rows[:1]), rows)
    with pytest.raises(ValueError, match="same number of features"):
        bures_ops.frechet_distance(Moments().update(rows), rows[:, :2])
    with pytest.raises(TypeError, match="y must be a tensor or a NumPy array, got list"):
        bures_ops.frechet_distance(Moments().update(rows), [rows, rows])
