"""A worker, run as `run_tests LOG SHARD SHARDS REGEX FILE...`.

It runs the cases of its shard that the log does not show as started. A fault leaves a CUDA context
useless, so the worker then ends, and a new one carries on.
"""

import json
import re
import sys
import zlib
from pathlib import Path

import pytest
import torch


class Recorder:
    def __init__(self, log: Path, shard: int, shards: int, pattern: str) -> None:
        self.log, self.shard, self.shards, self.pattern = log, shard, shards, pattern
        self.outcomes: dict[str, str] = {}

    def write(self, name: str, outcome: str, detail: str) -> None:
        self.outcomes[name] = outcome
        with self.log.open("a") as file:
            print(json.dumps({"name": name, "outcome": outcome, "detail": detail}), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.write(report.nodeid, "failed", report.longreprtext[-2000:])

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self.log.touch()
        rows = map(json.loads, self.log.read_text().splitlines())
        started = {row["name"] for row in rows if row["detail"] != "not started"}
        chosen = [item for item in items if re.search(self.pattern, item.nodeid)]
        # In a scrambled order, so that a run which is cut short has sampled every file.
        chosen.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        items[:] = [x for x in chosen[self.shard :: self.shards] if x.nodeid not in started]
        for item in items:
            self.write(item.nodeid, "unfinished", "not started")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(nodeid, "unfinished", "it crashed or ran out of time")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_news = report.when == "call" or not report.passed
        if is_news and self.outcomes[report.nodeid] != "failed":
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else None
            self.write(report.nodeid, report.outcome, reason or report.longreprtext[-2000:])

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError as fault:
                if self.outcomes[nodeid] != "failed":
                    self.write(nodeid, "failed", str(fault))
                pytest.exit("the CUDA context is lost")


def main() -> None:
    log, shard, shards, pattern, *files = sys.argv[1:]
    recorder = Recorder(Path(log), int(shard), int(shards), pattern)
    pytest.main(["-q", "--tb=short", "--continue-on-collection-errors", *files], [recorder])


if __name__ == "__main__":
    main()
