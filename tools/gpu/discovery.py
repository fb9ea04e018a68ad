"""Finds the GPU tests without Bazel, by the rule with which `pytest_suite` tags them."""

import os
from pathlib import Path


def gpu_test_files(root: Path) -> list[Path]:
    """Each test_*.py with the word gpu in its name, relative to `root`."""
    found: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        if "pyvenv.cfg" in names:  # A venv holds other projects' tests.
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(folder, name).relative_to(root) for name in names)
        found += [x for x in paths if x.match("test_*.py") and "gpu" in x.stem.split("_")]
    return sorted(found)
