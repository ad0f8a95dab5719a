"""How many kernels one forward and backward pass starts, torch's own included."""

import ctypes
import functools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import bures_ops
from bures_ops.backends import cuda_launch, triton_plans
from bures_ops.kernels.common import launch, tuning
from bures_ops.linalg.route import Spec
from bures_ops.ops import geometry
from bures_ops.selection.solvers import Call, expression, quicker_expression

from .ahead_of_time import recording
from .edges import LOSS

# These start no kernel themselves. Whatever they call is looked at in turn.
FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "contiguous", "to", "detach", "alias"),
    *(
        "view",
        "as_strided",
        "expand",
        "unsqueeze",
        "select",
        "slice",
        "transpose",
        "mT",
        "view_as",
        "squeeze",
    ),
    *("diagonal", "resolve_conj", "resolve_neg"),
}
# On a card these would fail the first-use trials, for the tests that follow too.
launches_nothing = pytest.mark.skipif(torch.cuda.is_available(), reason="takes the kernels' launchers away")
ON_CHIP, AT_256X4096 = 12, 24
# Shape, the limit, and the count today. Each includes the fill that starts the backward pass.
COUNTS = [
    ((1024, 128), ON_CHIP, 12),
    ((50_000, 64), ON_CHIP, 12),
    ((64, 200), ON_CHIP, 8),
    ((64, 2048), ON_CHIP, 9),
    ((128, 18432), ON_CHIP, 9),
    ((2048, 32, 16), ON_CHIP, 10),
    ((256, 128), AT_256X4096, 23),
    ((256, 4096), AT_256X4096, 24),
    ((256, 18432), AT_256X4096, 24),
    ((512, 2048), 50, 50),
]


def step(shape, backend, device, both):
    real = torch.randn(shape, device=device, requires_grad=both)
    fake = torch.randn(shape, device=device, requires_grad=True)

    *leading, n, d = shape
    expression = quicker_expression(n, n, d, math.prod(leading))  # as on a card

    def run():
        value = bures_ops.distance(real, fake, expression=expression, backend=backend.name)
        torch.autograd.grad(value, (real, fake) if both else fake, torch.ones_like(value))

    return run


def torch_kernels(events):
    for event in events:
        if event.name.startswith("aten::") and event.name.removeprefix("aten::") not in FREE:
            yield event.name
        else:
            yield from torch_kernels(event.cpu_children)


def asked_for(monkeypatch, run):
    """The names of our kernels, and of torch's. Ours do not run."""
    ours = []
    monkeypatch.setattr(tuning, "card", lambda _: tuning.H100)
    monkeypatch.setattr(
        launch, "launcher", lambda variant, *_: lambda *_: ours.append(variant.kernel.__name__)
    )
    monkeypatch.setattr(cuda_launch, "start", lambda kernel, *_: ours.append(kernel.name))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        run()
    return ours, list(torch_kernels(event for event in trace.events() if event.cpu_parent is None))


@launches_nothing
@pytest.mark.parametrize("both", [False, True], ids=["one gradient", "two gradients"])
@pytest.mark.parametrize(("shape", "limit", "count"), COUNTS)
def test_launches_asked_for(gpu_backend, monkeypatch, shape, limit, count, both):
    run = step(shape, *gpu_backend, both)
    ours, theirs = asked_for(monkeypatch, run)
    assert theirs == ["aten::ones_like"]
    assert len(ours) + len(theirs) == count <= limit, ours


@launches_nothing
@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("operator", ["sqrtm", "inv_sqrtm", "covariance_distance"])
def test_tiny_matrices_take_one_launch_each_way(blind, monkeypatch, operator, d):
    stack = torch.eye(d, device=blind.device).repeat(1000, 1, 1)
    inputs = [stack.clone().requires_grad_() for _ in range(1 + (operator == "covariance_distance"))]

    def run():
        result = getattr(bures_ops, operator)(*inputs, backend=blind.name)
        torch.autograd.grad(result, inputs, torch.ones_like(result))

    ours, theirs = asked_for(monkeypatch, run)
    assert (len(ours), theirs) == (2, ["aten::ones_like"])


STACKS = {
    "sqrtm": lambda a, _, **options: bures_ops.sqrtm(a, **options),
    "inv_sqrtm": lambda a, _, **options: bures_ops.inv_sqrtm(a, **options),
    "covariance_distance": bures_ops.covariance_distance,
    "transport_map": bures_ops.transport_map,
    "geodesic": functools.partial(geometry.geodesic, t=0.3),  # the profiler would make `t` a tensor
    "geodesic at a tensor": functools.partial(geometry.geodesic, t=torch.tensor([0.3])),
    "pairwise": lambda a, _, **options: bures_ops.pairwise(a, **options),
    "pairwise of two": bures_ops.pairwise,
}
# For 3 x 3 and then for larger matrices: launches with torch's own, and waits forward and backward.
STACK_COUNTS = {
    "sqrtm": [(3, 0, 0), (3, 1, 1)],
    "inv_sqrtm": [(3, 0, 0), (3, 1, 1)],
    "covariance_distance": [(3, 0, 0), (3, 1, 1)],
    "transport_map": [(4, 0, 0), (4, 1, 1)],
    "geodesic": [(4, 0, 0), (4, 1, 1)],
    "geodesic at a tensor": [(28, 0, 0), (28, 1, 1)],
    "pairwise": [(8, 0, 0), (8, 1, 1)],
    "pairwise of two": [(5, 0, 0), (5, 1, 1)],
}


