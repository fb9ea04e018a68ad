"""Runs the GPU tests and benchmarks on a host that has torch, but no Bazel and no network.

Run it with --prepare where Bazel works, copy the tree with its .gpu_check/ to the host, and run it
there. Without .gpu_check/, it uses the attnfuse that Python already has.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.gpu import bundle, steps
from tools.gpu.report import markdown

STEPS = {"tests": steps.tests, "benchmarks": steps.benchmarks, "tune": steps.tune}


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


def main() -> int:
    args = parse_arguments()
    if args.prepare:
        print(f"{bundle.FOLDER} holds {bundle.prepare() / 1e6:.1f} MB.")
        return 0

    deadline = time.monotonic() + args.seconds
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = steps.Run(Path(scratch), args.out.absolute(), args.filter, args.jobs, args.rehearse)
        if bundle.FOLDER.exists():
            bundle.install(run.site)
        results: dict[str, Any] = {"rehearsal": args.rehearse, "machine": steps.machine(run)}
        for index, name in enumerate(args.steps):
            print(f"== {name}", flush=True)
            share = (deadline - time.monotonic()) / (len(args.steps) - index)
            results[name] = STEPS[name](run, time.monotonic() + share)
            # After every step, so that a run which is cut short still leaves something.
            (args.out / "results.json").write_text(json.dumps(results, indent=1))
            (args.out / "results.md").write_text(markdown(results))
    print(markdown(results))

    outcomes = [row["outcome"] for name in args.steps for row in results[name]]
    return 0 if "passed" in outcomes and set(outcomes) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
