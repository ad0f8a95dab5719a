"""Every operator under torch.compile, torch.export and torch.func."""

import functools

import pytest
import torch

import bures_ops

from ..subject import gradients
from .cases import F32, F64, gaussian, oracle_distance


def _batches(n, d, dtype):
    return gaussian(0, 3, n, d, dtype=dtype), gaussian(1, 3, n + 1, d, dtype=dtype)


def _matrices(count, dtype):
    return tuple(rows.mT @ rows for rows in _batches(9, 4, dtype)[:count])


def _stacks(dtype):
    return torch.stack(_matrices(2, dtype), 1)


CALLS = {
    "kernel": ("distance", lambda dtype: _batches(5, 12, dtype)),
    "feature": ("distance", lambda dtype: _batches(12, 5, dtype)),
    "frechet": ("frechet_distance", lambda dtype: _batches(12, 5, dtype)),
    "covariance": ("covariance_distance", lambda dtype: _matrices(2, dtype)),
    "sqrtm": ("sqrtm", lambda dtype: _matrices(1, dtype)),
    "inv_sqrtm": ("inv_sqrtm", lambda dtype: _matrices(1, dtype)),
    "map": ("transport_map", lambda dtype: _matrices(2, dtype)),
    "geodesic": (
        "geodesic",
        lambda dtype: (*_matrices(2, dtype), torch.tensor([0.2, 0.5, 1.5], dtype=dtype)),
    ),
    "barycenter": ("barycenter", lambda dtype: (_stacks(dtype), gaussian(2, 3, 2, dtype=dtype).exp())),
    "pairwise": ("pairwise", lambda dtype: (_stacks(dtype),)),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=CALLS)
def call(request):
    """A public function and its inputs. Registration is shared, so the default backend stands for all."""
    torch.compiler.reset()
    name, make = CALLS[request.param]
    return getattr(bures_ops, name), tuple(t.to(DEVICE) for t in make(F32))


def assert_all_close(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("which", CALLS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_kernels_return_what_their_fakes_promise(backend, which, dtype):
    name, make = CALLS[which]
    inputs = [t[:1].to(backend.device).requires_grad_() for t in make(dtype)]
    mode = torch._subclasses.CrossRefFakeMode(check_strides=True)
    with mode:
        result = getattr(bures_ops, name)(*inputs, backend=backend.name)
        result.sum().backward()
    assert all(t.grad.shape == t.shape for t in inputs)


def test_opcheck(call):
    function, inputs = call
    operator = getattr(torch.ops.bures, function.__name__).default
    outcome = torch.library.opcheck(operator, tuple(t.requires_grad_() for t in inputs))
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(call, dynamic):
    function, inputs = call
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_all_close(gradients(compiled, *inputs), gradients(function, *inputs))


@pytest.mark.slow
def test_inductor_under_autocast(backend):
    x, y = (gaussian(seed, 32, 128, dtype=F32).to(backend.device) for seed in (0, 1))
    loss = bures_ops.BuresLoss(backend=backend.name)
    torch.compiler.reset()
    with torch.autocast(backend.device.type, torch.bfloat16):
        found = gradients(torch.compile(loss, fullgraph=True), x, y)
    assert found[0].dtype == F32
    assert_all_close(found, gradients(loss, x, y))


def test_a_new_batch_size_needs_no_new_graph():
    torch.compiler.reset()
    compiled = torch.compile(bures_ops.distance, fullgraph=True, backend="aot_eager", dynamic=True)
    compiled(gaussian(0, 7, 30), gaussian(1, 9, 30))
    with torch._dynamo.config.patch(error_on_recompile=True):
        x, y = gaussian(0, 20, 40), gaussian(1, 11, 40)
        torch.testing.assert_close(compiled(x, y), oracle_distance(x, y))


def test_export(call):
    function, inputs = call

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    program = torch.export.export(Model(), inputs)
    for exported in (program, program.run_decompositions()):
        assert_all_close(gradients(exported.module(), *inputs), gradients(function, *inputs))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("d", [5, 30])
def test_export_with_any_number_of_rows(dtype, d):
    rows = [{0: torch.export.Dim(name)} for name in "nm"]
    example = gaussian(0, 12, d, dtype=dtype), gaussian(1, 13, d, dtype=dtype)
    exported = torch.export.export(bures_ops.BuresLoss(), example, dynamic_shapes=rows).module()
    for n in (3, 50):
        x, y = gaussian(2, n, d, dtype=dtype), gaussian(3, n + 1, d, dtype=dtype)
        assert exported(x, y) == bures_ops.distance(x, y)


def test_vmap_and_grad_in_either_order(call):
    function, inputs = call
    value, *expected = gradients(function, *inputs)
    every = tuple(range(len(inputs)))

    def total(*tensors, inner=function):
        return inner(*tensors).sum()

    moved = [t.movedim(0, -1) for t in inputs]
    assert_all_close([torch.vmap(function, in_dims=-1)(*moved)], [value])
    assert_all_close(torch.vmap(torch.func.grad(total, every))(*inputs), expected)
    assert_all_close(
        torch.func.grad(functools.partial(total, inner=torch.vmap(function)), every)(*inputs), expected
    )
    assert_all_close(gradients(torch.vmap(function), *inputs)[1:], expected)
    assert_all_close([torch.func.jacrev(total)(*inputs)], expected[:1])
    compiled = torch.compile(torch.func.grad(total, every), fullgraph=True, backend="aot_eager")
    assert_all_close(compiled(*inputs), expected)


def test_vmap_over_one_argument(backend):
    x, y = _batches(6, 4, F32)
    mapped = torch.vmap(backend.distance, in_dims=(None, 0))(x[0], y)
    assert torch.equal(mapped, backend.distance(x[0], y))


def test_inference_mode_and_meta_tensors(call):
    function, inputs = call
    expected = function(*inputs)
    with torch.inference_mode():
        assert torch.equal(function(*(t.clone() for t in inputs)), expected)
    assert function(*(t.to("meta") for t in inputs)).shape == expected.shape


def test_compiled_autograd_over_an_eager_forward(call):
    function, inputs = call
    leaves = [t.clone().requires_grad_() for t in inputs]
    total = function(*leaves).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    assert_all_close([t.grad for t in leaves], gradients(function, *inputs)[1:])


def test_a_saved_tensor_hook_may_change_the_dtype(call):
    function, inputs = call
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.float(), lambda t: t):
        found = gradients(function, *inputs)
    assert_all_close(found, gradients(function, *inputs))
