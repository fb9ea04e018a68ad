"""The device of a GPU test that `tools/gpu_check --rehearse` can also run on the CPU."""

import os

import pytest
import torch

REHEARSAL = "ATTNFUSE_REHEARSAL" in os.environ
DEVICE = "cpu" if REHEARSAL else "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_gpu_or_rehearsal = [] if REHEARSAL else [needs_gpu]
