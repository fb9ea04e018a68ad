import json
import subprocess
import sys
import time

from tools.gpu import steps
from tools.gpu.report import markdown

FAULTY = """
import os, time, pytest
@pytest.mark.parametrize("n", range(6))
def test_fine(n): pass
def test_wrong(): assert 1 == 2
def test_skipped(): pytest.skip("a reason")
def test_crash(): os.abort()
def test_hang(): time.sleep(600)
"""


def test_a_rehearsal(tmp_path):
    chosen = "exact_plans.*-float16-packed_causal|side_streams.whole|^host"
    flags = ["--rehearse", "--jobs=1", "--out", tmp_path, "-k", chosen]
    subprocess.run([sys.executable, "-m", "tools.gpu.main", *flags], check=True)

    results = json.loads((tmp_path / "results.json").read_text())
    ours = [row["outcome"] for row in results["tests"] if "cudnn" in row["name"]]
    assert ours == ["passed", "passed", "skipped"]
    (row,) = results["benchmarks"]
    assert row["seconds"].keys() == {"attnfuse cpu", "attnfuse sdpa", "sdpa flash"}
    assert "runs on cuda" in row["not_timed"]["attnfuse cudnn"]
    table = (tmp_path / "results.md").read_text()
    assert "rehearsal" in table
    assert f"| {row['name']} |" in table


def run_faulty(tmp_path, monkeypatch, pattern, seconds):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_faulty_gpu.py").write_text(FAULTY)
    monkeypatch.setattr(steps, "ROOT", tmp_path)
    run = steps.Run(tmp_path, tmp_path, pattern, jobs=1, rehearse=True)
    rows = steps.tests(run, time.monotonic() + seconds)
    return rows, {row["name"].partition("::test_")[2]: row["outcome"] for row in rows}


def test_a_crash_hides_no_other_case(tmp_path, monkeypatch):
    rows, outcomes = run_faulty(tmp_path, monkeypatch, "fine|wrong|skipped|crash", 600)
    faults = {"wrong": "failed", "skipped": "skipped", "crash": "unfinished"}
    assert outcomes == {f"fine[{n}]": "passed" for n in range(6)} | faults
    machine = {"device": "CPU", "torch": "", "cudnn": "", "copy_bytes_per_second": 1}
    table = markdown({"rehearsal": True, "machine": machine, "tests": rows})
    assert "| tests/test_faulty_gpu.py | 6 | 1 | 1 | 1 |" in table
    assert "test_wrong`: assert 1 == 2" in table


def test_the_deadline_ends_a_hang(tmp_path, monkeypatch):
    _, outcomes = run_faulty(tmp_path, monkeypatch, "hang", 5)
    assert list(outcomes.values()) == ["unfinished"]
