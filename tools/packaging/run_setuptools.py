"""Lays out a project's files in a scratch folder, and has setuptools package them for Bazel."""

import argparse
import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

QUIET = {"--global-option": "--quiet"}


def platform_tag(wheel: Path) -> str:
    """The oldest Linux that has every library and symbol that the wheel's binaries need."""
    command = [sys.executable, "-S", "-B", "-m", "auditwheel", "show", "--json", str(wheel)]
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    audit = subprocess.run(command, env=env, capture_output=True, text=True)
    if audit.returncode:
        sys.exit(f"auditwheel failed on {wheel.name}:\n{audit.stdout}{audit.stderr}")
    return json.loads(audit.stdout)["overall_tag"]


def package(product: str, output: Path) -> None:
    from setuptools import build_meta

    # Bazel runs this with -B, and a wheel holds no bytecode anyway.
    logging.getLogger().addFilter(lambda record: "byte-compiling" not in record.getMessage())
    if product == "wheel":
        wheel = output / build_meta.build_wheel(str(output), QUIET)
        # setuptools says only linux_x86_64, which pip would install where it can't be loaded.
        if not wheel.stem.endswith("-any"):
            tagged = {"--build-option": f"--plat-name={platform_tag(wheel)}"}
            wheel.unlink()
            build_meta.build_wheel(str(output), QUIET | tagged)
    else:
        dist_info = build_meta.prepare_metadata_for_build_wheel(".", QUIET)
        shutil.copytree(dist_info, output, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("product", choices=["dist-info", "wheel"])
    parser.add_argument("output", type=Path, help="the directory to fill")
    parser.add_argument("--packagers", type=Path, required=True, help="where setuptools lies")
    parser.add_argument("--file", nargs=2, action="append", metavar=("SOURCE", "PLACE"))
    args = parser.parse_args()

    sys.path.insert(0, str(args.packagers.absolute()))
    os.umask(0o022)  # A wheel records its files' modes.
    output = args.output.absolute()
    with tempfile.TemporaryDirectory() as project:
        for source, place in args.file:
            copy = Path(project, place)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        with contextlib.chdir(project):
            package(args.product, output)


if __name__ == "__main__":
    main()
