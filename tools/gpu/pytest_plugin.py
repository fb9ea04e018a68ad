"""What the GPU tests need beyond pytest-xdist, which deals the cases and replaces dead workers.

xdist's controller logs each case as it learns more, so a run that is killed loses nothing. A fault
leaves a CUDA context useless, so a worker that meets one ends.
"""

import json
import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--case-log", type=Path, help="where to write lines of JSON")
    parser.addoption("--case-regex", default="", help="keeps the cases whose ids match")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Log(config.getoption("case_log")))


class Worker:
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        chosen = [item for item in items if re.search(config.getoption("case_regex"), item.nodeid)]
        # In a scrambled order, so that a run which is cut short has sampled every file.
        items[:] = sorted(chosen, key=lambda item: zlib.crc32(item.nodeid.encode()))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        _wait_for_gpu()  # A kernel can fault after its case has returned. This fails that case.

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        try:
            _wait_for_gpu()
        except RuntimeError:
            os._exit(1)  # `pytest.exit` would stop the other workers too.


def _wait_for_gpu() -> None:
    """Once the context is lost, this raises every time."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: dict[str, str] = {}
        self.has_collected = False

    def write(self, name: str, outcome: str, detail: str, seconds: float = 0) -> None:
        if self.outcomes.get(name) != "failed":  # The first failure says the most.
            self.outcomes[name] = outcome
            row = {"name": name, "outcome": outcome, "detail": detail, "seconds": round(seconds, 1)}
            with self.path.open("a") as file:
                print(json.dumps(row), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.write(report.nodeid, "failed", report.longreprtext[-2000:])

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self.has_collected:  # Every worker reports the same cases.
            self.has_collected = True
            for name in ids:
                self.write(name, "unfinished", "not started")

    def pytest_testnodedown(self, error: object) -> None:
        if error and not self.has_collected:  # So would each worker that replaced it.
            pytest.exit(f"a worker died while it collected the tests: {error}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(nodeid, "unfinished", "it crashed or ran out of time")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # xdist reports a dead worker in none of a case's phases. The case then stays as it was.
        if report.when == "call" or (report.when in ("setup", "teardown") and not report.passed):
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
            self.write(report.nodeid, report.outcome, str(why or "")[-2000:], report.duration)
