"""Every kernel compiles, with no GPU, for four generations of card and within their limits."""

import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from bures_ops.kernels.common import tuning

from .ahead_of_time import CARDS, variants

ROOT = Path(__file__).parents[2]
PRODUCTS = {"cross", "kernel_products", "polar_on_chip", "symmetric_step", "update"}
WIDE_PRODUCTS = {"covariance", "matmul", "transport", "feature_products"}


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
    assert {variant.config for variant in variants(tuning.H100)} == {*settings, *tuning._ON_CHIP.values()}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_triton_kernels_fit_the_card(architecture):
    builds, card = triton_builds(architecture), CARDS[architecture]
    assert len(builds) == len(variants(card))
    assert [build for build in builds if build["shared"] > card.shared] == []
    if architecture == 90:  # here, so that one worker of a parallel run builds them once
        check_hot_kernels([build for build in builds if build["hot"]])


def check_hot_kernels(builds):
    """Those that float32 input of the paper's shapes runs."""
    assert {build["kernel"] for build in builds} >= PRODUCTS | WIDE_PRODUCTS
    for build in builds:
        assert build["spilled"] == 0, build
        if build["kernel"] in PRODUCTS | WIDE_PRODUCTS:
            assert ("HGMMA" if build["kernel"] in PRODUCTS else "DMMA") in build["instructions"], build


@pytest.mark.slow
def test_the_driver_gets_each_argument_as_the_kernel_declares_it(tmp_path):
    launches = json_lines("-m", "tests.gpu.mock_driver", str(tmp_path), LD_LIBRARY_PATH=str(tmp_path))
    assert {launch["kernel"] for launch in launches} >= {f"_{name}" for name in WIDE_PRODUCTS} | {"update"}
    for launch in launches:
        assert launch["received"] == launch["sent"], launch["kernel"]


def check_cuda_builds(builds):
    assert {build["kernel"] for build in builds} == {path.stem for path in (ROOT / "csrc/cuda").glob("*.cu")}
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
