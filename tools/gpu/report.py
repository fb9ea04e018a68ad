"""A run's results as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Row = dict[str, Any]

OUTCOMES = ("passed", "skipped", "failed", "unfinished")
MAX_LISTED = 30


def markdown(results: dict[str, Any]) -> str:
    machine = results["machine"]
    bandwidth = machine["copy_bytes_per_second"]
    parts = [
        "# {device}: torch {torch}, cuDNN {cudnn}".format(**machine),
        f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting bytes read and written.",
    ]
    if results["rehearsal"]:
        parts.append("**This is a rehearsal on the CPU. It says nothing about a GPU.**")
    if rows := results.get("tests"):
        counts = Counter((row["name"].partition("::")[0], row["outcome"]) for row in rows)
        files = dict.fromkeys(file for file, _ in counts)
        body = [[file, *(counts[file, outcome] for outcome in OUTCOMES)] for file in files]
        parts += ["## Tests", _table(["file", *OUTCOMES], body)]

    timed = [row for row in results.get("benchmarks", []) if row.get("seconds")]
    decode, host = ([row for row in timed if row["variant"] == x] for x in ("decode", "host"))
    prefill = [row for row in timed if row not in decode + host]
    parts += _speeds("TFLOP/s", prefill, lambda row, s: f"{row['flop'] / s / 1e12:.3g}")
    title = "Decode: keys and values read, as a share of the copy's bandwidth"
    parts += _speeds(title, decode, lambda row, s: f"{row['kv_bytes'] / s / bandwidth:.0%}")
    parts += _speeds("Host time of a warm call, µs", host, lambda row, s: f"{s * 1e6:.0f}")

    if any(row["outcome"] == "passed" for row in results.get("tune", [])):
        parts += ["## Tuning", "The winning tiles are in tile_table.py, their times in stderr.log."]

    every = [row for step in ("tests", "benchmarks", "tune") for row in results.get(step, [])]
    for outcome in ("failed", "unfinished"):
        if rows := [row for row in every if row["outcome"] == outcome]:
            lines = [f"- `{row['name']}`: {_gist(row['detail'])}" for row in rows[:MAX_LISTED]]
            parts += [f"## {len(rows)} {outcome}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _speeds(title: str, rows: Sequence[Row], show: Callable[[Row, float], str]) -> list[str]:
    names = sorted({name for row in rows for name in row["seconds"]})
    body = [
        [
            row["name"],
            *(show(row, row["seconds"][x]) if x in row["seconds"] else "" for x in names),
            _against_sdpa(row["seconds"]),
        ]
        for row in rows
    ]
    return [f"## {title}", _table(["", *names, "chosen / best SDPA"], body)] if rows else []


def _against_sdpa(seconds: dict[str, float]) -> str:
    """The first of our backends is the one that users get."""
    ours = [time for name, time in seconds.items() if name.startswith("attnfuse")]
    sdpa = [time for name, time in seconds.items() if name.startswith("sdpa")]
    return f"{min(sdpa) / ours[0]:.2f}x" if ours and sdpa else ""


def _gist(detail: str) -> str:
    """pytest starts the lines of an error with E."""
    errors = [line[1:].strip() for line in detail.splitlines() if line.startswith("E ")]
    return (errors[0] if errors else " ".join(detail.split()))[:200]


def _table(headings: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (headings, rule, *body))
