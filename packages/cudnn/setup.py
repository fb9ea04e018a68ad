"""Builds, for setuptools, the extension that a package's native.bzl describes.

The root's setup.py imports this file, and a native package's setup.py is a link to it.
"""

import os
import platform
import runpy
import shlex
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

# The folders that a CUDA extension includes, in NVIDIA's wheels.
CUDA_INCLUDES = {
    "nvidia-cuda-cccl": "nvidia/cu13/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
    "nvidia-cuda-nvrtc": "nvidia/cu13/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cudnn-cu13": "nvidia/cudnn/include",
    "nvidia-cudnn-frontend": "include",
}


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
        if os.environ.get("ATTNFUSE_PREBUILT"):  # Bazel has built it, and wants only the wheel.
            self.copy_file(f"src/{self.get_ext_filename(ext.name)}", str(output))
        else:
            self.compile_and_link(ext, output)

    def compile_and_link(self, ext: NativeExtension, output: Path) -> None:
        import pybind11

        cxx = shlex.split(os.environ.get("CXX", "g++"))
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
        self.spawn([*cxx, "-shared", *objects, *archives, "-o", str(output)])


def setup_with_extensions(extensions: list[NativeExtension], **arguments: Any) -> None:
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
