"""What `import attnfuse` leaves alone."""

import subprocess
import sys

SCRIPT = """
import importlib.util, sys, torch, attnfuse, attnfuse.hf

slow = {"sympy", "torch._dynamo", "torch._inductor", "torch.distributed.tensor", "transformers"}
assert not slow & set(sys.modules)
assert importlib.util.find_spec("flash_attn") is None
attnfuse.attention(*torch.randn(3, 1, 1, 4, 8))
assert "triton" not in sys.modules
"""


def test_it_imports_nothing_slow_and_stands_in_for_nothing():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
