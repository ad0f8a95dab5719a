"""On a card, a root of full rank skips the solve that only a singular one needs."""

import torch

from bures_ops.backends.reference import Backend
from bures_ops.linalg import roots

from ..subject import run_route


def test_a_root_of_full_rank_pays_for_no_second_solve(monkeypatch):
    """A matrix of zeros takes no step, so only the non-zero ones cost more than their launch."""
    backend, solved = Backend(), []
    monkeypatch.setattr(backend, "can_look", lambda _: False)
    solve = backend.sylvester
    monkeypatch.setattr(
        backend, "sylvester", lambda s, *rest: solved.append(int(s.any((-2, -1)).sum())) or solve(s, *rest)
    )
    for last in (1.0, 0.0):
        a = torch.tensor([4, 3, 2, last]).diag()
        run_route(roots.ROOT, backend, roots.Options("torch", None), a, a)
    assert solved == [1, 0, 2, 0]  # each time the usual schedule, and the deep one
