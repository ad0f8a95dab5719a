"""The benchmark's rivals compute the same thing that we do, and count only where they meet our bounds."""

import dataclasses
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import bounds, contests, oracle, referee, tables
from bench.baselines import familiar, roots
from bench.cases import Case
from bench.contests import CONTESTS, OURS, Contest
from bench.problems.geometry import Barycenter, Geodesic, Pairwise, TransportMap
from bench.problems.matrices import CovarianceDistance, Fid, Root
from bench.problems.rows import Distance, Frechet
from bench.problems.singular import DataDistance, DataRoot
from bench.problems.statistics import AgainstMoments, BetweenMoments, FewSamples, FidCall, LossStep, Update

from .operators.cases import gaussian

EASY = [
    *(
        kind(dtype=dtype, backward=backward)
        for dtype in (torch.float32, torch.float64)
        for backward in (True, False)
        for kind in (
            partial(Distance, Case(40, 5), 4),
            partial(Distance, Case(5, 40), 4, real_rows=9, interface="BuresLoss"),
            partial(Distance, Case(30, 4, 3), 4, pairs=True, normalize=False, interface="ops.distance"),
            partial(Frechet, Case(40, 5), 4, real_rows=60),
            partial(AgainstMoments, Case(40, 5), 4, real_rows=60),
            partial(AgainstMoments, Case(5, 20), 4, real_rows=200),
            partial(CovarianceDistance, 2, 4, count=5),
            partial(CovarianceDistance, 6, 4, count=3, pairs=True),
            partial(Root, 2, 4, count=5),
            partial(Root, 2, 4, count=5, inverse=True),
        )
    ),
    BetweenMoments(Case(40, 5), 4),
    Update(Case(6, 5, 4)),
    LossStep(Case(6, 5), 4),
    FidCall(6, 4),
    *(
        kind(4, 4, count=3, dtype=torch.float64, backward=backward)
        for kind in (TransportMap, Geodesic, Barycenter, Pairwise)
        for backward in (True, False)
    ),
    Fid(4),
    CovarianceDistance(8, 4, rank=3, dtype=torch.float64, backward=False),
    Root(8, 4, rank=3, inverse=True, backward=False),
    Fid(4, backward=True),
    Pairwise(3, 4, count=4, backward=False),
]


@pytest.fixture(autouse=True)
def _synthetic_features(monkeypatch):
    """Real ones have constant columns, so a few of them are no easy problem."""
    monkeypatch.delenv("BURES_TEST_DATA", raising=False)


@pytest.mark.parametrize("problem", EASY, ids=lambda problem: problem.name)
def test_each_route_is_right_on_an_easy_problem(problem):
    inputs = problem.inputs()
    standard = problem.standard(inputs)
    limit = 1e-5 if problem.dtype == torch.float32 else 1e-9
    for name, route in {OURS: problem.ours("auto"), **problem.rivals()}.items():
        verdict = standard.judge(*problem.call(route, inputs)())
        assert verdict.value_error < limit, name
        assert verdict.gradient_error < 100 * limit if problem.backward else verdict.gradient_error is None, (
            name
        )


@pytest.mark.parametrize(
    ("problem", "more"),
    [
        (Distance(Case(40, 5), 4), {"paper": familiar.paper}),
        (Fid(4), {}),
        (FewSamples(Case(5, 8)), {}),
        (LossStep(Case(6, 5), 4), {}),
        (CovarianceDistance(6, 4, count=3, pairs=True, backward=False), {}),
        (AgainstMoments(Case(5, 20), 4, real_rows=200, dtype=torch.float64), {}),
    ],
)
def test_each_familiar_route_is_right_on_an_easy_problem(problem, more):
    inputs, routes = problem.inputs(), problem.familiar() | more
    assert routes
    for name, route in routes.items():
        assert problem.standard(inputs).judge(*problem.call(route, inputs)()).value_error < 1e-5, name


