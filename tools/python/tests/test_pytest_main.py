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
