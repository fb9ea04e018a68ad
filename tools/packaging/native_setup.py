"""Builds, for setuptools, the extension that a package's native.bzl describes.

The root's setup.py imports this file, and a native package's setup.py is a link to it.
"""

import os
import platform
import runpy
import shlex
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class NativeExtension(Extension):
    def __init__(self, package: Path) -> None:
        description = runpy.run_path(str(package / "native.bzl"))
        self.objects: list[tuple[str, Path, list[str]]] = [
            (name, package / source, flags)
            for name, source, flags in description["objects"](platform.machine())
        ]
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
        common = ["-fPIC", "-fvisibility=hidden"]
        common += ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)

        def compile_object(name: str, source: Path, flags: list[str]) -> str:
            target = str(folder / f"{name}.o")
            self.spawn([*cxx, *common, *flags, "-c", str(source), "-o", target])
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(compile_object, *spec) for spec in ext.objects]
        self.spawn([*cxx, "-shared", *(job.result() for job in jobs), "-o", str(output)])


def setup_with_extensions(folders: list[Path], **arguments: Any) -> None:
    """`setuptools.setup`, with the extension of each folder that has a native.bzl."""
    extensions = [NativeExtension(path) for path in folders if (path / "native.bzl").exists()]
    # setuptools never empties its own build/, so a deleted module would ship from there.
    with tempfile.TemporaryDirectory() as build:
        setup(
            ext_modules=extensions,
            cmdclass={"build_ext": BuildNative},
            options={"build": {"build_base": build}},
            **arguments,
        )


if __name__ == "__main__":
    setup_with_extensions([Path()])
