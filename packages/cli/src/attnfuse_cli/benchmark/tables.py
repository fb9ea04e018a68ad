"""Shows the results of `attnfuse bench`."""

import itertools
import statistics
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape
from rich.table import Table

from attnfuse_cli.benchmark.growth import FACTOR
from attnfuse_cli.common import new_table

Result = dict[str, Any]


def table_of(result: Result) -> Table:
    if result["suite"] in ("tiny", "steps", "storage", "everyday", "programmable"):
        return _speed_ups(result)
    return {"derivatives": _costs, "growth": _growth, "jobs": _jobs}.get(result["suite"], _shares)(
        result
    )


def _contenders(result: Result) -> list[str]:
    return list({name: None for row in result["rows"] for name in row["seconds"]})


def _shares(result: Result) -> Table:
    title = "{suite}, {dtype}: shares of a ceiling of {ceiling:.0f} {unit}".format(**result)
    if "bandwidth" in result:
        title += " or {bandwidth:.0f} GB/s, whichever binds".format(**result)
    names = _contenders(result)
    table = new_table(title, ["shape"], ["time", *names])

    def percentages(shares: dict[str, float]) -> list[str]:
        return [f"{shares[name]:.0%}" if name in shares else "" for name in names]

    for row in result["rows"]:
        time = f"{row['seconds']['attnfuse'] * 1e3:.1f} ms"
        table.add_row(row["shape"], time, *percentages(row["share"]))
    table.add_row("geometric mean", "", *percentages(result["geometric_mean"]), style="bold")
    return table


def _speed_ups(result: Result) -> Table:
    ours, *peers = _contenders(result)
    title = "{suite}, {dtype}: a warm call, and how many times as long each peer takes"
    table = new_table(title.format(**result), ["shape"], [ours, *peers])

    def ratios(rows: list[Result]) -> list[str]:
        times = [row["seconds"] for row in rows]
        each = [[x[peer] / x[ours] for x in times if peer in x] for peer in peers]
        return [f"{statistics.geometric_mean(some):.2f}x" if some else "" for some in each]

    for row in result["rows"]:
        shape = f"{row['model']} {row['shape']}".strip()
        table.add_row(shape, f"{row['seconds'][ours] * 1e6:.1f} µs", *ratios([row]))
    table.add_row("geometric mean", "", *ratios(result["rows"]), style="bold")
    return table


def _costs(result: Result) -> Table:
    title = "{suite}, {dtype}: time, and the most memory held at once".format(**result)
    table = new_table(title, ["shape", "kind"], [x for y in _contenders(result) for x in (y, "")])
    for row in result["rows"]:
        cells = [
            (f"{seconds * 1e3:.0f} ms", f"{row['peak_bytes'][name] / 2**20:.0f} MiB")
            for name, seconds in row["seconds"].items()
        ]
        table.add_row(row["shape"], row["kind"], *itertools.chain(*cells))
    return table


def _growth(result: Result) -> Table:
    title = f"growth, {result['dtype']}: at the usual size, and the factor at {FACTOR} times that"
    table = new_table(title, ["feature", "along"], ["time", "", "memory", ""])
    for row in result["rows"]:
        (time, longer), (size, larger) = row["seconds"], row["peak_bytes"]
        times = f"{time * 1e3:.2f} ms", f"{longer / time:.1f}x"
        table.add_row(
            row["feature"], row["axis"], *times, f"{size / 1e6:.2f} MB", f"{larger / size:.1f}x"
        )
    return table


def _jobs(result: Result) -> Table:
    title = "jobs, {dtype}: stock's time, and its share in the model's own products".format(
        **result
    )
    table = new_table(title, ["job", "size", "way"], ["stock", "products", "speed-up", "calls"])
    table.caption = "Calls are those that reached attnfuse's kernels."
    for row in result["rows"]:
        if "skipped" in row:
            table.add_row(row["job"], row["size"], "skipped")
            table.caption += escape(f"\n{row['job']}: {row['skipped']}")
            continue
        stock, ours = row["seconds"].values()
        figures = f"{stock * 1e3:.1f} ms", f"{row['product_share']:.0%}", f"{stock / ours:.2f}x"
        table.add_row(row["job"], row["size"], row["way"], *figures, str(row["calls"]))
    return table


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    jobs = [row for x in results if x["suite"] == "jobs" for row in x["rows"] if "seconds" in row]
    means = [result for result in results if result["geometric_mean"]]
    panels: list[Any] = [(_draw_jobs, jobs, 1 + len(jobs) / 4)] if jobs else []
    panels += [(_draw_means, means, 4)] if means or not jobs else []
    heights = [height for *_, height in panels]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (draw_panel, data, _), axes in zip(panels, grid.flat, strict=True):
        draw_panel(axes, data)
    figure.savefig(path)


def _draw_jobs(axes: Any, rows: list[Result]) -> None:
    def speed_up(row: Result) -> float:
        return float(row["seconds"]["stock"] / row["seconds"]["attnfuse"])

    rows = sorted(rows, key=speed_up)
    for way in dict.fromkeys(row["way"] for row in reversed(rows)):
        places = [n for n, row in enumerate(rows) if row["way"] == way]
        bars = axes.barh(places, [speed_up(rows[n]) for n in places], label=way)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(rows)), ["{job} ({size})".format(**row) for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.15, y=0.01)
    axes.set_xlabel("Speed-up of the whole job over stock torch and transformers")
    axes.legend(loc="lower right", frameon=False)


def _draw_means(axes: Any, results: list[Result]) -> None:
    names = list({name: None for result in results for name in result["geometric_mean"]})
    width = 0.8 / max(len(names), 1)
    for index, name in enumerate(names):
        shares = [100 * result["geometric_mean"].get(name, torch.nan) for result in results]
        centres = [n - 0.4 + (index + 0.5) * width for n in range(len(results))]
        axes.bar(centres, shares, width, label=name)
    axes.set_xticks(range(len(results)), ["{suite}\n{dtype}".format(**x) for x in results])
    axes.set_ylabel("% of the ceiling, geometric mean")
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=max(len(names), 1), frameon=False
    )
