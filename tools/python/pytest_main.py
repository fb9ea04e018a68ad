"""Runs pytest as a Bazel test: with its shards, its filter, its XML report and sampled sweeps."""

import gc
import importlib
import os
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest


def _identity(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def sample(
    cases: dict[str, dict[str, Any]],
    each: Sequence[str] | None = None,
    at_least: int = 1,
    always: Callable[..., bool] = lambda **parameters: False,
) -> set[str]:
    """Chooses among one function's cases. The other arguments are those of `pytest.mark.sweep`.

    Args:
        cases: Each case's parameters, by its name. The names seed the choice.
        each: The parameters whose every value must be in the sample. By default, all of them.
        at_least: The size to fill the sample up to.
        always: Says from a case's parameters that it must be in the sample.
    """
    values = {
        name: {(x, _identity(parameters[x])) for x in (parameters if each is None else each)}
        for name, parameters in cases.items()
    }
    chosen = {name for name, parameters in cases.items() if always(**parameters)}
    missing = set().union(*values.values()).difference(*(values[name] for name in chosen))
    others = sorted(cases.keys() - chosen, key=lambda name: random.Random(name).random())
    while others and (missing or len(chosen) < max(at_least, 1)):
        best = max(others, key=lambda name: len(values[name] & missing))
        others.remove(best)
        chosen.add(best)
        missing -= values[best]
    return chosen


class Sample:
    """Deselects all but a sample of each function that is marked as a sweep."""

    @pytest.hookimpl(tryfirst=True)  # Every shard must draw from the whole sweep.
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Function]
    ) -> None:
        if config.option.keyword:  # Whoever names cases gets them all.
            return
        functions = defaultdict(list)
        for item in items:
            functions[item.parent, item.originalname].append(item)
        left_out: set[pytest.Function] = set()
        for cases in functions.values():
            if mark := cases[0].get_closest_marker("sweep"):
                parameters = {case.name: case.callspec.params for case in cases}
                chosen = sample(parameters, *mark.args, **mark.kwargs)
                left_out.update(case for case in cases if case.name not in chosen)
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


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


class QuietCollector:
    """Keeps the garbage collector from walking, time after time, all that torch has imported."""

    def pytest_sessionstart(self) -> None:
        gc.set_threshold(200_000)

    def pytest_collection_finish(self) -> None:
        gc.freeze()

    def pytest_sessionfinish(self) -> None:
        gc.freeze()


class Seeder:
    """Gives each case the same random tensors on every run, and each file once torch is loaded."""

    def pytest_collectstart(self) -> None:
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            generator.manual_seed(0)

    def pytest_runtest_setup(self) -> None:
        self.pytest_collectstart()


def isolate(scratch: Path) -> None:
    """Gives the test one core, as Bazel assumes, and no graph that older code compiled."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))
    # A wrong kernel must fail its test, and not be refused and so skipped.
    os.environ.setdefault("ATTNFUSE_CHECK", "0")
    # With an empty cache, Inductor would compile a probe for each of the CPU's instruction sets.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def run(arguments: Sequence[str], scratch: Path, report: Path) -> int | str:
    passes = Passes()
    plugins: list[object] = [passes, QuietCollector(), Seeder()]
    args = [f"--basetemp={scratch}", f"--junitxml={report}"]
    if test_filter := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        args += ["-k", test_filter]
    if not os.environ.get("ATTNFUSE_EXHAUSTIVE"):
        plugins.append(Sample())

    if shards := os.environ.get("TEST_TOTAL_SHARDS"):
        Path(os.environ["TEST_SHARD_STATUS_FILE"]).touch()
        plugins.append(Shard(int(os.environ["TEST_SHARD_INDEX"]), int(shards)))

    status = pytest.main([*args, *arguments], plugins)
    if status == pytest.ExitCode.OK and not passes.count:
        return "Every case was skipped, so this file has tested nothing."
    return status


def run_each(files: Sequence[str], scratch: Path, report: Path) -> str | None:
    """Gives each file a process of its own, forked once torch's slow imports are done."""
    gc.disable()
    for module in ("torch", "torch._dynamo", "torch._inductor.compile_fx"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()

    statuses, suites = {}, ElementTree.Element("testsuites")
    for number, file in enumerate(files):
        part = scratch / f"{number}.xml"
        if (child := os.fork()) == 0:
            sys.exit(run([file], scratch / f"pytest{number}", part))
        statuses[file] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if part.exists():
            suites.extend(ElementTree.parse(part).iter("testsuite"))
    ElementTree.ElementTree(suites).write(report)

    # A filter need not match a case in every file.
    unmatched = pytest.ExitCode.NO_TESTS_COLLECTED
    may_be_unmatched = os.environ.get("TESTBRIDGE_TEST_ONLY") and 0 in statuses.values()
    failed = [
        x
        for x, status in statuses.items()
        if status and not (may_be_unmatched and status == unmatched)
    ]
    return f"Failed: {', '.join(failed)}" if failed else None


def main() -> int | str | None:
    scratch, report = (Path(os.environ[name]) for name in ("TEST_TMPDIR", "XML_OUTPUT_FILE"))
    isolate(scratch)
    if sys.argv[1] == "--each":
        return run_each(sys.argv[2:], scratch, report)
    return run(sys.argv[1:], scratch / "pytest", report)


if __name__ == "__main__":
    sys.exit(main())
