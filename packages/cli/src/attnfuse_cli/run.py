"""Run a Python program with attnfuse.activate(), then list its attention calls and misses."""

import argparse
import atexit
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import runpy
import sys
import types
import zipfile
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.markup import escape

from attnfuse_cli import tune
from attnfuse_cli.common import new_table
from attnfuse_cli.missed import Miss, ModuleWatch
from attnfuse_ops import activate, deactivate
from attnfuse_ops.runtime import tally

_ROWS_SHOWN = 20


@dataclasses.dataclass
class CallGroup:
    """Calls that differ at most in their lengths. Each size is (least, greatest)."""

    q: list[tuple[int, int]]
    k: list[tuple[int, int]]
    dtype: str
    step: str
    backend: str
    reason: str
    calls: int
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="the program is a module, as for python")
    add("--flash-attn", action="store_true", help="let `import flash_attn` find attnfuse's")
    add("--optimize", action="store_true", help="optimize each model as it is first called")
    add("--tune", action="store_true", help="then time each backend on its calls, for later runs")
    add(
        "program",
        nargs=argparse.REMAINDER,
        default=[],
        help="a script or a module, and its own arguments",
    )


def run(args: argparse.Namespace) -> None:
    """The program takes this process over, so its signals, errors and exit status are its own."""
    sys.argv = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not sys.argv:
        _fail("give a script, or -m and a module", 2)
    program = sys.argv[0]
    if not args.is_module and not os.path.exists(program):
        _fail(f"can't open {program!r}: there is no such file", 2)
    # As `python` would, put the program's folder first on the path, in the place of ours.
    home = os.getcwd() if args.is_module else os.path.dirname(os.path.realpath(program))
    sys.path[: 0 if sys.flags.safe_path else 1] = [home]
    if args.is_module and importlib.util.find_spec(program.partition(".")[0]) is None:
        _fail(f"there is no module named {program!r}", 1)

    if args.flash_attn:
        importlib.import_module("attnfuse_flash").stand_in()
    activate()
    totals, owner = tally.start(), os.getpid()
    tuned: list[tune.Tuned] = []
    # This comes after the program's threads, its traceback and its own handlers.
    atexit.register(_report, totals, ModuleWatch(args.optimize), tuned, owner, args.json)
    try:
        _run_program(program, args.is_module)
    except SystemExit as ending:
        if args.tune and not ending.code and os.getpid() == owner:
            tuned += _tune(totals)
        raise
    if args.tune and os.getpid() == owner:
        tuned += _tune(totals)


def _run_program(program: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif os.path.isdir(program) or zipfile.is_zipfile(program):
        runpy.run_path(program, run_name="__main__")
    else:
        _run_script(os.path.abspath(program))


def _tune(totals: tally.Tally) -> list[tune.Tuned]:
    """Not among the exit handlers, where Python starts no more threads."""
    made = [(kind, x) for kind, total in totals.copy().items() for x in total.problems.copy()]
    on_gpus_torch = [x for kind, x in made if kind.backend == "torch" and x.device.type != "cpu"]
    deactivate()  # torch's own SDPA is timed too.
    return tune.tune([x for _, x in made], on_gpus_torch)


def _run_script(path: str) -> None:
    """Under `runpy`, `__file__` could be relative, and `__main__` would not outlast the script."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def _fail(message: str, status: int) -> None:
    """With the status that python gives for the same mistake."""
    print(f"attnfuse run: {message}", file=sys.stderr)
    sys.exit(status)


def _report(
    totals: tally.Tally, watch: ModuleWatch, tuned: list[tune.Tuned], owner: int, as_json: bool
) -> None:
    if os.getpid() != owner:  # A fork inherits this handler.
        return
    rows, misses = _rows(tally.stop(totals)), watch.stop()
    with contextlib.suppress(OSError, ValueError):  # The program may have closed either stream.
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        if as_json:
            found = {"calls": rows, "missed": misses, "tuned": tuned}
            print(json.dumps(found, default=dataclasses.asdict), file=sys.stderr)
        else:
            console = Console(stderr=True, highlight=False, width=120)
            _show(rows, console)
            _show_misses(misses, console)
            if lines := [line for each in tuned for line in tune.in_lines(each)]:
                title = "attnfuse run: later runs take a backend that beat the usual one by 5%"
                console.print(escape("\n".join([title, *lines])), soft_wrap=True)


def _rows(totals: tally.Tally) -> list[CallGroup]:
    """The slowest first. Decoding has a shape for each step, so lengths become ranges."""

    def without_length(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], 0, shape[-1]) if len(shape) > 1 else shape

    def spans(shapes: list[tuple[int, ...]]) -> list[tuple[int, int]]:
        return [(min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True)]

    groups = defaultdict(list)
    for kind in totals:
        is_decoding = kind.q[-2:-1] == (1,)
        shared = kind._replace(q=without_length(kind.q), k=without_length(kind.k))
        groups[shared, is_decoding].append(kind)
    rows = [
        CallGroup(
            spans([kind.q for kind in kinds]),
            spans([kind.k for kind in kinds]),
            str(shared.dtype).removeprefix("torch."),
            shared.step,
            shared.backend,
            shared.reason,
            sum(totals[kind].calls for kind in kinds),
            sum(totals[kind].seconds for kind in kinds),
        )
        for (shared, _), kinds in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.seconds)


def _show(rows: list[CallGroup], console: Console) -> None:
    if not rows:
        console.print("attnfuse run: the program made no call of SDPA or of attnfuse")
        return
    shown, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
    reasons = list(dict.fromkeys(row.reason for row in rows if row.reason))
    labels = "q", "k", "dtype", "pass"
    table = new_table("attnfuse run: attention calls", labels, ["calls", "time"])
    table.add_column("backend")
    for row in shown:
        note = f" ({reasons.index(row.reason) + 1})" if row.reason else ""
        totals = (str(row.calls), f"{row.seconds * 1e3:.1f} ms") if row.calls else ("", "")
        table.add_row(
            _shape(row.q), _shape(row.k), row.dtype, row.step, *totals, row.backend + note
        )
    if rest:
        calls, seconds = sum(row.calls for row in rest), sum(row.seconds for row in rest)
        table.add_row(f"{len(rest)} more", "", "", "", str(calls), f"{seconds * 1e3:.1f} ms")
    console.print(table)
    for number, reason in enumerate(reasons, 1):
        console.print(escape(f"({number}) went to torch: {reason}"), soft_wrap=True)


def _show_misses(misses: list[Miss], console: Console) -> None:
    if misses:
        console.print("attnfuse run: these modules did attention some other way")
    for miss in misses[:_ROWS_SHOWN]:
        lines = [
            f"  {miss.modules} x {miss.kind}: {miss.calls} calls, {miss.seconds * 1e3:.1f} ms, "
            f"{miss.share:.0%} of the time in models' forward",
            f"    at {miss.source}",
            f"    fix: {miss.fix}" if miss.fix else f"    left by optimize: {miss.reason}",
        ]
        console.print(escape("\n".join(lines)), soft_wrap=True)


def _shape(spans: list[tuple[int, int]]) -> str:
    return (
        "x".join(f"{low}" if low == high else f"{low}..{high}" for low, high in spans) or "nested"
    )
