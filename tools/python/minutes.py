"""Prints the minutes of one stage of `.ci/run`, and those of its slowest suites."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

_SUITES_SHOWN = 8


def seconds_by_file(report: Path) -> Iterator[tuple[str, float]]:
    for case in ElementTree.parse(report).iter("testcase"):
        modules = [x for x in case.get("classname", "").split(".") if x.startswith("test_")]
        if modules:  # A target that crashed or timed out has a report by Bazel, with no files.
            yield modules[0], float(case.get("time", 0))


def table(title: str, seconds: float, events: Path) -> Iterator[str]:
    """`events` is what Bazel's --build_event_json_file wrote."""
    suites: dict[str, float] = defaultdict(float)
    files: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    ran = cached = 0
    for event in map(json.loads, events.read_text().splitlines()):
        if (result := event.get("testResult")) is None:
            continue
        if result.get("cachedLocally") or result.get("executionInfo", {}).get("cachedRemotely"):
            cached += 1
            continue
        ran += 1
        suite = event["id"]["testResult"]["label"].partition(":")[0]
        suites[suite] += float(result.get("testAttemptDuration", "0s").removesuffix("s"))
        for output in result.get("testActionOutput", []):
            if output["name"] == "test.xml":
                for file, time in seconds_by_file(Path(unquote(urlparse(output["uri"]).path))):
                    files[suite][file] += time

    counts = f"{ran} targets ran, {cached} were cached" if ran or cached else ""
    yield f"{seconds / 60:5.1f}  {title:26}{counts}".rstrip()
    for suite in sorted(suites, key=suites.__getitem__, reverse=True)[:_SUITES_SHOWN]:
        slowest = sorted(files[suite].items(), key=lambda x: -x[1])[:2]
        most = ", ".join(f"{file} {time / 60:.1f}" for file, time in slowest)
        yield f"{suites[suite] / 60:7.1f}  {suite:24}{most}".rstrip()


if __name__ == "__main__":
    print(*table(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])), sep="\n")
