"""Builds the native modules with CMake: with CUDA where nvcc exists, else for the CPU alone.

S4EXT_CUDA=0 skips CUDA, and S4EXT_CUDA=1 insists on it. CUDAARCHS chooses the architectures.
S4EXT_BUILD_DIR keeps the objects, so that a later build compiles only what has changed.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# An environment that was never activated still has its own cmake and ninja.
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def find_nvcc() -> str | None:
    wanted = os.environ.get("S4EXT_CUDA")
    if wanted == "0":
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("nvcc", path=toolkit)
    if wanted == "1" and nvcc is None:
        sys.exit("S4EXT_CUDA=1, but there is no nvcc on PATH or under CUDA_HOME")
    return nvcc


def torch_folder() -> Path:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("building s4ext needs torch 2.10 or newer: install it first")
    return Path(spec.origin).parent


def kept_folder(definitions: list[str]) -> Path | None:
    """One for each set of settings, since CMake reads some only when a folder is new."""
    if not (root := os.environ.get("S4EXT_BUILD_DIR")):
        return None
    variables = [os.environ.get(name) for name in ("CXX", "CXXFLAGS", "CUDAARCHS", "CUDAFLAGS")]
    settings = repr([str(ROOT), definitions, variables])
    return Path(root, hashlib.sha256(settings.encode()).hexdigest()[:12])


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The operators use no Python API, so their file needs no interpreter tag.
        if fullname.endswith("_kernels"):
            return str(Path(*fullname.split("."))) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        nvcc = find_nvcc()
        print(f"s4ext: building with CUDA ({nvcc})" if nvcc else "s4ext: building for the CPU only")
        output = Path(self.get_ext_fullpath("s4ext._kernels")).resolve().parent
        options = {
            "S4EXT_TORCH_DIR": torch_folder(),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYBIND11_FINDPYTHON": "ON",
            **({"CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        kept = kept_folder(definitions)
        folder = str((kept or Path(self.build_temp)).resolve())
        definitions += [f"-DS4EXT_OUTPUT_DIR={output}", *([] if kept else ["--fresh"])]
        # A module that another folder linked would pass for up to date.
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        environment = {**os.environ, "PATH": SEARCH_PATH}
        for arguments in (
            ["-S", str(ROOT), "-B", folder, "-G", "Ninja", *definitions],
            ["--build", folder],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)


setup(
    ext_modules=[Extension("s4ext._space", []), Extension("s4ext._kernels", [])],
    cmdclass={"build_ext": CMakeBuild},
)
