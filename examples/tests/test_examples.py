"""Every example runs as a script. Each checks its own results."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parent.parent.glob("*.py"))
VARIANTS = sorted(Path(__file__).parent.parent.glob("variants/*.py"))
# Inductor takes over a minute for a real model, so these also run with Dynamo's graph as it is.
SLOW = [path for path in EXAMPLES if path.stem == "decode_compiled"]
WITHOUT_INDUCTOR = """
import runpy, sys, torch
torch.compiler.set_stance(force_backend="eager")
runpy.run_path(sys.argv[1], run_name="__main__")
"""
CASES = {path.stem: (path, []) for path in EXAMPLES}
CASES |= {f"{path.stem}-without_inductor": (path, ["-c", WITHOUT_INDUCTOR]) for path in SLOW}


@pytest.mark.sweep(each=[], always=lambda example, runner: example not in SLOW or runner)
@pytest.mark.parametrize(("example", "runner"), CASES.values(), ids=CASES)
def test_example(example, runner, tmp_path):
    command = [sys.executable, *runner, example]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout


@pytest.mark.filterwarnings("error::attnfuse.FallbackWarning")
@pytest.mark.parametrize("example", VARIANTS, ids=lambda path: path.stem)
def test_a_variant_prints_the_picture_in_its_docstring(example, capsys):
    names = runpy.run_path(str(example))
    assert names["__doc__"].endswith("\n\n" + capsys.readouterr().out)
