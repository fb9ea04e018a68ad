"""Once pip has installed the example, attnfuse uses it with no further word."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

USE_IT = """
import torch, attnfuse

def call(keys, **more):
    q, (k, v) = torch.randn(2, 3, 1, 8), torch.randn(2, 2, 3, keys, 8)
    with torch.profiler.profile() as profile:
        out = attnfuse.attention(q, k, v, **more)
    torch.testing.assert_close(out, attnfuse.attention(q, k, v, **more, backend="reference"))
    print(*[event.name for event in profile.events() if event.name.startswith("attnfuse[")])

call(256, softcap=2.0)
call(257, softcap=2.0)
call(9, sinks=torch.ones(3))
"""


def test_it_is_found_and_gets_the_calls_that_it_is_best_at(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(Path(__file__).parent.parent, project)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--no-deps", "--target", site, project], check=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    ran = subprocess.check_output([sys.executable, "-c", USE_IT], env=env, text=True).splitlines()
    assert ran[0] == "attnfuse[one_query:two products]"
    assert [name.partition(":")[0] for name in ran[1:]] == ["attnfuse[cpu"] * 2
