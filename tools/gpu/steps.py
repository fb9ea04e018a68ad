"""The steps of a run. Each works in child processes, ends by a deadline, and logs rows as it goes.

Every row has a "name", and an "outcome": passed, skipped, failed or unfinished. A step runs twice:
`first` for the few cases that give a verdict and a speed for each backend, and then for the rest.
"""

import contextlib
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.gpu.bundle import ROOT
from tools.gpu.discovery import gpu_test_files

Row = dict[str, Any]

# pytest's exit statuses for: all passed, some failed, and none was chosen.
_PYTEST_RAN = (0, 1, 5)


@dataclass(frozen=True)
class Run:
    scratch: Path
    out: Path
    filter: str
    jobs: int
    rehearse: bool

    @property
    def site(self) -> Path:
        return self.scratch / "site"

    def log(self, step: str) -> Path:
        return self.out / f"{step}.jsonl"

    def note(self, step: str, name: str, outcome: str, detail: str) -> None:
        with self.log(step).open("a") as file:
            print(json.dumps({"name": name, "outcome": outcome, "detail": detail}), file=file)

    def rows(self, step: str) -> list[Row]:
        """A case gets a line whenever more is known of it. The last one counts."""
        log = self.log(step)
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        rows = map(json.loads, (line for line in lines if line.endswith("\n")))
        return list({row["name"]: row for row in rows}.values())

    @contextlib.contextmanager
    def child(
        self, module: str, *arguments: object, threads: int = 1
    ) -> Iterator[subprocess.Popen[str]]:
        """Runs `python -m module`, and on leaving ends it with all that it started."""
        env = {"OMP_NUM_THREADS": str(threads), "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env["PYTHONPATH"] = os.pathsep.join([str(self.site), str(ROOT), env.get("PYTHONPATH", "")])
        if self.rehearse:
            env |= {"ATTNFUSE_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""}
            if module == "pytest":  # The interpreter is too slow for a benchmark.
                env["TRITON_INTERPRET"] = "1"
        command = [sys.executable, "-B", "-m", module, *map(str, arguments)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            (self.out / "stderr.log").open("a") as log,
            subprocess.Popen(command, cwd=ROOT, env=env, stderr=log, process_group=0, **pipes) as p,
        ):
            try:
                yield p
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(p.pid, signal.SIGKILL)


def _finish(process: subprocess.Popen[str], deadline: float) -> str | None:
    """What it printed, or None if it is still running at the deadline."""
    try:
        return process.communicate(timeout=max(deadline - time.monotonic(), 0))[0]
    except subprocess.TimeoutExpired:
        return None


@functools.cache
def _ask(run: Run, module: str, *arguments: str) -> Any:
    """The JSON that a module prints. This process imports no torch, and has no attnfuse."""
    with run.child(module, *arguments) as process:
        output = _finish(process, time.monotonic() + 120)
    if not output:
        raise SystemExit((run.out / "stderr.log").read_text()[-2000:])
    return json.loads(output)


def machine(run: Run) -> Row:
    return _ask(run, "tools.gpu.machine")


def tests(run: Run, deadline: float, first: bool) -> None:
    """Runs the cases of each GPU test on `jobs` of pytest-xdist's workers."""
    files = [x for x in gpu_test_files(ROOT) if ("verdict" in x.stem.split("_")) == first]
    if not files:
        return
    log, known = run.log("tests"), len(run.rows("tests"))
    flags = [
        *("-q", "--tb=short", "--continue-on-collection-errors"),
        *("-p", "tools.gpu.pytest_plugin", f"--case-log={log}", f"--case-regex={run.filter}"),
        f"--numprocesses={run.jobs}",
        "--maxschedchunk=1",  # Cases that are dealt to a worker which hangs never start.
        f"--max-worker-restart={sys.maxsize}",
    ]
    with run.child("pytest", *flags, *files) as process:
        output = _finish(process, deadline)
    if output is None and len(run.rows("tests")) == known:
        run.note("tests", "pytest", "unfinished", "out of time")
    elif output is not None and process.returncode not in _PYTEST_RAN:
        run.note("tests", "pytest", "failed", output[-2000:].strip() or "see stderr.log")


def benchmarks(run: Run, deadline: float, first: bool) -> None:
    """`jobs` groups at a time compile side by side. Then each has the machine to itself."""
    rounds = [
        [names for group in groups if (names := [x for x in group if re.search(run.filter, x)])]
        for groups in _ask(run, "tools.gpu.run_benchmarks", "--list")
    ]
    chosen, log = rounds[0 if first else 1], run.log("benchmarks")
    if first:  # Those of the second round too, so that no target looks met before they have run.
        for name in (name for groups in rounds for names in groups for name in names):
            run.note("benchmarks", name, "unfinished", "not started")
    for start in range(0, len(chosen), run.jobs):
        if time.monotonic() > deadline:
            return
        wave = chosen[start : start + run.jobs]
        for name in (name for names in wave for name in names):
            run.note("benchmarks", name, "unfinished", "it crashed or ran out of time")
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(run.child("tools.gpu.run_benchmarks", log, *names))
                for names in wave
            ]
            # A worker that hangs must leave the others time to be measured.
            compiled_by = time.monotonic() + 0.75 * (deadline - time.monotonic())
            ready = [worker for worker in workers if _is_ready(worker, compiled_by)]
            for worker in set(workers) - set(ready):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
            for worker in ready:
                _finish(worker, deadline)  # Closing its stdin tells it to start.


def _is_ready(worker: subprocess.Popen[str], deadline: float) -> bool:
    assert worker.stdout is not None
    has_output, _, _ = select.select([worker.stdout], [], [], max(deadline - time.monotonic(), 0))
    return bool(has_output)


def tune(run: Run, deadline: float, first: bool) -> None:
    """Searches for Triton's tiles. The last one that it tries needs time to compile."""
    if first:
        return
    table, seconds = run.out / "tile_table.py", 0.8 * (deadline - time.monotonic())
    flags = "--output", table, "--seconds", seconds, "--jobs", run.jobs
    with run.child("attnfuse_triton.tune", *flags) as process:
        output = _finish(process, deadline)
    outcome = "unfinished" if output is None else "failed" if process.returncode else "passed"
    run.note("tune", "attnfuse_triton.tune", outcome, "see stderr.log")


def cpu(run: Run, deadline: float, first: bool) -> None:
    """Times the CPU kernel on all of the host's cores, one suite of `attnfuse bench` at a time."""
    suites = ["tiny"] if run.rehearse else ["prefill", "training", "decode", "queries", "everyday"]
    for suite in () if first else (x for x in suites if re.search(run.filter, f"cpu {x}")):
        flags = "--suite", suite, "--dtype", "float32", "--peers", "sdpa"
        with run.child(
            "attnfuse", "bench", *flags, threads=len(os.sched_getaffinity(0))
        ) as process:
            table = _finish(process, deadline)
        outcome = "unfinished" if table is None else "failed" if process.returncode else "passed"
        run.note("cpu", f"cpu {suite}", outcome, table or "see stderr.log")
