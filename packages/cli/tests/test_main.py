"""What the command answers before it has a subcommand to run."""

import subprocess
import sys
from importlib import metadata

import pytest

from attnfuse_cli import COMMANDS, main

# As the script that pip installs does, but importing torch would fail.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from attnfuse_cli import main
sys.exit(main())
"""


def answer(*words):
    command = [sys.executable, "-c", WITHOUT_TORCH, *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_lists_every_command_without_torch():
    done = answer("--help")
    assert done.returncode == 0, done.stderr
    assert all(f"    {name}  " in done.stdout for name in COMMANDS)


def test_version_needs_no_torch():
    done = answer("--version")
    assert (done.returncode, done.stdout) == (0, f"attnfuse {metadata.version('attnfuse')}\n")


@pytest.mark.parametrize(("words", "error"), [([], "required"), (["rnu"], "invalid choice")])
def test_a_wrong_command_needs_no_torch(words, error):
    done = answer(*words)
    assert done.returncode == 2
    assert error in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "--json" in capsys.readouterr().out