@pytest.mark.parametrize(
    ("problem", "barred"),
    [
        (DataRoot(16, source="ReLU"), []),
        (DataRoot(16, source="bfloat16"), []),
        (DataRoot(16, source="sensors", inverse=True), ["eigh f64", "eigh live f64", "unit eigh f64"]),
        (DataDistance(16, source="MNIST"), []),
        (Pairwise(3, 4, count=4, one_flat=True, backward=False), []),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_float64_rivals_are_right_on_singular_input_unless_its_units_swamp_them(problem, barred):
    routes = referee.run(Contest(problem), budget=0)["routes"]
    wrong = [name for name, route in routes.items() if "f32" not in name and not route["value_error"] < 1e-4]
    assert wrong == barred


def test_whitening_must_be_symmetric_and_keep_the_rank():
    a = torch.tensor([4.0, 1e-12, 0]).double().diag()
    standard, w = bounds.Whitening(a, None, bounds.PROJECTOR, 0), a.rsqrt().nan_to_num(posinf=0)
    answers = w, w * torch.tensor([1, 0, 0]), 1.02 * w, w.roll(1, 0), w * torch.nan
    assert [standard.judge(answer, None).accurate for answer in answers] == [True, *[False] * 4]


@pytest.mark.parametrize(("inverse", "count"), [(False, 9), (True, 9), (False, 2)])
def test_the_eigh_root_and_its_backward(inverse, count):
    rows = gaussian(0, count, 4).requires_grad_()
    expected = oracle.root(rows.mT @ rows, -0.5 if inverse else 0.5, rank=min(count, 4))
    torch.testing.assert_close(roots.eigh(rows.mT @ rows, inverse, 1e-12), expected)
    assert torch.autograd.gradcheck(lambda r: roots.eigh(r.mT @ r, inverse, 1e-12), rows)


@dataclasses.dataclass(frozen=True)
class Rigged(Root):
    """One sound rival among some that are not."""

    def rivals(self):
        def one_bad_matrix(a):
            return roots.eigh(a) * torch.tensor([1 + 2e-4, *[1] * (self.count - 1)])[:, None, None]

        return {
            "one bad matrix": one_bad_matrix,
            "bad gradient": lambda a: roots.eigh(a) + 0.1 * (a - a.detach()),
            "NaN": lambda a: a * torch.nan,
            "raises": lambda a: torch.linalg.cholesky(-a),
            "sound": roots.eigh,
        }


class Wrong(Root):
    def ours(self, backend):
        return lambda a: 1.001 * roots.eigh(a)


def test_a_rival_outside_the_bounds_does_not_count():
    result = referee.run(Contest(Rigged(4, 4, count=50)), budget=0)
    assert [name for name, route in result["routes"].items() if route["accurate"]] == [OURS, "sound"]
    for name, route in result["routes"].items():
        route |= {"seconds": {OURS: 0.0012349, "sound": 0.0024551}.get(name, 1e-9), "rounds": 3}
    assert tables.contests([result])[1][0][1:5] == ["1.23", "sound", "2.46", "2.00x"]


def test_our_own_wrong_answer_fails_the_contest():
    result = referee.run(Contest(Wrong(4, 4)), budget=0)
    assert "outside the bounds" in referee.fault(result)
    assert "failed" in tables.terminal([result])


def test_a_small_distance_has_the_tighter_bound():
    share = torch.tensor([1e-6, 1.0], dtype=torch.float64)
    assert bounds.covariance_distance(torch.float32, 1e2, 8, share).tolist() == pytest.approx([2.01e-8, 1e-5])
    assert bounds.covariance_distance(torch.float32, 1e4, 8, share).tolist() == [1e-5, 1e-5]


def test_contests_have_distinct_names_and_are_found_by_words():
    assert len({contest.name for contest in CONTESTS}) == len(CONTESTS)
    assert [contest.problem.case for contest in contests.matching(["paper 64x"])] == [
        (64, 200, 1),
        (64, 2048, 1),
    ]


def test_tiny_stacks_count_in_no_other_kind():
    for contest in CONTESTS:
        shape = getattr(contest.problem, "case", None) or contest.problem.shape
        assert (shape.features <= 3 and shape.problems > 1) == (contest.group == "tiny"), contest.name


def python(*arguments):
    root = Path(__file__).parents[1]
    return subprocess.run(
        [sys.executable, *arguments], cwd=root, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL")
@pytest.mark.parametrize(
    ("steps", "expected"),
    [("mkl.unhinder(); import torch", "True"), ("import torch; mkl.unhinder()", "False")],
)
def test_it_knows_whether_mkl_is_unhindered(steps, expected):
    script = f"from bench import mkl; {steps}; a = torch.randn(300, 300); a @ a; print(mkl.is_unhindered())"
    assert python("-c", script).strip() == expected


@pytest.mark.slow
def test_one_flag_selects_every_contest(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under it, pytest-benchmark turns itself off
    listed = python("-m", "pytest", "--benchmark-only", "--all-contests", "--collect-only", "-q")
    assert listed.count("::test_speed[") == len(CONTESTS)
