"""Inputs, the contract's bounds, and the checks against the oracle."""

from dataclasses import dataclass, field

import numpy as np
import scipy.linalg
import torch
from hypothesis import strategies as st

from bench import oracle

F32, F64 = torch.float32, torch.float64
VALUE_BOUND = {F32: 1e-5, F64: 1e-7}
GRADIENT_BOUND = {F32: 3e-4, F64: 1e-8}
FEATURES_GRADIENT_BOUND = {F32: 2e-2, F64: 1e-3}
EXPRESSIONS = ["feature", "kernel"]
UNBIASED = {"normalize": False, "covariance": "unbiased"}


def gaussian(seed, *shape, dtype=F64):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def hadamard():
    return torch.from_numpy(scipy.linalg.hadamard(16)[:, 1:9]).double()


def real_features(data_dir, name, dtype):
    with np.load(data_dir / "features" / f"{name}.npz") as archive:
        return [torch.from_numpy(archive[key]).to(dtype) for key in ("real", "fake")]


def oracle_distance(x, y, **options):
    traces, nuclear = oracle.terms(x, y, **options)
    return traces - nuclear


def assert_value(found, x, y, **options):
    traces, nuclear = oracle.terms(x, y, **options)
    assert found.shape == traces.shape
    assert (found >= 0).all()
    assert ((found - (traces - nuclear)).abs() <= VALUE_BOUND[found.dtype] * traces).all()


def gradient_scale(of, x, y, **options):
    """The contract's g for the gradient of `of`, which is x or y."""
    centred = oracle.prepared(of.double(), options.get("center", True), normalize=False)
    return float(oracle.terms(x, y, **options)[0] / centred.norm())


def assert_gradient(found, expected, scale):
    assert (found - expected).norm() <= GRADIENT_BOUND[found.dtype] * max(expected.norm(), 0.1 * scale)


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.repeat_interleave(2, -1).repeat_interleave(3, -2)[..., 1::3, ::2],
}

seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([F32, F64])
sizes = st.one_of(st.integers(2, 70), st.sampled_from([15, 16, 17, 32, 33, 48, 64, 65]))
options = st.fixed_dictionaries(
    {
        "center": st.booleans(),
        "normalize": st.booleans(),
        "covariance": st.sampled_from(["sum", "mean", "unbiased"]),
    }
)


@dataclass
class Rows:
    """A recipe for a batch, so that Hypothesis shrinks and prints something small."""

    seed: int
    n: int
    d: int
    rank: int
    decades: float  # between the largest and the smallest singular value
    scale: float
    offset: float
    layout: str
    flaw: str = field(default="none")

    def make(self, dtype):
        spectrum = 10 ** torch.linspace(0, -self.decades, self.rank, dtype=F64)
        rows = gaussian(self.seed, self.n, self.rank) * spectrum @ gaussian(self.seed + 1, self.rank, self.d)
        if self.flaw == "repeated rows":
            rows[self.n // 2 :] = rows[0]
        elif self.flaw == "dead columns":
            rows[:, ::2] = 0
        elif self.flaw == "collapsed":
            rows[1:] = rows[0]
        return LAYOUTS[self.layout](((rows + self.offset) * self.scale).to(dtype))


@st.composite
def batches(draw, count=2):
    """Recipes for `count` batches of one width, of any rank, spectrum, scale and layout."""
    d = draw(st.one_of(st.just(1), sizes, sizes))
    scale = draw(st.sampled_from([1, 1, 1e-12, 1e-5, 1e4, 1e11]))
    return [
        Rows(
            seed=draw(seeds),
            n=draw(sizes),
            d=d,
            rank=draw(st.one_of(st.just(d), st.integers(1, d))),
            decades=draw(st.sampled_from([0, 1, 3, 6, 12])),
            scale=scale * draw(st.sampled_from([1, 1, 0.01, 30])),
            offset=draw(st.sampled_from([0, 0, 1, 1e4])),
            layout=draw(st.sampled_from(list(LAYOUTS))),
            flaw=draw(st.sampled_from(["none"] * 4 + ["repeated rows", "dead columns", "collapsed"])),
        )
        for _ in range(count)
    ]


@dataclass
class Matrix:
    """A recipe for a symmetric positive semi-definite matrix with random axes."""

    seed: int
    d: int
    rank: int
    condition: float  # over the non-zero eigenvalues
    spectrum: str
    scale: float

    def exact(self, power=1.0):
        steps = torch.linspace(0, 1, self.rank, dtype=F64)
        steps = {"geometric": steps, "one large": steps.ceil(), "one small": steps.floor()}[self.spectrum]
        axes = torch.linalg.qr(gaussian(self.seed, self.d, self.rank)).Q
        a = axes * (self.scale * self.condition**-steps) ** power @ axes.mT
        return (a + a.mT) / 2


@st.composite
def matrices(draw, decades, singular=False, d=None):
    d = d or draw(st.integers(2 if singular else 1, 40))
    return Matrix(
        seed=draw(seeds),
        d=d,
        rank=draw(st.integers(1, d - 1)) if singular else d,
        condition=10.0 ** draw(st.integers(0, decades)),
        spectrum=draw(st.sampled_from(["geometric", "one large", "one small"])),
        scale=draw(st.sampled_from([1, 1, 1e-18, 1e-3, 1e5, 1e18])),
    )


def eigenbasis_gradient(recipe, upstream, power):
    """Divided differences of t^power, which is 0 on the null space, with the null-null block zero."""
    values, vectors = torch.linalg.eigh(recipe.exact())
    s = torch.where(torch.arange(recipe.d) >= recipe.d - recipe.rank, values, 0).sqrt()
    si, sj = s[:, None], s[None, :]
    slope = 1 / (si + sj)
    if power < 0:
        slope = torch.where(si * sj > 0, -slope / (si * sj), slope**3)
    slope[si + sj == 0] = 0
    return vectors @ (vectors.mT @ (upstream + upstream.mT) / 2 @ vectors * slope) @ vectors.mT
