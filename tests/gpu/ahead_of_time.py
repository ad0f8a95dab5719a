"""Builds, with no GPU, every binary that the launchers can ask for, and reports what each needs.

`python -m tests.gpu.ahead_of_time 90` prints one JSON line per binary; with `90 2 8` it builds only
share 2 of 8. TRITON_INTERPRET must not be set.
"""

import contextlib
import functools
import inspect
import itertools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.cases import PAPER_SHAPES
from bures_ops.backends.schedule import polar_schedule
from bures_ops.backends.triton import TritonBackend
from bures_ops.kernels.common import compiler, launch, tuning
from bures_ops.linalg import covariance, roots
from bures_ops.linalg.route import specs_of
from bures_ops.linalg.shortcut import Shortcut
from bures_ops.selection import plan_trial
from bures_ops.selection.solvers import quicker_expression

from ..subject import run_route, task_of
from .edges import route_of

CARDS = {
    card.architecture: card
    for card in (
        tuning.Card(shared=166_912, multiprocessors=108, architecture=80),
        tuning.Card(shared=101_376, multiprocessors=84, architecture=86),
        tuning.Card(shared=101_376, multiprocessors=128, architecture=89),
        tuning.H100,
        tuning.Card(shared=232_448, multiprocessors=148, architecture=100),
        tuning.Card(shared=101_376, multiprocessors=170, architecture=120),
    )
}
# One size in each range that `tuning` tells apart, and multiples of 4 beside others.
SIZES = (3, 32, 50, 128, 200, 1024)
PLAN_SIZES = (*tuning.THREAD_SIZES, 4, 17, 33)
DTYPES = (torch.float32, torch.float64)
INSTRUCTIONS = ("HGMMA", "HMMA", "DMMA", "LDGSTS", "STL", "LDL")


def run_distance(backend, n, d, expression, dtype, measures=False):
    """On tensors without data: the launchers choose by shape alone."""
    x = torch.empty(n, d, dtype=dtype, device="meta")
    route, options = route_of(expression, dtype, measures)
    run_route(route, backend, options, x.new_empty(()), x, x)


def run_every_operator(backend):
    for dtype in DTYPES:
        for problem in itertools.product(SIZES, SIZES, ("kernel", "feature"), [dtype], (False, True)):
            run_distance(backend, *problem)
        backend.polar(torch.empty(100, 300, dtype=dtype, device="meta"), polar_schedule(dtype, 100))
        for d in SIZES:
            a = torch.empty(d, d, dtype=dtype, device="meta")
            run_route(
                covariance.COVARIANCES, backend, covariance.Options("auto", True), a.new_empty(()), a, a
            )
            for route in (roots.ROOT, roots.INVERSE_ROOT):
                run_route(route, backend, roots.Options("auto", None), a, a)


def run_plan(backend, route, options, upstream, *inputs):
    task = task_of(route, backend, options._replace(keeps=False), *inputs)._replace(kernel="threads")
    return Shortcut(route).planned(task, specs_of(inputs)).with_gradients(task, upstream, *inputs)


def run_every_plan(backend):
    for dtype, d, operator in itertools.product(DTYPES, PLAN_SIZES, plan_trial.ROUTES):
        a = torch.empty(d, d, dtype=dtype, device="meta")
        inputs = [a] * len(plan_trial.ROUTES[operator][0].inputs)
        result = a.new_empty(()) if operator == "covariance_distance" else a
        plan = plan_trial.plan_for(backend, operator, specs_of(inputs))
        plan.forward(inputs, result, a)
        plan.backward(result, inputs, a, inputs)


def run_everything(backend):
    run_every_operator(backend)
    run_every_plan(backend)


def run_the_papers_shapes(backend):
    for case in PAPER_SHAPES:
        n, d = case.rows, case.features
        run_distance(backend, n, d, quicker_expression(n, n, d, 1), torch.float32)
    run_distance(backend, 1024, 128, "feature", torch.float32)  # the narrowest features, in a larger batch


@contextlib.contextmanager
def recording(card):
    """Launches nothing. Yields each variant that is asked for, with the arguments it first came with."""
    asked = {}

    def record(variant, device, arguments):
        asked.setdefault(variant, arguments)
        return lambda *_: None

    with mock.patch.object(launch, "launcher", record), mock.patch.object(tuning, "card", return_value=card):
        yield asked


