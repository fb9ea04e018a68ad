"""The steps of a run. Each works in child processes, ends by a deadline, and returns rows.

Every row has a "name", and an "outcome": passed, skipped, failed or unfinished.
"""

import contextlib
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

    @contextlib.contextmanager
    def child(self, module: str, *arguments: object) -> Iterator[subprocess.Popen[str]]:
        """Runs `python -m module`, and on leaving ends it with all that it started."""
        env = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env["PYTHONPATH"] = os.pathsep.join([str(self.site), str(ROOT), env.get("PYTHONPATH", "")])
        if self.rehearse:
            env |= {"ATTNFUSE_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""}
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


def _rows(log: Path) -> dict[str, Row]:
    """A worker writes a line for a case whenever it knows more. The last one counts."""
    lines = log.read_text().splitlines(keepends=True) if log.exists() else []
    return {row["name"]: row for row in map(json.loads, (x for x in lines if x.endswith("\n")))}


def _ask(run: Run, module: str, *arguments: str) -> Any:
    """The JSON that a module prints. This process imports no torch, and has no attnfuse."""
    with run.child(module, *arguments) as process:
        output = _finish(process, time.monotonic() + 120)
    if not output:
        raise SystemExit((run.out / "stderr.log").read_text()[-2000:])
    return json.loads(output)


def machine(run: Run) -> Row:
    return _ask(run, "tools.gpu.machine")


def tests(run: Run, deadline: float) -> list[Row]:
    """Runs the cases of each GPU test on `jobs` of pytest-xdist's workers."""
    log = run.scratch / "tests.jsonl"
    flags = [
        *("-q", "--tb=short", "--continue-on-collection-errors"),
        *("-p", "tools.gpu.pytest_plugin", f"--case-log={log}", f"--case-regex={run.filter}"),
        f"--numprocesses={run.jobs}",
        "--maxschedchunk=1",  # Cases that are dealt to a worker which hangs never start.
        f"--max-worker-restart={sys.maxsize}",
    ]
    with run.child("pytest", *flags, *gpu_test_files(ROOT)) as process:
        output = _finish(process, deadline)
    rows = [row for _, row in sorted(_rows(log).items())]
    if output is None:
        return rows or [{"name": "pytest", "outcome": "unfinished", "detail": "out of time"}]
    if process.returncode not in _PYTEST_RAN:
        detail = output[-2000:].strip() or "see stderr.log"
        rows.append({"name": "pytest", "outcome": "failed", "detail": detail})
    return rows


def benchmarks(run: Run, deadline: float) -> list[Row]:
    """`jobs` groups at a time compile side by side. Then each has the machine to itself."""
    chosen = [
        names
        for group in _ask(run, "tools.gpu.run_benchmarks", "--list")
        if (names := [name for name in group if re.search(run.filter, name)])
    ]
    log = run.scratch / "benchmarks.jsonl"
    for start in range(0, len(chosen), run.jobs):
        wave = chosen[start : start + run.jobs]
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
    rows = _rows(log)
    unfinished = {"outcome": "unfinished", "detail": "it crashed or ran out of time"}
    return [rows.get(name, {"name": name, **unfinished}) for names in chosen for name in names]


def _is_ready(worker: subprocess.Popen[str], deadline: float) -> bool:
    assert worker.stdout is not None
    has_output, _, _ = select.select([worker.stdout], [], [], max(deadline - time.monotonic(), 0))
    return bool(has_output)


def tune(run: Run, deadline: float) -> list[Row]:
    """Searches for Triton's tiles. The last search that it starts needs time to end."""
    table, seconds = run.out / "tile_table.py", 0.7 * (deadline - time.monotonic())
    with run.child("attnfuse_triton.tune", "--output", table, "--seconds", seconds) as process:
        output = _finish(process, deadline)
    outcome = "unfinished" if output is None else "failed" if process.returncode else "passed"
    return [{"name": "attnfuse_triton.tune", "outcome": outcome, "detail": "see stderr.log"}]
