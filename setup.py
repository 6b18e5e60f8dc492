"""Builds the optional CUDA extension. Everything else is declared in pyproject.toml.

A machine that cannot compile CUDA gets the package without the extension, unless FUSEDFORMER_REQUIRE_EXTENSION=1.
On a machine that can, an error in csrc/ fails the build.
"""

import importlib.metadata
import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

ARCHITECTURES = ("80", "86", "89", "90", "100", "120")
PTX = "90"  # the driver compiles this for any later GPU that is not listed

# What csrc/ needs of a toolchain, and none of its code.
PROBE = """
#include <Python.h>
#include <cuda_bf16.h>
#include <numbers>
__global__ void probe(__nv_bfloat16* out) { *out = []<class T>(T x) { return x; }(std::numbers::pi_v<float>); }
"""


def find_nvcc() -> list[str] | None:
    """The command for the nvcc among the build requirements or, failing that, for the machine's own."""
    try:
        root = Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
        command = [str(root / "bin/nvcc"), f"-L{root / 'lib'}"]
    except importlib.metadata.PackageNotFoundError:
        home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        found = shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
        if found is None:
            return None
        command = [found]
    return [*command, "-std=c++20", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{sysconfig.get_path('include')}"]


def toolchain_problem(nvcc: list[str] | None, folder: Path) -> str | None:
    if sys.platform != "linux":
        return "it builds only on Linux"
    if nvcc is None:
        return "nvcc was not found"
    for package in ("ninja", "pybind11"):
        if importlib.util.find_spec(package) is None:
            return f"the build requirement {package} is not installed"
    (folder / "probe.cu").write_text(PROBE)
    command = [*nvcc, f"-arch=sm_{PTX}", "-shared", "probe.cu", "-o", "probe.so"]
    probe = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return f"nvcc needs g++ 10 or later and Python's headers, and said:\n{probe.stdout}" if probe.returncode else None


def compile_extension(nvcc: list[str], sources: list[str], folder: Path, library: Path) -> None:
    import ninja
    import pybind11

    def ask(option: str) -> str:
        return subprocess.check_output([nvcc[0], option], text=True)

    known = ask("--list-gpu-code").split()  # a toolkit before 12.8 lacks the newest
    architectures = [number for number in ARCHITECTURES if f"sm_{number}" in known]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    targets.append(f"-gencode=arch=compute_{PTX},code=compute_{PTX}")
    release = re.findall(r"release ([\d.]+)", ask("--version"))[0]
    summary = f"with CUDA {release} for {' '.join(f'sm_{number}' for number in architectures)} and PTX"
    flags = [*targets, f"-I{pybind11.get_include()}", f'-DFUSEDFORMER_BUILD="{summary}"']
    # The CUDA runtime is linked statically and hidden, so that it cannot clash with the one that torch loads.
    link_flags = [*targets, "-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL,--strip-all"]

    with open(folder / "build.ninja", "w") as file:
        plan = ninja.Writer(file)
        plan.variable("nvcc", ninja.escape(shlex.join(nvcc)))
        plan.rule("compile", f"$nvcc {ninja.escape(shlex.join(flags))} -MD -MF $out.d -c $in -o $out", depfile="$out.d")
        plan.rule("link", f"$nvcc {shlex.join(link_flags)} $in -o $out")
        objects = [plan.build(f"{Path(source).stem}.o", "compile", os.path.abspath(source))[0] for source in sources]
        plan.build(library.name, "link", objects)
    subprocess.run([os.path.join(ninja.BIN_DIR, "ninja")], cwd=folder, check=True)
    library.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / library.name, library)


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        (extension,) = self.extensions
        library = Path(self.get_ext_fullpath(extension.name))
        library.unlink(missing_ok=True)  # an earlier build's must not be packed
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        nvcc = find_nvcc()
        problem = toolchain_problem(nvcc, folder)
        if nvcc and not problem:
            compile_extension(nvcc, extension.sources, folder, library)
        elif os.environ.get("FUSEDFORMER_REQUIRE_EXTENSION") == "1":
            raise PlatformError(f"the CUDA extension is required, but {problem}")
        else:
            logging.warning(f"Installing without the CUDA extension, because {problem}")
            self.extensions = []


SOURCES = sorted(str(path) for path in Path("csrc").iterdir() if path.suffix in (".cu", ".cpp"))
setup(ext_modules=[Extension("fusedformer.kernels._cuda", SOURCES)], cmdclass={"build_ext": BuildWithNinja})
