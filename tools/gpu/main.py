"""Runs the GPU tests and benchmarks on a host that has torch, but no Bazel and no network.

Run it with --prepare where Bazel works, copy the tree with its .gpu_check/ to the host, and run it
there. Without .gpu_check/, it uses the attnfuse that Python already has.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.gpu import bundle, steps
from tools.gpu.report import markdown

STEPS = {"tests": steps.tests, "benchmarks": steps.benchmarks, "tune": steps.tune, "cpu": steps.cpu}
# The first round's share of the time limit: five minutes of the default.
FIRST_ROUND = 0.65
SECONDS_BETWEEN_SAVES = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/gpu_check", description=__doc__)
    add = parser.add_argument
    add("--prepare", action="store_true", help="only build .gpu_check/, with Bazel")
    add("--rehearse", action="store_true", help="run on the CPU, at tiny sizes")
    add("--steps", nargs="+", choices=STEPS, default=["tests", "benchmarks"])
    add("-k", "--filter", default="", metavar="REGEX", help="of test ids and benchmark names")
    add("--out", type=Path, default=Path("gpu_results"), help="default: %(default)s")
    add("--seconds", type=float, default=460, help="the time limit; default: %(default)s")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes at once")
    return parser.parse_args()


@contextlib.contextmanager
def saving(run: steps.Run, names: list[str], results: dict[str, Any]) -> Iterator[None]:
    """Keeps `results` and their files up with the logs, so that a run may be killed at any time."""
    left = threading.Event()

    def save() -> None:
        results.update({name: run.rows(name) for name in names})
        for name, text in (("json", json.dumps(results, indent=1)), ("md", markdown(results))):
            (draft := run.out / "results.draft").write_text(text)
            draft.replace(run.out / f"results.{name}")

    def keep_saving() -> None:
        while not left.wait(SECONDS_BETWEEN_SAVES):
            save()

    for name in names:
        run.log(name).unlink(missing_ok=True)
    results["ended"] = False
    save()
    with ThreadPoolExecutor(1) as pool:
        saver = pool.submit(keep_saving)
        try:
            yield
        finally:
            left.set()
            saver.result()
            save()


def main() -> int:
    args = parse_arguments()
    if args.prepare:
        print(f"{bundle.FOLDER} holds {bundle.prepare() / 1e6:.1f} MB.")
        return 0

    started = time.monotonic()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = steps.Run(Path(scratch), args.out.absolute(), args.filter, args.jobs, args.rehearse)
        if bundle.FOLDER.exists():
            bundle.install(run.site)
        results: dict[str, Any] = {"rehearsal": args.rehearse, "filter": args.filter}
        results["machine"] = steps.machine(run)
        with saving(run, args.steps, results):
            for first in (True, False):
                deadline = started + args.seconds * (FIRST_ROUND if first else 1)
                for index, name in enumerate(args.steps):
                    print(f"== {name}, {'first' if first else 'second'} round", flush=True)
                    share = (deadline - time.monotonic()) / (len(args.steps) - index)
                    STEPS[name](run, time.monotonic() + share, first)
            results["ended"] = True
    print(markdown(results))

    outcomes = [row["outcome"] for name in args.steps for row in results[name]]
    return 0 if "passed" in outcomes and set(outcomes) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
