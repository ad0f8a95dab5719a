import importlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from bures_ops.backends.cpp import instruction_sets
from bures_ops.backends.cpp_plans import CppPlan
from bures_ops.backends.library_2x2 import ClosedForm
from bures_ops.backends.library_maps import Maps
from bures_ops.backends.library_plans import LibraryPlan
from bures_ops.linalg.route import Route
from bures_ops.selection.solvers import SOLVERS
from bures_ops.selection.table import TABLE, load, refusal

from .subject import EIGENSOLVERS, KERNELS, Subject, forget_decisions, steer


def _names(variable, default=()):
    return [name for name in os.environ.get(variable, "").split(",") if name] or list(default)


CHOSEN = _names("BURES_TEST_BACKENDS", TABLE)
REQUIRED = _names("BURES_REQUIRE_BACKENDS")

# A bare name is the configuration that ships. "avx2" and "portable" force an instruction set. "careful" does
# without shortcuts, "iterated" and "spectral" force a route, and "blind" is what a GPU must do, which cannot
# look at a value without waiting for it.
EVERYWHERE = ["torch", "torch-blind", "cpp", "cpp-careful", "cpp-avx2", "cpp-portable", "triton", "cupy"]
if torch.cuda.is_available():
    EVERYWHERE.append("torch-cuda")


def _params(variants):
    return [variant for variant in variants if variant.partition("-")[0] in CHOSEN]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Another instruction set is the same source, and without a card cupy is triton but for three kernels.

    So the general fixtures give those only to tests marked `each_build`. Triton's interpreter is slow.
    """
    has_card, kept = torch.cuda.is_available(), []
    repeats = {"cpp-avx2", "cpp-portable"} | (set() if has_card else {"cupy"})
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        variant = given.get("backend", given.get("matrix_backend"))
        if variant in repeats and not item.get_closest_marker("each_build"):
            continue
        if not has_card and (variant == "triton" or any(str(v).startswith("cupy") for v in given.values())):
            item.add_marker(pytest.mark.slow)
        kept.append(item)
    items[:] = kept


def _subject(variant, monkeypatch):
    name, _, option = variant.partition("-")
    on_gpu = torch.cuda.is_available() and (name in ("triton", "cupy") or option == "cuda")
    device = torch.device("cuda" if on_gpu else "cpu")
    backend = load(name)
    reason = refusal(name, device)
    if reason is not None:
        (pytest.fail if name in REQUIRED else pytest.skip)(f"{name}: {reason}")
    if option == "spectral":
        steer(monkeypatch, without=KERNELS, always=EIGENSOLVERS)
    elif option in ("careful", "iterated", "blind"):
        steer(monkeypatch, without=EIGENSOLVERS + KERNELS * (option != "blind"))
    if option == "iterated":
        monkeypatch.setattr(backend, "most_iterated", sys.maxsize)
    if option == "blind":
        monkeypatch.setattr(backend, "can_look", lambda _: False)
    if option in ("avx2", "portable"):
        if option not in instruction_sets():
            pytest.skip(f"this processor has no {option}")
        monkeypatch.setattr(backend, "native", importlib.import_module(f"bures_ops._cpu_{option}"))
    return Subject(name, device)


@pytest.fixture(params=_params(EVERYWHERE))
def backend(request, monkeypatch):
    return _subject(request.param, monkeypatch)


@pytest.fixture(params=_params([*EVERYWHERE, "cpp-spectral", "torch-iterated"]))
def matrix_backend(request, monkeypatch):
    """For matrix inputs, which have a second route on a CPU."""
    return _subject(request.param, monkeypatch)


@pytest.fixture(params=_params(["cpp", "cpp-avx2", "cpp-portable"]))
def cpp(request, monkeypatch):
    return _subject(request.param, monkeypatch)


@pytest.fixture(params=_params(["cpp", "torch"]))
def shipped(request, monkeypatch):
    """The backends that change their route with the size, as users get them."""
    return _subject(request.param, monkeypatch)


@pytest.fixture(params=_params(["triton", "cupy"]))
def gpu(request, monkeypatch):
    return _subject(request.param, monkeypatch)


@pytest.fixture(params=_params(["triton-blind", "cupy-blind"]))
def blind(request, monkeypatch):
    """The GPU kernels, launched as on a card."""
    return _subject(request.param, monkeypatch)


@pytest.fixture
def solvers_run(monkeypatch):
    """The name of each solver that a problem is offered to, in order. A kernel's backward pass counts too."""
    seen = []

    def noting(name, run):
        return lambda *given: seen.append(name(*given) if callable(name) else name) or run(*given)

    def kernel(plan, *_):
        return "lanes" if plan.kernel.startswith("tiny") else "native"

    monkeypatch.setattr(CppPlan, "forward", noting(kernel, CppPlan.forward))
    for plan, method in ((LibraryPlan, "forward"), (ClosedForm, "forward"), (Maps, "forward")):
        monkeypatch.setattr(plan, method, noting("library", getattr(plan, method)))
    for operator, solvers in SOLVERS.items():
        noted = [s._replace(run=noting(s.name, s.run)) if callable(s.run) else s for s in solvers]
        monkeypatch.setitem(SOLVERS, operator, noted)
        for solver in (s for s in solvers if isinstance(s.run, Route)):
            monkeypatch.setattr(type(solver.run), "forward", noting(solver.name, type(solver.run).forward))
    forget_decisions()
    return seen


@pytest.fixture(autouse=True)
def _fresh_decisions():
    """Tests change the tables that routes and plans are made from."""
    forget_decisions()


@pytest.fixture(scope="session", autouse=True)
def _stand_ins_for_a_gpu():
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return
    for module in ("interpreter", "emulation"):
        importlib.import_module(f"tests.gpu.{module}").install()


@pytest.fixture(scope="session", autouse=True)
def _empty_inductor_cache(tmp_path_factory):
    """Inductor reuses code made for another CPU's vector width, which then writes past its buffers."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("BURES_TEST_DATA"):
        pytest.skip("BURES_TEST_DATA is not set")
    return Path(os.environ["BURES_TEST_DATA"])
