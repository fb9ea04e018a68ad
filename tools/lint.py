"""Runs every linter on the files that git does not ignore: tools/bazel run //:lint [-- --fix]."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

BUILDIFIER_VERSION = "8.5.1"  # The other linters are pinned in third_party/python/dev.lock.

CPP = ["*.cc", "*.cu", "*.cuh", "*.h"]
STARLARK = ["*.bazel", "*.bzl", "*BUILD", "WORKSPACE"]
PYTHON = ["*.py", "*.pyi"]
TYPED = [*PYTHON, ":!tests/*", ":!*/tests/*"]

Command = list[str | Path]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def files(patterns: list[str]) -> list[str]:
    listed = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns)
    # A formatter would put a copy in a link's place. What links lead to is listed anyway.
    return [
        name for name in listed.splitlines() if os.path.exists(name) and not os.path.islink(name)
    ]


def ruff(fix: bool) -> list[Command]:
    program = [sys.executable, "-m", "ruff"]
    return [
        [*program, "check", "--fix" if fix else "--no-fix", *files(PYTHON)],
        [*program, "format", *([] if fix else ["--diff"]), *files(PYTHON)],
    ]


def clang_format(fix: bool) -> list[Command]:
    mode = ["-i"] if fix else ["--dry-run", "--Werror"]
    return [[Path(sys.executable).with_name("clang-format"), *mode, *files(CPP)]]


def buildifier(fix: bool) -> list[Command]:
    prefix = output_of("tools/conda_prefix", "buildifier", BUILDIFIER_VERSION)
    command: Command = [Path(prefix, "bin/buildifier")]
    check = [*command, "-mode=check", "-lint=warn", *files(STARLARK)]
    return [[*command, "-lint=fix", *files(STARLARK)], check] if fix else [check]


def mypy(fix: bool) -> list[Command]:
    return [[sys.executable, "-m", "mypy", *files(TYPED)]]


def imports(fix: bool) -> list[Command]:
    """Holds the layers of `ops` to the order in pyproject.toml."""
    program = Path(sys.executable).with_name("lint-imports")
    return [["env", "PYTHONPATH=packages/ops/src", program, "--no-cache", "--no-logo"]]


LINTERS = {
    "ruff": ruff,
    "clang-format": clang_format,
    "buildifier": buildifier,
    "imports": imports,
    "mypy": mypy,
}


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="rewrite what the linters can mend")
    parser.add_argument("--only", nargs="+", choices=LINTERS, default=LINTERS)
    args = parser.parse_args()

    os.chdir(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."))
    failed = []
    for name in args.only:
        print(f"== {name}", flush=True)
        statuses = [subprocess.run(command).returncode for command in LINTERS[name](args.fix)]
        if any(statuses):
            failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
