"""The package list and the optional C++ kernels. The build needs no torch."""

import platform
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# The same sources are built once per instruction set; bures_ops/backends/cpp.py picks at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    # This is x86-64-v2. Without its 64-bit comparisons, GCC 12 crashes on the masks of lanes.
    INSTRUCTION_SETS["portable"] = ["-msse4.2"]
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]

# Python's own flags may include -fwrapv, which hinders the loop optimiser.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fno-wrapv",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",
]
BUILD_ERRORS = (CCompilerError, ExecError, PlatformError, OSError)
# One build serves every Python from 3.10 on, except the free-threaded ones, which have no limited API.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")
# On Linux torch's OpenMP runtime is GCC's. A second one, such as Clang's, would fight it for the cores.
GCC_OPENMP = """#include <omp.h>
#if defined(__clang__) || !defined(__GNUC__)
#error only GCC links to the OpenMP runtime of torch, so the kernels will run on one thread
#endif
"""


def kernels(name: str, flags: list[str]) -> Extension:
    api: list[tuple[str, str | None]] = [("Py_LIMITED_API", "0x030A0000")] if LIMITED_API else []
    return Extension(
        f"bures_ops._cpu_{name}",
        ["csrc/cpu/module.cpp"],
        depends=sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.h")),
        define_macros=[*api, ("BURES_MODULE_INIT", f"PyInit__cpu_{name}")],
        extra_compile_args=FLAGS + flags,
        py_limited_api=LIMITED_API,
        optional=True,
    )


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if self.compiler.compiler_type == "msvc":
            self.warn("the C++ kernels need GCC or Clang, not MSVC; the torch backend works without them")
            return
        # On macOS a second OpenMP runtime beside torch's own aborts the process.
        threads = ["-fopenmp"] if sys.platform == "linux" and self.has_gcc_openmp() else []
        self.parallel = None  # the builds share one object file
        for extension in self.extensions:
            extension.extra_compile_args += threads
            extension.extra_link_args += threads
            try:
                self.build_extension(extension)
            except BUILD_ERRORS as error:
                self.warn(f"{extension.name} was not built ({error}); the torch backend works without it")

    def has_gcc_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(GCC_OPENMP)
            try:
                self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=["-fopenmp"])
            except BUILD_ERRORS:
                return False
        return True


setup(
    packages=find_packages(include=["bures_ops*", "gan*"]),
    package_data={"bures_ops": ["py.typed", "cuda/*.cu", "cuda/*.cuh"]},
    ext_modules=[kernels(name, flags) for name, flags in INSTRUCTION_SETS.items()],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED_API else {},
)
