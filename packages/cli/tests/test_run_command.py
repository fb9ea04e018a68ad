"""`attnfuse run` as a user starts it, against python on the same program."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from rich.console import Console

from attnfuse_cli import main, run
from attnfuse_ops.runtime import tally

ATTNFUSE_RUN = [sys.executable, "-m", "attnfuse", "run"]
ARGUMENTS = ["a b", "--json", "--", "-m", "--help", ""]

PROGRAM = """
import atexit, json, os, pickle, sys, threading

import neighbour

class Point: ...

atexit.register(lambda: print("at exit", bool(pickle.dumps(Point())) if __spec__ is None else ""))
print(json.dumps([sys.argv, __name__, __file__, sys.path[0], input()]))
if "attnfuse" in sys.modules:
    import torch
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    def attend():
        q, k = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 9, 8)
        for length in range(3, 10):
            sdpa(q, k[:, :, :length], k[:, :, :length])
        sdpa(k.double(), k.double(), k.double())
        sdpa(k.requires_grad_(), k, k).sum().backward()

    threading.Timer(0.1, attend).start()
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def finished(*command):
    return subprocess.run(command, input="typed\n", capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("program", [["inner/program.py"], ["-m", "program"]], ids=["script", "-m"])
def test_the_program_runs_as_under_python_and_its_calls_are_listed(program, folder):
    home = folder / "inner" if len(program) == 1 else folder
    home.mkdir(exist_ok=True)
    (home / "program.py").write_text(PROGRAM)
    (home / "neighbour.py").touch()
    expected = finished(sys.executable, *program, *ARGUMENTS)
    actual = finished(*ATTNFUSE_RUN, "--json", *program, *ARGUMENTS)
    assert (actual.returncode, actual.stdout) == (7, expected.stdout), actual.stderr

    rows = json.loads(actual.stderr.splitlines()[-1])["calls"]
    assert all(row["seconds"] > 0 for row in rows)
    assert {(x["step"], x["backend"], x["calls"], *x["k"][2]) for x in rows} == {
        ("forward", "cpu", 7, 3, 9),
        ("forward", "torch", 1, 9, 9),
        ("forward", "cpu", 1, 9, 9),
        ("backward", "cpu", 1, 9, 9),
    }
    assert [x["backend"] for x in rows if "float64" in x["reason"]] == ["torch"]


ENDINGS = {
    "an error": ("raise MemoryError('its own words')", None, 1, "MemoryError: its own words"),
    "an interrupt": ("", signal.SIGINT, -signal.SIGINT, "KeyboardInterrupt"),
    "a signal": ("", signal.SIGTERM, -signal.SIGTERM, ""),
    "its handler": ("signal.signal(15, lambda *_: sys.exit(3))", signal.SIGTERM, 3, "no call"),
}


@pytest.mark.sweep(each=[], always=lambda ending: ending == "an interrupt")
@pytest.mark.parametrize("ending", ENDINGS)
def test_it_ends_as_the_program_does(ending, folder):
    start, sent, status, words = ENDINGS[ending]
    lines = ["import signal, sys, time", "signal.signal(2, signal.default_int_handler)", start]
    (folder / "program.py").write_text("\n".join([*lines, "print(flush=True)", "time.sleep(60)"]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*ATTNFUSE_RUN, "program.py"], **pipes) as process:
        process.stdout.readline()
        if sent is not None:
            process.send_signal(sent)
        errors = process.communicate(timeout=100)[1]
    assert process.returncode == status and words in errors


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give a script"),
        (["missing.py"], 2, "can't open 'missing.py'"),
        (["-m", "missing.inner"], 1, "no module named 'missing.inner'"),
    ],
)
def test_a_missing_program(arguments, status, message, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit) as stop:
        main(["run", *arguments])
    assert stop.value.code == status and message in capsys.readouterr().err


def test_the_table_stays_short_and_loses_no_call():
    totals = tally.Tally(tally.Total)
    for heads in range(1, 31):
        for length in range(100, 200):
            shapes = (1, heads, 1, 64), (1, heads, length, 64)
            backend = ("torch", "why [not]") if heads == 30 else ("cpu",)
            totals[tally.Kind(*shapes, torch.half, "forward", *backend)] = tally.Total(
                2, heads / 1e5
            )
    console = Console(record=True, width=120)
    run._show(run._rows(totals), console)
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert lines[2] == "1x30x1x64 1x30x100..199x64 float16 forward 200 30.0 ms torch (1)"
    assert lines[22:] == ["10 more 2000 55.0 ms", "(1) went to torch: why [not]"]