@functools.cache
def variants(card, run=run_everything):
    with recording(card) as asked:
        run(TritonBackend())
    if run is not run_the_papers_shapes:  # and what an input off a 16-byte boundary would get
        for variant, arguments in list(asked.items()):
            if variant.config in tuning.VECTORISED and "ALIGN" in dict(variant.constants):
                asked.setdefault(variant._replace(constants=(("ALIGN", 1),)), arguments)
    return asked


def build(variant, arguments, architecture):
    target = GPUTarget("cuda", architecture, 32)
    binary = compiler.build(variant.source(arguments), variant.options(), target)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        flags = ["-res-usage", "-sass"] if architecture == 90 else ["-res-usage"]
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {
        "kernel": variant.kernel.__name__.lstrip("_"),
        "dtype": str(variant.dtypes[0]).removeprefix("torch."),
        "constants": {name: value for name, value in variant.all_constants().items() if name != "STEPS"},
        "shared": binary.metadata.shared,
        "tensor_memory": getattr(binary.metadata, "tmem_size", None) or 0,
        "registers": int(re.search(r"REG:(\d+)", dump)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", dump)[1]),
        "wide_work_per_element": wide_work_per_element(binary.asm["ttir"]),
        "instructions": [name for name in INSTRUCTIONS if re.search(rf"\b{name}\b", dump)],
        "groups_in_flight": sorted({int(n, 16) for n in re.findall(r"WARPGROUP.DEPBAR[^;]*, (0x\w+)", dump)}),
        "spills_in_products": spills_in_products(dump),
    }


def spills_in_products(dump):
    """The largest share of spill instructions in an innermost loop that multiplies on tensor cores."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", dump)}
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.* 0x(\w+)", text))]
    bodies = {(to, at): " ".join(code[i] for i in range(to, at, 16)) for to, at in jumps if to < at}
    loops = [loop for loop, body in bodies.items() if "MMA" in body]
    innermost = [(to, at) for to, at in loops if not any(to <= start and end < at for start, end in loops)]
    shares = [len(re.findall("STL|LDL", bodies[to, at])) * 16 / (at - to) for to, at in innermost]
    return round(max(shares, default=0), 3)


def wide_work_per_element(code):
    """Whether Triton's intermediate code has a float64 tile, or computes in float64 in a loop of products."""
    loops = re.findall(r"^( +)[^\n]*scf\.for[^\n]*\n((?:\1 [^\n]*\n)+)", code, re.MULTILINE)
    products = "".join(body for _, body in loops if "tt.dot" in body)
    return bool(re.search(r"<\d+x\d+xf64>", code) or re.search(r"(arith|math)\.(?!bitcast).*f64", products))


def wanted(card):
    """sm_90 builds everything. The other cards build the kernels that multiply on tensor cores.

    Only those differ between cards, or come near a limit. sm_86 is compiled like sm_89, so it repeats only
    the main kernels. The stacks' kernel is slow to build, and differs by dtype only in its loads and stores.
    """
    asked = variants(card, run_the_papers_shapes if card.architecture == 86 else run_everything)
    if card.architecture == 90:
        return asked
    repeats = [v for v in asked if v.kernel.__name__ == "_stack_operators" and v.dtypes[0] == torch.float32]
    return {v: arguments for v, arguments in asked.items() if multiplies(v.kernel) and v not in repeats}


@functools.cache
def multiplies(kernel):
    """Whether its source, or that of a function which it calls, has a `tl.dot`."""
    called = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
    return "tl.dot(" in inspect.getsource(kernel.fn) or any(
        multiplies(f) for f in called if hasattr(f, "fn") and f is not kernel
    )


def main(architecture, share=0, shares=1):
    card = CARDS.get(architecture, tuning.H100._replace(architecture=architecture))
    for variant, arguments in list(wanted(card).items())[share::shares]:
        hot = variant in variants(card, run_the_papers_shapes)
        print(json.dumps(build(variant, arguments, architecture) | {"hot": hot}), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
