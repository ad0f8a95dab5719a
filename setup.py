"""The package list and the optional C++ kernels. The build needs no torch."""

import platform
import sys

from setuptools import Extension, find_packages, setup

# The same sources are built once per instruction set; bures_ops.backends.native picks at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]

setup(
    packages=[*find_packages(include=["bures_ops*", "gan*"]), "bures_ops.kernels"],
    package_dir={"bures_ops.kernels": "kernels"},
    package_data={"bures_ops": ["py.typed"]},
)
