"""How `pip install .` finds its compiler and link flags, and what it says if it can't."""

import os
import runpy
import subprocess
import sys

import pytest

NATIVE = runpy.run_path("tools/packaging/native_setup.py")


def add_program(folder, name, status=0):
    (folder / name).write_text(f"#!/bin/sh\nexit {status}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path


def test_cxx_comes_before_gcc_which_comes_before_clang(programs, monkeypatch):
    for name in ("clang++", "g++"):
        add_program(programs, name)
        assert NATIVE["find_compiler"]() == [name]
    add_program(programs, "ccache")
    monkeypatch.setenv("CXX", "ccache clang++")
    assert NATIVE["find_compiler"]() == ["ccache", "clang++"]


@pytest.mark.parametrize(
    ("system", "variables", "advice"),
    [
        ("Linux", {}, "Install g++ or clang++, as with `apt install g++`"),
        ("Darwin", {}, "Install g++ or clang++, as with `xcode-select --install`"),
        ("Windows", {}, "Install attnfuse inside WSL"),
        ("Linux", {"CXX": "g++-99"}, "Set CXX to a g++ or clang++ that is installed"),
    ],
)
def test_the_only_line_of_output_says_what_to_do(programs, system, variables, advice):
    add_program(programs, "clang++", status=1)  # like the stub on a Mac without Xcode's tools
    script = f"import platform, runpy; platform.system = lambda: {system!r}; "
    script += "runpy.run_path('setup.py', run_name='__main__')"
    command = [sys.executable, "-c", script, "--version"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = (done.stdout + done.stderr).splitlines()
    assert line.startswith(advice)


def test_missing_headers_are_named(programs, monkeypatch):
    add_program(programs, "g++")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(programs))
    with pytest.raises(SystemExit, match="Install Python's headers"):
        NATIVE["find_compiler"]()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("x86_64-linux-gnu-gcc -shared -Wl,-O1", "-shared -Wl,-O1"),
        ("ccache gcc -shared -L/opt/python/lib -Wl,-rpath,/opt/python/lib", "-shared"),
        ("gcc -pthread -B /opt/conda/compiler_compat -shared", "-pthread -shared"),
        ("gcc -shared -Xlinker -rpath -Xlinker /opt/lib -Wl,-rpath -Wl,/opt/lib", "-shared"),
        (
            "clang -bundle -undefined dynamic_lookup -arch arm64 -arch x86_64 -isysroot /a.sdk -g",
            "-bundle -undefined dynamic_lookup -g",
        ),
    ],
)
def test_link_flags_are_pythons_without_its_machines_paths(command, flags):
    assert NATIVE["link_flags"](command) == flags.split()
