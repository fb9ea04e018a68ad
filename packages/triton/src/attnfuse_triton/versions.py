"""Which Triton the kernels need. torch chooses it, so no wheel of ours can declare that."""

import functools
import importlib.util
import re
from pathlib import Path

OLDEST = (3, 6)


@functools.cache
def installed() -> tuple[int, ...] | None:
    """Read from its source: it is slow to import, and its distribution has several names."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__ = .(\d+\.\d+)", Path(spec.origin).read_text())
    return _numbers(found[1] if found else importlib.import_module("triton").__version__)


def _numpy() -> tuple[int, ...] | None:
    if importlib.util.find_spec("numpy") is None:
        return None
    return _numbers(importlib.import_module("numpy").__version__)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(x) for x in re.findall(r"\d+", version)[:2])


def refusals(interpreting: bool) -> list[str]:
    triton = installed()
    if triton is None:
        return ["triton is not installed"]
    if triton < OLDEST:
        return [f"needs triton {OLDEST[0]}.{OLDEST[1]} or later, and found {triton[0]}.{triton[1]}"]
    if interpreting:
        numpy = _numpy()
        if numpy is None:
            return ["triton's interpreter needs numpy, which is not installed"]
        if triton < (3, 7) and numpy >= (2, 4):
            return ["before triton 3.7, its interpreter needs a numpy older than 2.4"]
    return []
