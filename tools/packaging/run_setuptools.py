"""Lays out a project's files in a scratch folder, and has setuptools package them for Bazel."""

import argparse
import contextlib
import logging
import shutil
import sys
import tempfile
from pathlib import Path

QUIET = {"--global-option": "--quiet"}


def package(product: str, output: Path) -> None:
    from setuptools import build_meta

    # Bazel runs this with -B, and a wheel holds no bytecode anyway.
    logging.getLogger().addFilter(lambda record: "byte-compiling" not in record.getMessage())
    if product == "wheel":
        build_meta.build_wheel(str(output), QUIET)
    else:
        dist_info = build_meta.prepare_metadata_for_build_wheel(".", QUIET)
        shutil.copytree(dist_info, output, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("product", choices=["dist-info", "wheel"])
    parser.add_argument("output", type=Path, help="the directory to fill")
    parser.add_argument("--setuptools", type=Path, required=True, help="where to import it from")
    parser.add_argument("--file", nargs=2, action="append", metavar=("SOURCE", "PLACE"))
    args = parser.parse_args()

    sys.path.insert(0, str(args.setuptools.absolute()))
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
