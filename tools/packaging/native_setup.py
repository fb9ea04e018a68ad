"""Builds, for setuptools, the extension that a package's native.bzl describes.

The root's setup.py imports this file, and a native package's setup.py is a link to it.
"""

import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Bazel has built the extension, and wants only the wheel.
PREBUILT = bool(os.environ.get("ATTNFUSE_PREBUILT"))

# The folders that a CUDA extension includes, in NVIDIA's wheels.
CUDA_INCLUDES = {
    "nvidia-cuda-cccl": "nvidia/cu13/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
    "nvidia-cuda-nvrtc": "nvidia/cu13/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cudnn-cu13": "nvidia/cudnn/include",
    "nvidia-cudnn-frontend": "include",
}


def find_compiler() -> list[str]:
    """Exits with one line that says what to do, if this machine can't build an extension."""
    if platform.system() == "Windows":
        sys.exit("Install attnfuse inside WSL (run `wsl --install`): it does not build on Windows.")
    chosen = os.environ.get("CXX")
    candidates = [shlex.split(chosen)] if chosen else [["g++"], ["clang++"]]
    compiler = next(filter(runs, candidates), None)
    if compiler is None and chosen:
        sys.exit(f"Set CXX to a g++ or clang++ that is installed, or unset it: {chosen!r} fails.")
    if compiler is None:
        is_mac = platform.system() == "Darwin"
        command = "xcode-select --install" if is_mac else "apt install g++"
        sys.exit(f"Install g++ or clang++, as with `{command}`: attnfuse needs a C++20 compiler.")
    if not Path(headers := sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(
            f"Install Python's headers, as with `apt install python3-dev`: {headers} has none."
        )
    return compiler


def runs(compiler: list[str]) -> bool:
    """To be on PATH is not enough: without Xcode's tools, macOS has stubs there."""
    try:
        return subprocess.run([*compiler, "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def link_flags(command: str) -> list[str]:
    """The options in Python's command for linking an extension, such as `gcc -shared`.

    Paths would tie a wheel to this machine, and the objects are for one architecture only.
    """
    options = re.split(r"\s+(?=-)", command)[1:]
    kept = [x for x in options if not re.search(r"/|rpath|^-arch|^-Xlinker", x)]
    return shlex.split(" ".join(kept))


def in_wheel(distribution: str, path: str) -> str:
    try:
        return str(metadata.distribution(distribution).locate_file(path))
    except metadata.PackageNotFoundError:
        raise CompileError(f"the CUDA extension needs {distribution} to be installed") from None


class NativeExtension(Extension):
    def __init__(self, package: Path) -> None:
        description = runpy.run_path(str(package / "native.bzl"))
        self.objects: list[tuple[str, Path, list[str]]] = [
            (name, package / source, flags)
            for name, source, flags in description["objects"](platform.machine())
        ]
        self.uses_cuda = any(source.suffix == ".cu" for _, source, _ in self.objects)
        pyproject = tomllib.loads((package / "pyproject.toml").read_text())
        self.requirements: list[str] = pyproject["build-system"]["requires"]
        # The licences of the outside code that is compiled into it, besides ours.
        self.licenses: list[str] = pyproject["project"]["license"].split(" AND ")
        self.notices = package / "THIRD_PARTY_NOTICES"
        inputs = [package / "native.bzl", *sorted(package.glob("csrc/**/*.*"))]
        super().__init__(description["MODULE"], sources=[], depends=[str(path) for path in inputs])


class BuildNative(build_ext):
    """Calls the compiler as Bazel does. Python's own flags, such as -fwrapv, would slow kernels."""

    def build_extension(self, ext: NativeExtension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        if PREBUILT:
            self.copy_file(f"src/{self.get_ext_filename(ext.name)}", str(output))
        else:
            self.compile_and_link(ext, output)

    def compile_and_link(self, ext: NativeExtension, output: Path) -> None:
        import pybind11

        cxx = find_compiler()
        host_flags = ["-fPIC", "-fvisibility=hidden"]
        compilers = {".cc": [*cxx, *host_flags]}
        includes = [pybind11.get_include(), sysconfig.get_path("include")]
        archives = []
        if ext.uses_cuda:
            nvcc = in_wheel("nvidia-cuda-nvcc", "nvidia/cu13/bin/nvcc")
            compilers[".cu"] = [nvcc, "-ccbin", cxx[-1], f"-Xcompiler={','.join(host_flags)}"]
            includes += [in_wheel(*place) for place in CUDA_INCLUDES.items()]
            archives.append(in_wheel("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart_static.a"))
        common = [word for path in dict.fromkeys(includes) for word in ("-isystem", path)]
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)

        def compile_object(name: str, source: Path, flags: list[str]) -> str:
            target = str(folder / f"{name}.o")
            self.spawn(
                [*compilers[source.suffix], *common, *flags, "-c", str(source), "-o", target]
            )
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(compile_object, *spec) for spec in ext.objects]
        objects = [job.result() for job in jobs]
        flags = link_flags(sysconfig.get_config_var("LDSHARED"))
        self.spawn([*cxx, *flags, *objects, *archives, "-o", str(output)])


def setup_with_extensions(extensions: list[NativeExtension], **arguments: Any) -> None:
    if not PREBUILT:
        find_compiler()  # before setuptools prints anything, so that its advice comes first
    # setuptools never empties its own build/, so a deleted module would ship from there.
    with tempfile.TemporaryDirectory() as build:
        setup(
            ext_modules=extensions,
            cmdclass={"build_ext": BuildNative},
            options={"build": {"build_base": build}},
            **arguments,
        )


if __name__ == "__main__":
    setup_with_extensions([NativeExtension(Path())])
