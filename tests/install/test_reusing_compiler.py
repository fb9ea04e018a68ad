"""The compiler that the tests of installing use takes an object only for the very same compile."""

import json
import os
import subprocess

import pytest

from tests.install.reusing_compiler import compiler_for_tests


@pytest.fixture
def reuses(tmp_path, monkeypatch):
    """Records one compile, and says whether another takes its object."""
    monkeypatch.delenv("ATTNFUSE_EXHAUSTIVE", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.cc").write_text('#include "a.h"\n')
    (tmp_path / "a.h").write_text("int a = 1;\n")
    (tmp_path / "a.o").write_bytes(b"recorded")
    (tmp_path / "a.o.arguments").write_text(json.dumps(["-O1", "-isystem", "x", "-c", "x/a.cc"]))
    subprocess.run([os.environ["CXX"], "-O1", "-E", "-P", "a.cc", "-o", "a.o.text"], check=True)

    def reuses(*flags):
        compiler = compiler_for_tests(tmp_path, tmp_path)
        subprocess.run([compiler, *flags, "-c", "a.cc", "-o", "new.o"], check=True)
        return (tmp_path / "new.o").read_bytes() == b"recorded"

    return reuses


def test_the_flags_must_be_the_same(reuses):
    assert reuses("-isystem", "elsewhere", "-O1")
    assert not reuses("-O1", "-fwrapv")


def test_the_headers_must_be_the_same(reuses, tmp_path):
    (tmp_path / "a.h").write_text("int a = 2;\n")
    assert not reuses("-O1")
    (tmp_path / "a.h").unlink()
    with pytest.raises(subprocess.CalledProcessError):
        reuses("-O1")


def test_an_exhaustive_run_reuses_nothing(reuses, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_EXHAUSTIVE", "1")
    assert not reuses("-O1")
