"""Every kernel against float64 answers, on both sides of each tile edge, with its memory accesses checked."""

import pytest
import torch

from bench.oracle import relative_error
from bures_ops.backends.operands import Batch, Preparation
from bures_ops.backends.reference import Backend
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import tuning

from . import edges, emulation
from .ahead_of_time import CARDS, recording, run_every_operator, variants
from .memory_checker import checking_memory


def cases(table):
    return [pytest.param(edge, id=edge.name, marks=[pytest.mark.slow] if edge.slow else []) for edge in table]


def check(edge, backend, device):
    inputs = edge.inputs()
    moved = [t.to(device, copy=True) for t in inputs]
    with checking_memory():
        found = edge.compute(backend, *moved)
    torch.testing.assert_close([t.cpu() for t in moved], inputs, rtol=0, atol=0, equal_nan=True)
    for ours, expected in zip(found, edge.answer(*(t.double() for t in inputs)), strict=True):
        assert ours.shape == expected.shape
        for entry, answer in zip(ours.cpu(), expected, strict=True):
            assert torch.equal(entry.double(), answer) or relative_error(entry, answer) <= edge.tolerance


@pytest.mark.parametrize("edge", cases(edges.EVERY_EDGE))
def test_triton(triton_backend, edge):
    check(edge, *triton_backend)


@pytest.mark.parametrize("edge", cases([*edges.SMALL_POLAR, *edges.FACTORS, *edges.SMALL_FEATURES[:2]]))
def test_cuda(cupy_backend, edge):
    check(edge, *cupy_backend)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a card picks its own order")
@pytest.mark.parametrize(
    "edge",
    cases(
        [
            *edges.SMALL_POLAR,
            *edges.FACTORS,
            edges.SMALL_FEATURES[-1],
            edges.factor_and_solve(513, 70, edges.F64),
        ]
    ),
)
def test_cuda_with_the_warps_in_reverse(cupy_backend, edge, monkeypatch):
    monkeypatch.setattr(emulation, "falling", True)
    check(edge, *cupy_backend)


def test_a_card_with_little_shared_memory_gets_the_tiled_iteration(triton_backend, monkeypatch):
    edge = edges.polar(100, 65, edges.F32, entries=1)
    for architecture, kernel in (
        (90, "_polar_on_chip"),
        (80, "_polar_on_chip"),
        (86, "strip_step"),
        (120, "strip_step"),
    ):
        with recording(CARDS[architecture]) as asked:
            edge.compute(TritonBackend(), *(t.to("meta") for t in edge.inputs()))
        assert list(asked)[-1].kernel.__name__ == kernel
    monkeypatch.setattr(tuning, "card", lambda _: CARDS[86])
    check(edge, *triton_backend)


@pytest.mark.parametrize("edge", cases([edges.loss(40, 36, 35, "feature"), edges.sylvester(17, edges.F64)]))
def test_a_card_without_float64_tensor_cores(triton_backend, monkeypatch, edge):
    monkeypatch.setattr(tuning, "card", lambda _: CARDS[89])
    check(edge, *triton_backend)


@pytest.mark.parametrize("scale", [1e-31, 1e-20, 1, 1e20, 3e37])
@pytest.mark.parametrize("eps", [None, 1e-300, 1e-6, 1e100])
def test_float32_operands_keep_their_digits_at_any_scale_and_offset(triton_backend, scale, eps):
    """Columns are spread out, one rounding apart from a large offset, or at both ends of the range."""
    x = edges.gaussian(2, 24, 40)
    x[..., 10:] = 9 + (x[..., 10:] > 1.8) * 2.0**-20
    x[1, :, :10] = 0
    x[0, 1:, 0], x[0, 0, 0] = 11, -11
    x, how = (x * scale).float(), Preparation(True, eps, 1.0)
    backend, device = triton_backend
    batches = Backend().prepare(x, x.flip(-2), how, how)
    found = backend.cross(*(Batch(*(t.to(device) for t in b[:4]), how) for b in batches), edges.F32)
    for ours, expected in zip(found.cpu(), Backend().cross(*batches, edges.F64), strict=True):
        assert (ours - expected).norm() <= 1e-6 * expected.norm()


def test_an_input_off_a_16_byte_boundary_gets_no_16_byte_loads(triton_backend):
    backend, device = triton_backend
    edge = edges.loss(36, 40, 64, "kernel")

    def shifted(t):
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)

    def claims(move):
        with recording(tuning.H100) as asked:
            edge.compute(backend, *(move(t.to(device)) for t in edge.inputs()))
        return {dict(variant.constants)["ALIGN"] for variant in asked if "ALIGN" in dict(variant.constants)}

    assert claims(torch.clone) == {tuning.VECTOR}
    assert claims(shifted) == {1}
    check(edge._replace(compute=lambda b, *ts: edge.compute(b, *map(shifted, ts))), backend, device)


def test_the_edges_reach_every_build():
    def builds(asked):
        return {(v.kernel.__name__, v.config, v.dtypes) for v in asked}

    with recording(tuning.H100) as asked:
        for edge in edges.EVERY_EDGE:
            edge.compute(TritonBackend(), *(t.to("meta") for t in edge.inputs()))
    assert builds(variants(tuning.H100, run_every_operator)) - builds(asked) == set()
