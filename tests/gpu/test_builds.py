"""Every kernel compiles, with no GPU, for six kinds of card and within their limits."""

import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from bench.host import driver
from bures_ops.kernels.common import compiler, tuning

from .ahead_of_time import CARDS, variants, wanted

ROOT = Path(__file__).parents[2]
PRODUCTS = {"cross", "kernel_products", "polar_on_chip", "symmetric_step", "strip_step"}
WIDE_PRODUCTS = {"covariance", "matmul", "transport", "feature_products"}
TINY = {"tiny_inverse_root", "tiny_distance", "tiny_distance_gradient"}
MAPS = {"tiny_transport", "tiny_transport_gradient", "stack_operators"}


def json_lines(*arguments, cwd=ROOT, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    } | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@functools.cache
def triton_builds(architecture):
    return json_lines("-m", "tests.gpu.ahead_of_time", str(architecture))


def test_the_sweep_reaches_every_configuration():
    settings = [value for value in vars(tuning).values() if isinstance(value, tuning.Config)]
    settings += [*tuning._ON_CHIP.values(), *tuning._STEP_IN_STRIPS.values()]
    assert {variant.config for card in (CARDS[89], CARDS[90]) for variant in variants(card)} == set(settings)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_triton_kernels_fit_the_card(architecture):
    builds, card = triton_builds(architecture), CARDS[architecture]
    assert len(builds) == len(wanted(card))
    assert [build for build in builds if build["shared"] > card.shared] == []
    # Only MMA v5 takes tensor memory, and it has given wrong results for products that are chained in a loop.
    assert [build for build in builds if build["tensor_memory"]] == []
    # The assembler can reuse the registers of a WGMMA that is still in flight (Triton issue 9433).
    assert [b for b in builds if b["groups_in_flight"] != [0] * ("HGMMA" in b["instructions"])] == []
    assert [b for b in builds if b["kernel"] == "stack_operators" and b["spills_in_products"] > 0.03] == []
    assert [b for b in builds if b["kernel"] in ("covariance", "transport") and b["spilled"]] == []
    # Shared memory beyond a flag for each warp would mean that threads exchange their matrices' entries.
    assert [b for b in builds if b["kernel"].startswith("tiny") and b["shared"] > 16] == []
    if architecture == 90:  # here, so that one worker of a parallel run builds them once
        check_hot_kernels([build for build in builds if build["hot"]])


@pytest.mark.parametrize(("architecture", "is_off"), [(90, False), (100, True), (103, True)])
def test_mma_v5_is_off(monkeypatch, architecture, is_off):
    monkeypatch.delenv("DISABLE_MMA_V5", raising=False)
    monkeypatch.setattr(compiler.triton, "compile", lambda *_, **__: os.environ.get("DISABLE_MMA_V5") == "1")
    assert compiler.build(None, {}, compiler.GPUTarget("cuda", architecture, 32)) == is_off
    assert "DISABLE_MMA_V5" not in os.environ


def check_hot_kernels(builds):
    """Those that float32 input of the paper's shapes runs."""
    assert {build["kernel"] for build in builds} >= PRODUCTS | WIDE_PRODUCTS
    for build in builds:
        assert build["spilled"] == 0, build
        if build["kernel"] in PRODUCTS | {"covariance"}:
            assert build["wide_work_per_element"] == (build["kernel"] == "covariance"), build
        if build["kernel"] in PRODUCTS | WIDE_PRODUCTS:
            assert ("HGMMA" if build["kernel"] in PRODUCTS else "DMMA") in build["instructions"], build


@pytest.mark.slow
def test_the_driver_gets_each_argument_as_the_kernel_declares_it(tmp_path):
    launches = json_lines("-m", "tests.gpu.mock_driver", **driver.build(tmp_path))
    assert {launch["kernel"].lstrip("_") for launch in launches} >= PRODUCTS | WIDE_PRODUCTS | TINY | MAPS
    for launch in launches:
        assert launch["direct"]
        assert launch["received"] == launch["sent"], launch["kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["swapped", "shorter", "deeper"])
def test_a_changed_private_launcher_costs_only_the_short_cut(tmp_path, change):
    launches = json_lines("-m", "tests.gpu.mock_driver", change, **driver.build(tmp_path))
    assert {launch["direct"] for launch in launches} == {False}
    assert [launch["received"] for launch in launches] == [launch["sent"] for launch in launches]


@pytest.mark.parametrize(("moved_to", "used"), [("inductor/triton/0", ".triton/cache"), ("mine", "mine")])
def test_builds_go_to_the_users_cache_and_never_to_inductors(tmp_path, monkeypatch, moved_to, used):
    seen = []

    def build(*_):
        seen.append(compiler.triton.knobs.cache.dir)
        raise NotImplementedError

    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    assert triton_cache_dir(0) == str(tmp_path / "inductor/triton/0")  # where Inductor points it
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / moved_to))
    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(compiler.triton.runtime, "driver", mock.Mock())
    with pytest.raises(NotImplementedError):
        compiler.load(None, {}, ())
    assert seen == [str(tmp_path / used)]
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / moved_to)


def check_cuda_builds(builds):
    assert {build["kernel"] for build in builds} == {
        path.stem for path in (ROOT / "bures_ops/cuda").glob("*.cu")
    }
    for build in builds:
        assert (build["spilled"], build["warnings"]) == (0, 0), build
        assert build["shared"] <= 48 * 1024, build
        assert build["registers"] * build["threads"] <= 65_536, build


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_cuda_sources_compile_with_nvrtc(architecture):
    pytest.importorskip("cupy")
    check_cuda_builds(json_lines("-m", "tests.gpu.nvrtc", str(architecture)))


@pytest.mark.slow
def test_cuda_sources_compile_from_the_wheel(tmp_path):
    pytest.importorskip("cupy")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "data", "runs", "*.so")
    )
    # The C++ kernels are beside the point here, and a build without a compiler skips them.
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, env=no_compiler, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    builds = json_lines(ROOT / "tests/gpu/nvrtc.py", "90", cwd=tmp_path, PYTHONPATH=path)
    assert {build["sources"] for build in builds} == {str(site / "bures_ops/cuda")}
    check_cuda_builds(builds)
