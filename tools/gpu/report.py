"""A run's results as Markdown."""

import re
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
    if results.get("filter"):
        parts.append(f"Only the cases that match `{results['filter']}` were run.")
    if not results["ended"]:
        parts.append("**The run had not ended when this was written.**")

    tests = results.get("tests", [])
    timed = [row for row in results.get("benchmarks", []) if row.get("seconds")]
    targets = [_conformance(tests, results["ended"]), *_speed_targets(results)]
    parts += ["## Targets", _table(["", "target", "worst", "cases", "met"], targets)]
    parts += _backends(tests, timed, bandwidth)
    if tests:
        counts = Counter((row["name"].partition("::")[0], row["outcome"]) for row in tests)
        files = dict.fromkeys(file for file, _ in counts)
        body = [[file, *(counts[file, outcome] for outcome in OUTCOMES)] for file in files]
        parts += ["## Tests", _table(["file", *OUTCOMES], body)]

    decode, host = ([row for row in timed if row["variant"] == x] for x in ("decode", "host"))
    prefill = [row for row in timed if row not in decode + host]
    parts += _speeds("TFLOP/s", prefill, _teraflops)
    title = "Decode: keys and values read, as a share of the copy's bandwidth"
    parts += _speeds(title, decode, lambda row, s: f"{row['kv_bytes'] / s / bandwidth:.0%}")
    parts += _speeds("Host time of a warm call, µs", host, lambda row, s: f"{s * 1e6:.0f}")

    if any(row["outcome"] == "passed" for row in results.get("tune", [])):
        parts += ["## Tuning", "The winning tiles are in tile_table.py, their times in stderr.log."]

    if tables := [row["detail"] for row in results.get("cpu", []) if row["outcome"] == "passed"]:
        parts += ["## The CPU kernel", *(f"```\n{table}```" for table in tables)]

    every = [
        row for step in ("tests", "benchmarks", "tune", "cpu") for row in results.get(step, [])
    ]
    for outcome in ("failed", "unfinished"):
        if rows := [row for row in every if row["outcome"] == outcome]:
            lines = [f"- `{row['name']}`: {_gist(row['detail'])}" for row in rows[:MAX_LISTED]]
            parts += [f"## {len(rows)} {outcome}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _conformance(tests: Sequence[Row], ended: bool) -> list[str]:
    counts = Counter(row["outcome"] for row in tests)
    is_whole = ended and counts["passed"] > 0 and not counts["unfinished"]
    known = len(tests) - counts["unfinished"]
    met = _met(counts["failed"] > 0, is_whole)
    return ["Tests", "0 failed", f"{counts['failed']} failed", f"{known} of {len(tests)}", met]


def _speed_targets(results: dict[str, Any]) -> Iterable[list[str]]:
    """Each holds the backend that users get to the worst of its workloads."""
    bandwidth = results["machine"]["copy_bytes_per_second"]
    targets: list[tuple[str, tuple[str, ...], float, Callable[[Row], float | None]]] = [
        ("Plain and causal / best SDPA", ("plain", "causal"), 0.97, lambda x: _against(x, "sdpa")),
        ("Softcap, window and sinks / Flex", ("gemma",), 1.15, lambda x: _against(x, "flex")),
        ("Decode / a copy's bandwidth", ("decode",), 0.8, lambda x: _share(x, bandwidth)),
    ]
    for title, variants, least, ratio_of in targets:
        rows = [x for x in results.get("benchmarks", []) if x["name"].split()[0] in variants]
        ratios = [ratio for row in rows if (ratio := ratio_of(row)) is not None]
        met = _met(min(ratios, default=least) < least, 0 < len(ratios) == len(rows))
        worst = f"{min(ratios):.2f}x" if ratios else ""
        yield [title, f"{least:.2f}x", worst, f"{len(ratios)} of {len(rows)}", met]


def _met(is_missed: bool, is_whole: bool) -> str:
    return "no" if is_missed else "yes" if is_whole else "not known"


def _backends(tests: Sequence[Row], timed: Sequence[Row], bandwidth: float) -> list[str]:
    """What the first round found: a verdict on each backend, and its speeds."""
    ids = ((re.search(r"_verdict_.*\[(\w+)", row["name"]), row["outcome"]) for row in tests)
    counts = Counter((found[1], outcome) for found, outcome in ids if found)
    first = [row for row in timed if row["first"] and row["variant"] != "host"]
    ours = [x.split()[1] for row in first for x in row["seconds"] if x.startswith("attnfuse ")]
    backends = sorted({*ours, *(backend for backend, _ in counts)})

    def verdict(backend: str) -> str:
        return ", ".join(f"{counts[backend, x]} {x}" for x in OUTCOMES if counts[backend, x])

    def speed(row: Row, backend: str) -> str:
        if (seconds := row["seconds"].get(f"attnfuse {backend}")) is None:
            return ""
        if row["variant"] == "decode":
            return f"{row['kv_bytes'] / seconds / bandwidth:.0%} of a copy"
        return f"{_teraflops(row, seconds)} TFLOP/s"

    body = [["first tests", *map(verdict, backends)]]
    body += [[row["name"], *(speed(row, x) for x in backends)] for row in first]
    return ["## Backends", _table(["", *backends], body)] if backends else []


def _speeds(title: str, rows: Sequence[Row], show: Callable[[Row, float], str]) -> list[str]:
    names = sorted({name for row in rows for name in row["seconds"]})
    body = [
        [
            row["name"],
            *(show(row, row["seconds"][x]) if x in row["seconds"] else "" for x in names),
            f"{ratio:.2f}x" if (ratio := _against(row, "sdpa")) else "",
        ]
        for row in rows
    ]
    return [f"## {title}", _table(["", *names, "chosen / best SDPA"], body)] if rows else []


def _teraflops(row: Row, seconds: float) -> str:
    return f"{row['flop'] / seconds / 1e12:.3g}"


def _chosen_seconds(row: Row) -> float | None:
    seconds: dict[str, float] = row.get("seconds", {})
    return seconds.get(row.get("chosen", ""))


def _against(row: Row, peer: str) -> float | None:
    """How many times as fast as the best of a peer's kernels."""
    theirs: list[float] = [x for name, x in row.get("seconds", {}).items() if name.startswith(peer)]
    return min(theirs) / ours if (ours := _chosen_seconds(row)) and theirs else None


def _share(row: Row, bandwidth: float) -> float | None:
    return float(row["kv_bytes"]) / ours / bandwidth if (ours := _chosen_seconds(row)) else None


def _gist(detail: str) -> str:
    """pytest starts the lines of an error with E."""
    errors = [line[1:].strip() for line in detail.splitlines() if line.startswith("E ")]
    return (errors[0] if errors else " ".join(detail.split()))[:200]


def _table(headings: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (headings, rule, *body))
