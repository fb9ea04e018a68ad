"""Marks for cases that only some torches can run."""

import pytest
import torch

needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace"
)
