"""Sends real binaries through Triton's real launcher to a mock CUDA driver, and reports what arrives there.

The interpreter bypasses this code. `python -m tests.gpu.mock_driver`, with the variables of
`bench.host.driver.build`, prints one JSON line per launch. An argument names a way to change Triton first.
"""

import copy
import ctypes
import functools
import json
import re
import struct
import sys
from unittest import mock

import torch
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from bench.host import driver
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import launch
from bures_ops.kernels.common.dry_run import dry_run
from bures_ops.kernels.common.trees import tensors_of
from bures_ops.linalg.route import specs_of
from bures_ops.selection import plan_trial, trial
from bures_ops.selection.checked import Checked
from bures_ops.selection.first_use import FirstUse

from . import edges
from .ahead_of_time import run_plan

CPU = torch.device("cpu")
Callback = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def change_the_private_launcher(order):
    """As a later Triton might: the public launcher calls it with the first arguments in another order."""
    private = CompiledKernel.run.fget

    def public(binary, grid, *arguments, stream):
        usual = (*grid, stream, binary.function, binary.packed_metadata, None, None, None)
        binary.run(*(usual[i] for i in order), *arguments)

    def changed(binary, *arguments):
        usual = dict(zip(order, arguments, strict=False))
        private(binary)(*(usual.get(i) for i in range(9)), *arguments[len(order) :])

    def getitem(binary, grid):
        binary._init_handles()
        return functools.partial(public, binary, grid)

    CompiledKernel.run = property(lambda binary: functools.partial(changed, binary))
    CompiledKernel.__getitem__ = getitem


def change_the_launcher_in_c():
    """It takes the stream first, and the private launcher knows."""
    build = CudaLauncher.__init__

    def init(launcher, *arguments):
        build(launcher, *arguments)
        usual = launcher.launch
        launcher.launch = lambda stream, x, y, z, *rest: usual(x, y, z, stream, *rest)

    def call(launcher, *arguments):
        relay = copy.copy(launcher) if isinstance(launcher, CudaLauncher) else launcher
        changed = launcher.launch
        relay.launch = lambda x, y, z, stream, *rest: changed(stream, x, y, z, *rest)
        usual_call(relay, *arguments)

    usual_call = CudaLauncher.__call__
    CudaLauncher.__init__, CudaLauncher.__call__ = init, call


CHANGES = {
    "swapped": functools.partial(change_the_private_launcher, (0, 1, 2, 4, 3, 5, 6, 7, 8)),
    "shorter": functools.partial(change_the_private_launcher, range(8)),
    "deeper": change_the_launcher_in_c,
}


def packed(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from packed(argument)
        elif isinstance(argument, torch.Tensor):
            yield struct.pack("Q", argument.data_ptr()).hex()
        else:
            yield struct.pack("d" if isinstance(argument, float) else "i", argument).hex()


def expected(compiled, programs, arguments):
    """What the driver should get, and the width of each parameter as the binary declares it."""
    metadata = compiled.binary.metadata
    declared = compiled.binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
    widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
    scratch = ["00" * 8] * 2  # Triton appends two pointers, unused here
    sent = [programs, 32 * metadata.num_warps, metadata.shared, driver.STREAM, *packed(arguments), *scratch]
    return sent, widths


def received(library, call, widths):
    """For each launch that `call` makes, given the widths of each."""
    found = []

    @Callback
    def on_launch(blocks, threads, shared, stream, parameters):
        values = [ctypes.string_at(parameters[i], width).hex() for i, width in enumerate(widths[len(found)])]
        found.append([blocks, threads, shared, stream, *values])

    hook = ctypes.c_void_p.in_dll(library, "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    call()
    hook.value = None
    return found


def report(compiled, sent, found):
    line = {"kernel": compiled.binary.name, "direct": bool(compiled.prefix), "sent": sent, "received": found}
    print(json.dumps(line))


def report_launches(library, problems):
    launcher = launch.launcher

    def reporting(*key):
        def run(programs, *arguments):
            compiled = launcher(*key)
            sent, widths = expected(compiled, programs, arguments)
            report(compiled, sent, *received(library, lambda: compiled(programs, *arguments), [widths]))

        return run

    with mock.patch.object(launch, "launcher", reporting):
        for edge in problems:
            edge.compute(TritonBackend(), *edge.inputs())


def report_replays(library, problems):
    """A tape must send what the call itself does, but for where it puts its results and temporaries."""
    backend = Checked([FirstUse(TritonBackend(), CPU)], None)
    for edge in problems:
        inputs = edge.inputs()
        with dry_run(CPU) as asked:
            edge.compute(TritonBackend(), *inputs)
        plain = [(launch.launcher(each.build, CPU, each.arguments), *each[1:]) for each in asked]
        repeated = backend.repeated(lambda inputs, edge=edge: edge.compute(backend, *inputs))
        with mock.patch.object(trial, "run"), mock.patch.object(plan_trial, "run"):  # nothing is computed
            for _ in range(2):
                repeated(inputs)
        sent, widths = zip(*(expected(*each) for each in plain), strict=True)
        with mock.patch.object(launch, "launcher", None):
            found = received(library, functools.partial(repeated, inputs), widths)
        given = set(packed(inputs))
        for (compiled, _, arguments), *both in zip(plain, sent, found, strict=True):
            made = set(packed(tensors_of(arguments))) - given
            kept = [i for i, value in enumerate(both[0]) if value not in made]
            report(compiled, *([values[i] for i in kept] for values in both))


def tiny(operator, *shapes):
    """`shapes` are those of the upstream gradient and of the inputs."""

    def compute(backend, *tensors):
        return run_plan(backend, *plan_trial.ROUTES[operator], *tensors)

    return edges.Edge(operator, lambda: [torch.zeros(shape) for shape in shapes], compute, None, 0)


def definite(operator, d):
    def compute(backend, a):
        plan = plan_trial.plan_for(backend, operator, specs_of([a, a]))
        return plan.forward([a, a], a, a), plan.backward(a, [a, a], a, [a, a])

    return edges.Edge(operator, lambda: [torch.zeros(5, d, d)], compute, None, 0)


def main(change=None):
    library = driver.install()
    if change is not None:
        CHANGES[change]()
    problems = [edges.loss(256, 256, 128, "feature"), edges.loss(256, 256, 4096, "kernel")]
    problems += [tiny("inv_sqrtm", (5, 3, 3), (5, 3, 3)), tiny("covariance_distance", (5,), *[(5, 3, 3)] * 2)]
    TritonBackend.can_look = lambda *_: False
    for check in (report_launches, report_replays):
        check(library, problems if change is None else [edges.loss(64, 64, 256, "kernel")])
    if change is None:  # these are never replayed
        report_launches(library, [definite("transport_map", d) for d in (3, 4)])


if __name__ == "__main__":
    main(*sys.argv[1:])
