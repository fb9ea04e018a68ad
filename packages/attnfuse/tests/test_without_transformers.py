"""With no transformers at all, only what needs it fails, and says so."""

import json
import subprocess
import sys

LAUNCH = """
import runpy, sys
sys.modules["transformers"] = None  # Python then says that there is no such module.
runpy.run_module("attnfuse", run_name="__main__")
"""

PROGRAM = """
import pytest, torch, attnfuse, attnfuse_cli

model, x = torch.nn.TransformerEncoderLayer(16, 2, dropout=0), torch.randn(5, 2, 16)
assert attnfuse.optimize(model).changed
model(x)
with pytest.raises(ImportError, match="found none. Run: pip install --upgrade transformers"):
    attnfuse.register_transformers()
assert attnfuse_cli.main(["compare"]) == attnfuse_cli.main(["decode"]) == 1
"""


def test_run_and_optimize_work_and_the_rest_says_what_to_install(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-c", LAUNCH, "run", "--json", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *_, compare, decode, report = done.stderr.splitlines()
    assert compare.endswith("Run: pip install transformers")
    assert decode.endswith("Run: pip install --upgrade transformers")
    assert [x["backend"] for x in json.loads(report)["calls"]] == ["cpu"]
