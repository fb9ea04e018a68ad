"""Measure the CPU kernel against this machine's limits, and against its peers in the same run."""

import argparse
import functools
import importlib.util
import itertools
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import rich
import torch

from attnfuse_cli.benchmark import derivatives, growth, jobs, programmable, steps, storage, tables
from attnfuse_cli.benchmark.contenders import PEERS, cpu_kernel_and_peers
from attnfuse_cli.benchmark.measure import check
from attnfuse_cli.benchmark.tables import Result
from attnfuse_cli.benchmark.timing import read_bandwidth
from attnfuse_cli.benchmark.workloads import SUITES, Workload
from attnfuse_cli.common import DTYPES, CommandError, check_output_file, progress
from attnfuse_cpu import current_instruction_set, measure_ceiling

# Suites with their own harness. Each module has `measure(dtype, peers)`, which yields `ROWS` rows.
_OTHER_SUITES = {
    "programmable": programmable,
    "derivatives": derivatives,
    "growth": growth,
    "steps": steps,
    "storage": storage,
    "jobs": jobs,
}
_CHART_TYPES = (".png", ".svg", ".pdf")
_LEGEND = "Shapes are batch x heads x tokens x head dim."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, suites = parser.add_argument, [*SUITES, *_OTHER_SUITES]
    about = "default: all. jobs is in float32 only, and downloads 4 GB of models"
    add("--suite", nargs="+", choices=suites, default=suites, help=about)
    add("--dtype", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    add("--peers", nargs="*", choices=PEERS, default=[*PEERS], help="default: all installed")
    add("--chart", type=Path, metavar="FILE", help="also draw a chart (needs matplotlib)")


def run(args: argparse.Namespace) -> None:
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--chart needs matplotlib, which is not installed")
    if args.chart:
        check_output_file("--chart", args.chart, _CHART_TYPES)
    if args.suite == ["jobs"] and "float32" not in args.dtype:
        raise CommandError("--suite jobs is in float32 only, and --dtype leaves that out")

    results = []
    for suite, dtype in itertools.product(args.suite, args.dtype):
        if suite == "jobs" and dtype != "float32":
            continue
        with progress() as bar:
            track = functools.partial(bar.track, description=f"{suite}, {dtype}", update_period=1)
            figures = _run_suite(suite, DTYPES[dtype], args.peers, track)
        results.append({"suite": suite, "dtype": dtype, **figures})
        if not args.json:
            rich.print(tables.table_of(results[-1]), "")

    machine = {"instruction_set": current_instruction_set(), "threads": torch.get_num_threads()}
    if args.json:
        print(json.dumps({**machine, "torch": torch.__version__, "suites": results}, indent=2))
    else:
        print("{instruction_set}, {threads} threads.".format(**machine), _LEGEND)
    if args.chart:
        tables.draw(results, args.chart)


def _run_suite(
    suite: str, dtype: torch.dtype, peers: list[str], track: Callable[..., Iterable[Any]]
) -> Result:
    if module := _OTHER_SUITES.get(suite):
        return {"rows": [*track(module.measure(dtype, peers), module.ROWS)], "geometric_mean": {}}
    # The limits are measured after every workload: one low reading would flatter every row.
    compute, bandwidth, times = 0.0, 0.0, {}
    for work in track(SUITES[suite]):
        times[work] = _measure(work, dtype, peers)
        if suite != "decode":
            compute = max(compute, measure_ceiling(dtype))
        if suite in ("decode", "queries"):
            bandwidth = max(bandwidth, read_bandwidth())
    rows: list[Result] = []
    for work, seconds in times.items():
        # The roofline time: the slower of compute and memory, of those that the suite measures.
        at_best = max(
            compute and work.flop / compute, bandwidth and work.kv_bytes(dtype) / bandwidth
        )
        shares = {name: at_best / time for name, time in seconds.items()}
        about = {"shape": str(work), "model": work.variant, "training": work.training}
        rows.append({**about, "seconds": seconds, "share": shares})
    everywhere = [name for name in shares if all(name in row["share"] for row in rows)]
    means = {x: statistics.geometric_mean(row["share"][x] for row in rows) for x in everywhere}
    limits = {"ceiling": (compute or bandwidth) / 1e9, "unit": "GFLOP/s" if compute else "GB/s"}
    if compute and bandwidth:
        limits["bandwidth"] = bandwidth / 1e9
    return {**limits, "rows": rows, "geometric_mean": means}


def _measure(work: Workload, dtype: torch.dtype, peers: list[str]) -> dict[str, float]:
    inputs = work.inputs(dtype, torch.device("cpu"))
    race = check(work, cpu_kernel_and_peers(work, dtype, peers), inputs)
    if reasons := [f"{name} {why}" for name, why in race.not_timed.items()]:
        raise CommandError(f"on {work} in {dtype}, {'; '.join(reasons)}")
    return race.seconds(inputs)
