"""Joins every folder of packages/ into one distribution, for pip to install without Bazel."""

import os
import re
import runpy
import shutil
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from setuptools import find_namespace_packages

NATIVE = runpy.run_path("tools/packaging/native_setup.py")
PROJECTS = {
    path.parent: tomllib.loads(path.read_text())["project"]
    for path in sorted(Path("packages").glob("*/pyproject.toml"))
}


def shared(field: str) -> str:
    values = {project["name"]: project[field] for project in PROJECTS.values()}
    if len(set(values.values())) != 1:
        raise ValueError(f"every package must have the same {field}, got {values}")
    return str(values["attnfuse"])


def outside(requirements: Iterable[str]) -> list[str]:
    """Drops the packages' requirements on each other, which one distribution meets by itself."""
    ours = {project["name"] for project in PROJECTS.values()}
    return sorted({text for text in requirements if re.split(r"[^\w.-]", text)[0] not in ours})


def extras() -> dict[str, list[str]]:
    joined: dict[str, list[str]] = defaultdict(list)
    for project in PROJECTS.values():
        for extra, requirements in project.get("optional-dependencies", {}).items():
            joined[extra] += requirements
    return {extra: outside(requirements) for extra, requirements in joined.items()}


def entry_points() -> dict[str, list[str]]:
    joined: dict[str, list[str]] = defaultdict(list)
    for project in PROJECTS.values():
        groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
        for group, entries in groups.items():
            joined[group] += [f"{name} = {target}" for name, target in entries.items()]
    return dict(joined)


def wants_cuda() -> bool:
    """Whether to build the CUDA extension, which takes 800 MB of wheels."""
    asked = os.environ.get("ATTNFUSE_GPU")
    if asked not in (None, "0", "1"):
        raise ValueError(f"ATTNFUSE_GPU must be 0 or 1, got {asked!r}")
    return asked == "1" if asked else shutil.which("nvidia-smi") is not None


native = [NATIVE["NativeExtension"](path) for path in PROJECTS if (path / "native.bzl").exists()]
extensions = [ext for ext in native if not ext.uses_cuda or wants_cuda()]
for ext in extensions:
    # Unless it was asked for, a failure leaves it out, and its backend says so.
    ext.optional = ext.uses_cuda and "ATTNFUSE_GPU" not in os.environ

package_dir = {
    package: str(folder / "src" / package.replace(".", "/"))
    for folder in PROJECTS
    for package in find_namespace_packages(folder / "src")
}

NATIVE["setup_with_extensions"](
    extensions,
    setup_requires=[text for ext in extensions if ext.uses_cuda for text in ext.requirements],
    license_expression=" AND ".join(sorted({name for ext in extensions for name in ext.licenses})),
    license_files=["LICENSE", *(str(ext.notices) for ext in extensions)],
    version=shared("version"),
    description=PROJECTS[Path("packages/attnfuse")]["description"],
    python_requires=shared("requires-python"),
    install_requires=outside(r for project in PROJECTS.values() for r in project["dependencies"]),
    extras_require=extras(),
    entry_points=entry_points(),
    packages=list(package_dir),
    package_dir=package_dir,
)
