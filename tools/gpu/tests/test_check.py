import json
import subprocess
import sys
import time

import pytest

from tools.gpu import main, steps
from tools.gpu.report import markdown

MACHINE = {"device": "CPU", "torch": "", "cudnn": "", "copy_bytes_per_second": 1}
ENDED = {"rehearsal": True, "machine": MACHINE, "ended": True}
FAULTY = """
import os, time, pytest
@pytest.mark.parametrize("n", range(6))
def test_fine(n): pass
def test_wrong(): assert 1 == 2
def test_skipped(): pytest.skip("a reason")
def test_crash(): os.abort()
def test_hang(): time.sleep(600)
"""

# More faults than the four for each worker after which xdist gives up by default.
LOSING_THE_CONTEXT = """
import sys, types, pytest
faults = []
def synchronize():
    if faults: raise RuntimeError("an illegal memory access")
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
@pytest.mark.parametrize("n", range(6))
def test_fine(n): synchronize()
@pytest.mark.parametrize("n", range(5))
def test_fault(n): faults.append(n)
"""


def test_a_rehearsal(tmp_path):
    chosen = "exact_plans.*-float16-packed_causal|side_streams.whole|backend.triton-decode|^host"
    flags = ["--rehearse", "--jobs=1", "--out", tmp_path, "-k", chosen]
    subprocess.run([sys.executable, "-m", "tools.gpu.main", *flags], check=True)

    results = json.loads((tmp_path / "results.json").read_text())
    ours = [row["outcome"] for row in results["tests"] if "cudnn" in row["name"]]
    assert sorted(ours) == ["passed", "passed", "skipped"]
    (row,) = results["benchmarks"]
    assert row["seconds"].keys() == {"attnfuse cpu", "attnfuse sdpa", "sdpa flash"}
    assert "runs on cuda" in row["not_timed"]["attnfuse cudnn"]
    table = (tmp_path / "results.md").read_text()
    assert "rehearsal" in table
    assert "|  | triton |\n| --- | --: |\n| first tests | 1 passed |" in table
    assert "test_verdict_gpu" in results["tests"][0]["name"]
    assert f"| {row['name']} |" in table


def test_the_cpu_step_puts_its_table_in_the_report(tmp_path):
    flags = ["--rehearse", "--steps", "cpu", "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "tools.gpu.main", *flags], check=True)
    report = (tmp_path / "results.md").read_text()
    assert "## The CPU kernel" in report and "geometric mean" in report


def run_faulty(tmp_path, monkeypatch, pattern, seconds, source=FAULTY, jobs=1):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_faulty_gpu.py").write_text(source)
    monkeypatch.setattr(steps, "ROOT", tmp_path)
    run = steps.Run(tmp_path, tmp_path, pattern, jobs, rehearse=True)
    steps.tests(run, time.monotonic() + seconds, first=False)
    rows = run.rows("tests")
    return rows, {row["name"].partition("::test_")[2]: row["outcome"] for row in rows}


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_crash_hides_no_other_case(tmp_path, monkeypatch, jobs):
    rows, outcomes = run_faulty(tmp_path, monkeypatch, "fine|wrong|skipped|crash", 600, jobs=jobs)
    faults = {"wrong": "failed", "skipped": "skipped", "crash": "unfinished"}
    assert outcomes == {f"fine[{n}]": "passed" for n in range(6)} | faults
    table = markdown(ENDED | {"tests": rows})
    assert "| Tests | 0 failed | 1 failed | 8 of 9 | no |" in table
    assert "| tests/test_faulty_gpu.py | 6 | 1 | 1 | 1 |" in table
    assert "test_wrong`: assert 1 == 2" in table


def test_the_deadline_ends_a_hang(tmp_path, monkeypatch):
    _, outcomes = run_faulty(tmp_path, monkeypatch, "hang", 5)
    assert list(outcomes.values()) == ["unfinished"]


def test_a_lost_context_fails_its_own_case_alone(tmp_path, monkeypatch):
    rows, outcomes = run_faulty(tmp_path, monkeypatch, "", 600, LOSING_THE_CONTEXT)
    faults = {f"fault[{n}]": "failed" for n in range(5)}
    assert outcomes == {f"fine[{n}]": "passed" for n in range(6)} | faults
    assert all("illegal memory" in row["detail"] for row in rows if row["outcome"] == "failed")


def test_a_run_that_is_killed_keeps_what_it_knew(tmp_path, monkeypatch):
    """The third case to start kills the whole run, as the deadline would."""
    source = """
import os, pathlib, signal, time, pytest
started = []
@pytest.mark.parametrize("n", range(5))
def test_it(n):
    started.append(n)
    while len(started) == 3:
        if pathlib.Path("tests.jsonl").read_text().count("crashed") == 3:
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.05)
"""
    rows, _ = run_faulty(tmp_path, monkeypatch, "", 600, source)
    cases = sorted((row["outcome"], row["detail"]) for row in rows if row["name"] != "pytest")
    assert cases == [
        *[("passed", "")] * 2,
        ("unfinished", "it crashed or ran out of time"),
        *[("unfinished", "not started")] * 2,
    ]


@pytest.mark.parametrize(
    ("source", "name"),
    [("import no_such_module", "tests/test_faulty_gpu.py"), ("import os; os.abort()", "pytest")],
)
def test_a_file_that_cannot_be_collected_fails(tmp_path, monkeypatch, source, name):
    rows, _ = run_faulty(tmp_path, monkeypatch, "", 600, source)
    assert [(row["name"], row["outcome"]) for row in rows] == [(name, "failed")]


def timed(variant, **seconds):
    seconds = {name.replace("_", " "): x for name, x in seconds.items()}
    about = {"variant": variant, "first": True, "chosen": "attnfuse a", "flop": 4e12, "kv_bytes": 1}
    return {"name": f"{variant} 1x2", "outcome": "passed", "seconds": seconds, **about}


def test_targets_hold_the_chosen_backend_to_its_worst_workload():
    rows = [
        timed("causal", attnfuse_a=1, sdpa_flash=2),
        timed("plain", attnfuse_a=2, attnfuse_b=1, sdpa_flash=3, sdpa_cudnn=1.9),
        timed("gemma", attnfuse_a=1, flex=1.2),
        timed("decode", attnfuse_a=1.1),
        timed("decode", attnfuse_b=1),  # The chosen one was wrong, and so was not timed.
    ]
    table = markdown(ENDED | {"benchmarks": rows})
    assert "best SDPA | 0.97x | 0.95x | 2 of 2 | no |" in table
    assert "Flex | 1.15x | 1.20x | 1 of 1 | yes |" in table
    assert "bandwidth | 0.80x | 0.91x | 1 of 2 | not known |" in table
    assert "| plain 1x2 | 2 TFLOP/s | 4 TFLOP/s |" in table


def test_results_are_saved_in_the_middle_of_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "SECONDS_BETWEEN_SAVES", 0.01)
    run, deadline = steps.Run(tmp_path, tmp_path, "", 1, True), time.monotonic() + 60
    run.note("tests", "of an earlier run", "failed", "")
    with main.saving(run, ["tests"], dict(ENDED)):
        run.note("tests", "test_it.py", "passed", "")
        while "test_it.py" not in (table := (tmp_path / "results.md").read_text()):
            assert time.monotonic() < deadline
    assert "had not ended" in table
    assert "| Tests | 0 failed | 0 failed | 1 of 1 | not known |" in table