@launches_nothing
@pytest.mark.parametrize("d", [3, 4, 22, 64])
@pytest.mark.parametrize("name", STACKS)
def test_a_definite_stack_takes_one_launch_and_at_most_one_wait_each_way(gpu_backend, monkeypatch, name, d):
    """Our kernels only clear their flags of refusal. test_stacks.py sees that they take such matrices."""
    ours, looks, listed = [], [], torch.Tensor.tolist

    def launcher(variant, *_):
        def run(_, *arguments):
            ours.append(variant)
            for flags in (t for t in launch.tensors_in(arguments) if t.dtype == torch.int32):
                ctypes.memset(flags.data_ptr(), 0, flags.nbytes)

        return run

    monkeypatch.setattr(launch, "launcher", launcher)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: looks.append(t) or listed(t))
    monkeypatch.setattr(triton_plans.ThreadEach, "refuses", lambda *_: False)  # it looks only on a CPU
    inputs = [torch.empty(100, d, d, requires_grad=True) for _ in range(2)]
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        result = STACKS[name](*inputs, backend=gpu_backend.backend.name)
        forward = len(looks)
        torch.autograd.grad(result, inputs, torch.ones_like(result), allow_unused=True)
    theirs = list(torch_kernels(event for event in trace.events() if event.cpu_parent is None))
    assert len(ours) == 2
    assert not {"aten::item", "aten::is_nonzero", "aten::nonzero"} & set(theirs)
    assert (len(ours) + len(theirs), forward, len(looks) - forward) == STACK_COUNTS[name][d > 3], theirs


@launches_nothing
@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("name", STACKS)
def test_a_captured_stack_looks_at_no_value(blind, monkeypatch, name, d):
    """Above 3 x 3, the gradient of a map or a geodesic cannot be captured."""
    inputs = [torch.eye(d).repeat(2, 1, 1).requires_grad_() for _ in range(2)]

    def run():
        result = STACKS[name](*inputs, backend=blind.name)
        if d == 2 or not name.startswith(("transport_map", "geodesic")):
            torch.autograd.grad(result, inputs, torch.ones_like(result), allow_unused=True)

    monkeypatch.setattr(torch.Tensor, "tolist", None)
    ours, theirs = asked_for(monkeypatch, run)
    assert ours
    assert not {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::linalg_eigh"} & set(theirs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("shape", "limit"), [case[:2] for case in COUNTS])
def test_launches_seen_on_the_card(gpu_backend, shape, limit):
    if tuning.polar_on_chip(torch.float32, 128, gpu_backend.device) is None and 128 in shape:
        pytest.skip("128 x 128 does not fit this card's shared memory")
    run = step(shape, *gpu_backend, both=True)
    run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert 0 < len(kernels) <= limit, kernels


@launches_nothing
def test_a_new_batch_size_needs_no_new_build(triton_backend):
    def builds(shapes):
        with recording(tuning.H100) as asked:
            for shape in shapes:
                step(shape, *triton_backend, both=False)()
        return set(asked)

    known = builds([(160, 1024), (161, 1024), (300, 1024)])
    assert (
        builds([(*leading, n, 1024) for leading in ((), (1,), (3,)) for n in (129, 144, 255, 256, 400)])
        <= known
    )


@pytest.mark.parametrize(
    ("device", "n", "d", "pairs", "measures", "expected"),
    [
        ("cuda", 256, 128, 1, False, "kernel"),
        ("cuda", 256, 128, 500, False, "feature"),
        ("cuda", 256, 128, 1, True, "feature"),
        ("cuda", 256, 8, 1, False, "feature"),
        ("cuda", 4096, 256, 1, False, "feature"),
        ("cpu", 256, 128, 1, False, "feature"),
    ],
)
def test_a_card_chooses_the_expression_by_latency(device, n, d, pairs, measures, expected):
    inputs, options = [Spec((pairs, n, d), torch.float32)] * 2, LOSS._replace(measures=measures)
    assert expression(Call("torch", torch.device(device), inputs, options), "auto") == expected


def test_a_long_reduction_is_cut_even_when_tiles_fill_the_card():
    parts, share = tuning.split(300_000, 10_000, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert share <= 2**15
    assert (parts - 1) * share < 300_000 <= parts * share


@launches_nothing
@pytest.mark.parametrize(("extra", "dtype"), [(0, torch.float32), (1, torch.float64)])
def test_the_loss_is_iterated_in_float64_along_a_long_side(triton_backend, extra, dtype):
    tall = torch.ones(tuning.LONGEST_FLOAT32_SIDE + extra, 2)
    with recording(tuning.H100) as asked:
        bures_ops.distance(tall, tall[:2], expression="kernel", backend="triton")
    steps = [variant for variant in asked if "iteration" in variant.kernel.fn.__module__]
    assert steps
    assert (dtype == torch.float64) == all(torch.float32 not in variant.dtypes for variant in steps)
