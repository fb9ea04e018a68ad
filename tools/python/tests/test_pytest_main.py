import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tools.python import pytest_main

TWENTY_CASES = "@pytest.mark.parametrize('n', range(20))\ndef test_case(n): pass"


@pytest.fixture
def run(tmp_path):
    """Runs some source as Bazel would, and gives the process and the names of its cases."""

    def run(source, **variables):
        (tmp_path / "test_sample.py").write_text(f"import pytest\n{source}\n")
        report = tmp_path / "report.xml"
        env = {"TEST_TMPDIR": str(tmp_path), "XML_OUTPUT_FILE": str(report), **variables}
        command = [sys.executable, os.path.abspath(pytest_main.__file__), "test_sample.py"]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return process, [case.get("name") for case in ElementTree.parse(report).iter("testcase")]

    return run


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test_a(): pass\ndef test_b(): pytest.skip()", True),
        ("def test_a(): pass\ndef test_b(): assert False", False),
        ("def test_a(): pytest.skip()", False),
        ("pytest.skip(allow_module_level=True)", False),
    ],
)
def test_a_target_needs_a_pass_and_no_failure(run, source, passes):
    process, _ = run(source)
    assert (process.returncode == 0) == passes


def test_shards_run_each_case_once(run, tmp_path):
    status = tmp_path / "status"
    sharded = {"TEST_TOTAL_SHARDS": "2", "TEST_SHARD_STATUS_FILE": str(status)}
    first, second = (run(TWENTY_CASES, TEST_SHARD_INDEX=i, **sharded)[1] for i in "01")
    assert first and second and status.exists()
    assert sorted(first + second) == sorted(f"test_case[{n}]" for n in range(20))


def test_bazels_filter_selects_cases(run):
    assert run(TWENTY_CASES, TESTBRIDGE_TEST_ONLY="17")[1] == ["test_case[17]"]


SWEEP = """
@pytest.mark.sweep({})
@pytest.mark.parametrize("size", [[1], [2], [3]], ids="123")
@pytest.mark.parametrize("letter", "abcde")
def test_sweep(letter, size): pass

@pytest.mark.parametrize("n", range(2))
def test_plain(n): pass
"""
PLAIN = ["test_plain[0]", "test_plain[1]"]


def swept(names):
    """The letter and the size of each case of SWEEP."""
    return [tuple(name[-4:-1].split("-")) for name in names if name not in PLAIN]


def test_a_sample_holds_every_value_and_is_the_same_each_time(run):
    process, names = run(SWEEP.format(""), PYTHONHASHSEED="1")
    letters, sizes = zip(*swept(names), strict=True)
    assert (sorted(letters), set(sizes), names[-2:]) == ([*"abcde"], {*"123"}, PLAIN)
    assert "7 passed, 10 deselected" in process.stdout
    assert run(SWEEP.format(""), PYTHONHASHSEED="2")[1] == names


@pytest.mark.parametrize(
    ("arguments", "count"),
    [("each=['size']", 3), ("each=[]", 1), ("at_least=9", 9), ("at_least=99", 15)],
)
def test_the_size_of_a_sample(run, arguments, count):
    assert len(swept(run(SWEEP.format(arguments))[1])) == count


def test_a_case_can_be_kept_out_of_the_draw(run):
    _, names = run(SWEEP.format("each=[], always=lambda letter, size: letter == 'c'"))
    assert swept(names) == [("c", size) for size in "123"]


@pytest.mark.parametrize(
    "variable", [{"ATTNFUSE_EXHAUSTIVE": "1"}, {"TESTBRIDGE_TEST_ONLY": "sweep"}]
)
def test_an_exhaustive_or_filtered_run_is_not_sampled(run, variable):
    assert len(swept(run(SWEEP.format(""), **variable)[1])) == 15


def test_shards_share_one_sample(run, tmp_path):
    sharded = {"TEST_TOTAL_SHARDS": "2", "TEST_SHARD_STATUS_FILE": str(tmp_path / "status")}
    first, second = (run(SWEEP.format(""), TEST_SHARD_INDEX=i, **sharded)[1] for i in "01")
    assert sorted(first + second) == sorted(run(SWEEP.format(""))[1])


@pytest.mark.parametrize(
    ("second", "variables", "passes", "cases"),
    [
        ("def test_b(): assert not hasattr(pytest, 'mark_of_a')", {}, True, ["test_a", "test_b"]),
        ("def test_b(): pytest.skip()", {}, False, ["test_a", "test_b"]),
        ("def test_b(): __import__('os').abort()", {}, False, ["test_a"]),
        ("def test_b(): assert False", {"TESTBRIDGE_TEST_ONLY": "test_a"}, True, ["test_a"]),
    ],
)
def test_files_that_run_together_are_judged_and_kept_apart(
    second, variables, passes, cases, tmp_path
):
    sources = {"test_1.py": "def test_a(): pytest.mark_of_a = 1", "test_2.py": second}
    for name, source in sources.items():
        (tmp_path / name).write_text(f"import pytest\n{source}\n")
    (tmp_path / "torch" / "_inductor").mkdir(parents=True)  # The real one takes seconds.
    for module in ("__init__", "_dynamo", "_inductor/compile_fx"):
        (tmp_path / "torch" / f"{module}.py").touch()
    report = tmp_path / "report.xml"
    env = {"TEST_TMPDIR": str(tmp_path), "XML_OUTPUT_FILE": str(report), "PYTHONPATH": "."}
    command = [sys.executable, os.path.abspath(pytest_main.__file__), "--each", *sources]
    process = subprocess.run(command, cwd=tmp_path, env=env | variables, capture_output=True)
    assert (process.returncode == 0) == passes
    assert [case.get("name") for case in ElementTree.parse(report).iter("testcase")] == cases
