"""The one table of contests, for the CPU and the GPU."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from .cases import PAPER_SHAPES, TINY_PROBLEMS, Case
from .problems.base import Problem
from .problems.geometry import Barycenter, Geodesic, Pairwise, TransportMap
from .problems.matrices import CovarianceDistance, Fid, Root
from .problems.rows import Distance, Frechet
from .problems.singular import DataDistance, DataRoot
from .problems.statistics import AgainstMoments, BetweenMoments, FewSamples, FidCall, LossStep, Update

OURS = "bures_ops"
PAPER_GROUP = "paper"
# Each contest is of one kind. Our lead on tiny stacks would swamp any other mean, so all of them are "tiny".
KINDS = {
    PAPER_GROUP: "Loss, the paper's shapes",
    "fid": "FID",
    "frechet-loss": "FrechetLoss",
    "tiny": "Stacks of 2x2 and 3x3",
    "stacks": "Other stacks",
    "large": "Large matrices",
    "singular": "Singular input",
    "other": "The rest",
}
F64 = torch.float64
InverseRoot = partial(Root, inverse=True)


class Contest(NamedTuple):
    problem: Problem
    headline: bool = False  # in the short run, and first on a GPU
    group: str = "other"  # a key of KINDS

    @property
    def name(self) -> str:
        return self.problem.name


_BY_KIND = {
    PAPER_GROUP: [Contest(Distance(shape), headline=True) for shape in PAPER_SHAPES],
    "fid": [
        Contest(BetweenMoments(Case(4000, 768), 1e4)),
        Contest(FewSamples(Case(200, 2048))),
        Contest(Fid(2048), headline=True),
        Contest(Fid(2048, backward=True)),
        Contest(FidCall(1536, 1e4)),
    ],
    "frechet-loss": [
        Contest(LossStep(Case(256, 512))),
        Contest(LossStep(Case(256, 2048), 1e4)),
        Contest(LossStep(Case(128, 1024), 1e2)),
    ],
    "tiny": [
        Contest(Distance(Case(8, 3, 20_000), 1e1)),
        Contest(CovarianceDistance(2, 1e2, count=200_000), headline=True),
        Contest(CovarianceDistance(2, 1e4, count=100_000, dtype=F64, backward=False)),
        Contest(CovarianceDistance(3, 1e2, count=100_000, backward=False), headline=True),
        Contest(CovarianceDistance(3, 1e4, count=50_000)),
        Contest(Root(2, 1e2, count=200_000)),
        Contest(Root(3, 1e2, count=100_000), headline=True),
        Contest(Root(3, 1e2, count=20_000, rank=2)),
        Contest(InverseRoot(2, 1e2, count=100_000, backward=False)),
        Contest(InverseRoot(3, 1e2, count=100_000, backward=False)),
        Contest(TransportMap(3, 1e2, count=20_000)),
        Contest(Barycenter(3, 1e2, count=200, dtype=F64, backward=False)),
        Contest(Pairwise(3, 1e2, count=300, dtype=F64, backward=False)),
        Contest(CovarianceDistance(3, 1e2, count=50_000, rank=2, backward=False)),
        Contest(Pairwise(3, 1e2, count=300, one_flat=True, backward=False)),
    ],
    "stacks": [
        Contest(Distance(TINY_PROBLEMS, 1e2)),
        Contest(Distance(Case(400, 64, 24), 1e2, pairs=True, backward=False)),
        Contest(CovarianceDistance(8, 1e2, count=20_000)),
        Contest(CovarianceDistance(22, 1e4, count=2000, dtype=F64, backward=False)),
        Contest(CovarianceDistance(64, 1e4, count=200, dtype=F64, backward=False)),
        Contest(CovarianceDistance(32, 1e2, count=64, pairs=True, backward=False), headline=True),
        Contest(CovarianceDistance(12, 1e2, count=48, pairs=True)),
        Contest(CovarianceDistance(16, 1e2, count=5, pairs=True, backward=False)),
        Contest(Root(16, 1e4, count=4096)),
        Contest(InverseRoot(16, 1e2, count=4096, backward=False)),
        Contest(Barycenter(22, 1e4, count=50, dtype=F64, backward=False)),
        Contest(Barycenter(128, 1e2, count=6)),
        Contest(Pairwise(64, 1e4, count=24, backward=False)),
    ],
    "large": [
        Contest(Distance(Case(1024, 2048), 1e4)),
        Contest(Distance(Case(1024, 2048), 1e2, backward=False)),
        Contest(Distance(Case(1024, 2048), 1e4, dtype=F64)),
        Contest(Distance(Case(2048, 2048), 1e2)),
        Contest(Distance(Case(8192, 1024), 1e2)),
        Contest(Frechet(Case(5000, 2048), 1e4, backward=False)),
        Contest(CovarianceDistance(2048, 1e4, dtype=F64)),
        Contest(Root(1024, 1e2, dtype=F64)),
        Contest(Root(2048, 1e4)),
        Contest(Frechet(Case(2500, 1000), 1e4)),
        Contest(CovarianceDistance(1200, 1e2, backward=False)),
        Contest(InverseRoot(1536, 1e4, backward=False)),
    ],
    "singular": [
        Contest(Distance(Case(512, 64), normalize=False, dtype=F64)),
        Contest(FidCall(2048, 1e4, rank=199)),
        Contest(CovarianceDistance(384, 1e2, rank=100, dtype=F64, backward=False)),
        Contest(Root(200, 1e2, rank=50)),
        Contest(Root(512, 1e2, rank=500)),
        Contest(InverseRoot(128, 1e4, rank=100, backward=False)),
        Contest(InverseRoot(300, 1e2, rank=200, backward=False)),
        Contest(InverseRoot(640, 1e2, rank=608, backward=False)),
        Contest(DataRoot(512, source="ReLU")),
        Contest(DataRoot(384, source="ReLU", inverse=True)),
        Contest(DataRoot(256, source="bfloat16")),
        Contest(DataRoot(366, source="sensors", inverse=True)),
        Contest(DataRoot(784, source="MNIST")),
        Contest(DataDistance(784, source="MNIST")),
    ],
    "other": [
        Contest(Distance(Case(16, 64), 1e2), headline=True),
        Contest(Distance(Case(100, 300), 1e2)),
        Contest(Distance(Case(500, 768), 1e4), headline=True),
        Contest(Distance(Case(256, 128), dtype=F64)),
        Contest(Distance(Case(4096, 256), 1e4), headline=True),
        Contest(Distance(Case(96, 512), 1e4, real_rows=384)),
        Contest(Distance(Case(128, 1024), normalize=False)),
        Contest(Distance(Case(320, 300), 1e4, normalize=False)),
        Contest(Distance(Case(1000, 100), 1e6, normalize=False, dtype=F64, backward=False)),
        Contest(Distance(Case(128, 512), interface="BuresLoss")),
        Contest(Distance(Case(200, 40), 1e2, interface="ops.distance")),
        Contest(Frechet(Case(50, 10), 1e2, dtype=F64, backward=False)),
        Contest(Frechet(Case(512, 192), 1e4)),
        Contest(AgainstMoments(Case(256, 2048), real_rows=6000), headline=True),
        Contest(AgainstMoments(Case(1024, 128), 1e4, real_rows=5000)),
        Contest(Update(Case(32, 2048, 16)), headline=True),
        Contest(Update(Case(1000, 768, 8))),
        Contest(Update(Case(64, 64, 100))),
        Contest(CovarianceDistance(4, 1e2, dtype=F64, backward=False)),
        Contest(CovarianceDistance(64, 1e2), headline=True),
        Contest(CovarianceDistance(160, 1e10, dtype=F64)),
        Contest(CovarianceDistance(256, 1e4, dtype=F64, backward=False)),
        Contest(CovarianceDistance(768, 1e4), headline=True),
        Contest(CovarianceDistance(768, 1e2, dtype=F64)),
        Contest(Root(3, 1e2)),
        Contest(Root(64, 1e4), headline=True),
        Contest(Root(128, 1e6)),
        Contest(Root(256, 1e4, dtype=F64, backward=False)),
        Contest(Root(512, 1e4), headline=True),
        Contest(InverseRoot(96, 1e4, dtype=F64)),
        Contest(InverseRoot(512, 1e4, backward=False), headline=True),
        Contest(TransportMap(10, 1e2, dtype=F64, backward=False)),
        Contest(TransportMap(512, 1e4, backward=False)),
        Contest(Geodesic(22, 1e2, dtype=F64, backward=False)),
        Contest(Geodesic(384, 1e4, dtype=F64, backward=False)),
    ],
}
CONTESTS = tuple(contest._replace(group=kind) for kind in KINDS for contest in _BY_KIND[kind])


def matching(patterns: Iterable[str]) -> list[Contest]:
    """The contests whose name and kind hold every word of any one pattern."""
    wanted = [pattern.split() for pattern in patterns]
    return [
        contest
        for contest in CONTESTS
        if any(all(word in f"{contest.name} {contest.group}" for word in words) for words in wanted)
    ]
