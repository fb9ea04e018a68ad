"""Measure the CPU kernel against this machine's limits, and against its peers in the same run."""

import argparse
import importlib.util
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rich
import torch
from rich.table import Table

from attnfuse_cli.benchmark.contenders import PEERS, cpu_kernel_and_peers
from attnfuse_cli.benchmark.measure import check
from attnfuse_cli.benchmark.timing import read_bandwidth
from attnfuse_cli.benchmark.workloads import SUITES, Workload
from attnfuse_cli.common import DTYPES, CommandError, check_output_file, progress
from attnfuse_cpu import current_instruction_set, measure_ceiling

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[*SUITES], help="default: all")
    add("--dtype", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    add("--peers", nargs="*", choices=PEERS, default=[*PEERS], help="default: all installed")
    add("--chart", type=Path, metavar="FILE", help="also draw a chart (needs matplotlib)")


def run(args: argparse.Namespace) -> None:
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--chart needs matplotlib, which is not installed")
    if args.chart:
        check_output_file("--chart", args.chart, _CHART_TYPES)

    results = []
    with progress() as bar:
        total = len(args.dtype) * sum(len(SUITES[suite]) for suite in args.suite)
        task = bar.add_task("", total=total)
        for suite in args.suite:
            for dtype in args.dtype:
                bar.update(task, description=f"{suite}, {dtype}")
                results.append(_run_suite(suite, dtype, args.peers, lambda: bar.advance(task)))
                if not args.json:
                    bar.stop()
                    rich.print((_times if suite == "tiny" else _table)(results[-1]), "")
                    bar.start()

    machine = {"instruction_set": current_instruction_set(), "threads": torch.get_num_threads()}
    if args.json:
        print(json.dumps({**machine, "torch": torch.__version__, "suites": results}, indent=2))
    else:
        print("{instruction_set}, {threads} threads.".format(**machine), _LEGEND)
    if args.chart:
        _draw(results, args.chart)


_CHART_TYPES = (".png", ".svg", ".pdf")
_LEGEND = "Shapes are batch x heads x tokens x head dim."


def _run_suite(
    suite: str, dtype_name: str, peers: list[str], advance: Callable[[], None]
) -> Result:
    dtype, by_bandwidth = DTYPES[dtype_name], suite == "decode"
    # The ceiling is measured all along: one taken at a bad moment would flatter every row.
    ceiling, times = 0.0, {}
    for work in SUITES[suite]:
        times[work] = _measure(work, dtype, peers)
        ceiling = max(ceiling, read_bandwidth() if by_bandwidth else measure_ceiling(dtype))
        advance()
    rows: list[Result] = []
    for work, seconds in times.items():
        at_best = (work.kv_bytes(dtype) if by_bandwidth else work.flop) / ceiling
        shares = {name: at_best / time for name, time in seconds.items()}
        rows.append({"shape": str(work), "seconds": seconds, "share": shares})
    everywhere = [name for name in shares if all(name in row["share"] for row in rows)]
    means = {x: statistics.geometric_mean(row["share"][x] for row in rows) for x in everywhere}
    unit = "GB/s" if by_bandwidth else "GFLOP/s"
    summary = {"ceiling": ceiling / 1e9, "unit": unit, "rows": rows, "geometric_mean": means}
    return {"suite": suite, "dtype": dtype_name, **summary}


def _measure(work: Workload, dtype: torch.dtype, peers: list[str]) -> dict[str, float]:
    inputs = work.inputs(dtype, torch.device("cpu"))
    race = check(work, cpu_kernel_and_peers(work, dtype, peers), inputs)
    if reasons := [f"{name} {why}" for name, why in race.not_timed.items()]:
        raise CommandError(f"on {work} in {dtype}, {'; '.join(reasons)}")
    return race.seconds(inputs)


def _table(result: Result) -> Table:
    title = "{suite}, {dtype}: shares of a ceiling of {ceiling:.0f} {unit}".format(**result)
    names = list({name: None for row in result["rows"] for name in row["share"]})
    table = Table("shape", title=title, box=None)
    for heading in ("time", *names):
        table.add_column(heading, justify="right")

    def percentages(shares: dict[str, float]) -> list[str]:
        return [f"{shares[name]:.0%}" if name in shares else "" for name in names]

    for row in result["rows"]:
        time = f"{row['seconds']['attnfuse'] * 1e3:.1f} ms"
        table.add_row(row["shape"], time, *percentages(row["share"]))
    table.add_row("geometric mean", "", *percentages(result["geometric_mean"]), style="bold")
    return table


def _times(result: Result) -> Table:
    names = result["geometric_mean"]
    table = Table("shape", *names, title="{suite}, {dtype}: a warm call".format(**result), box=None)
    for row in result["rows"]:
        table.add_row(row["shape"], *(f"{row['seconds'][name] * 1e6:.1f} µs" for name in names))
    return table


def _draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    names = list({name: None for result in results for name in result["geometric_mean"]})
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        shares = [100 * result["geometric_mean"].get(name, torch.nan) for result in results]
        centres = [n - 0.4 + (index + 0.5) * width for n in range(len(results))]
        axes.bar(centres, shares, width, label=name)
    axes.set_xticks(range(len(results)), ["{suite}\n{dtype}".format(**x) for x in results])
    axes.set_ylabel("% of the ceiling, geometric mean")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path)
