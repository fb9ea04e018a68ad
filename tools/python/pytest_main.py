"""Runs pytest as a Bazel test: with its shards, its filter and its XML report."""

import os
import sys
import zlib
from pathlib import Path

import pytest


class Shard:
    """Keeps one shard's cases. A hash spreads them, as a stride could land on skips alone."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [i for i in items if zlib.crc32(i.nodeid.encode()) % self.count == self.index]


class Passes:
    """Counts the cases that ran and passed."""

    count = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.count += report.when == "call" and report.passed


def isolate(scratch: Path) -> None:
    """Gives the test one core, as Bazel assumes, and no graph that older code compiled."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))


def main() -> int | str:
    scratch = Path(os.environ["TEST_TMPDIR"])
    isolate(scratch)

    args = [f"--basetemp={scratch / 'pytest'}", f"--junitxml={os.environ['XML_OUTPUT_FILE']}"]
    if test_filter := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        args += ["-k", test_filter]

    passes = Passes()
    plugins: list[object] = [passes]
    if shards := os.environ.get("TEST_TOTAL_SHARDS"):
        Path(os.environ["TEST_SHARD_STATUS_FILE"]).touch()
        plugins.append(Shard(int(os.environ["TEST_SHARD_INDEX"]), int(shards)))

    status = pytest.main([*args, *sys.argv[1:]], plugins)
    if status == pytest.ExitCode.OK and not passes.count:
        return "Every case was skipped, so this target has tested nothing."
    return status


if __name__ == "__main__":
    sys.exit(main())
