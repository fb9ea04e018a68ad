"""Joins every folder of packages/ into one distribution, for pip to install without Bazel."""

import re
import runpy
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from setuptools import find_namespace_packages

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


package_dir = {
    package: str(folder / "src" / package.replace(".", "/"))
    for folder in PROJECTS
    for package in find_namespace_packages(folder / "src")
}

runpy.run_path("tools/packaging/native_setup.py")["setup_with_extensions"](
    list(PROJECTS),
    version=shared("version"),
    description=PROJECTS[Path("packages/attnfuse")]["description"],
    python_requires=shared("requires-python"),
    install_requires=outside(r for project in PROJECTS.values() for r in project["dependencies"]),
    extras_require=extras(),
    entry_points=entry_points(),
    packages=list(package_dir),
    package_dir=package_dir,
)
