from types import SimpleNamespace

import pytest
import torch

from attnfuse_cudnn.torch_private import current_stream


def test_a_cpu_tensor_has_the_null_stream():
    assert current_stream(torch.ones(1)) == 0


def test_the_stream_is_torchs_current_one():
    if torch.cuda.is_available():
        x = torch.ones(1, device="cuda")
        with torch.cuda.stream(side := torch.cuda.Stream()):
            assert current_stream(x) == side.cuda_stream
        assert current_stream(x) == torch.cuda.current_stream().cuda_stream != side.cuda_stream
    elif torch.backends.cuda.is_built():
        # All that shows without a GPU: torch takes the device's index, and goes on to ask CUDA.
        with pytest.raises(RuntimeError, match=r"(?i)driver|no CUDA GPUs|device index"):
            current_stream(SimpleNamespace(is_cuda=True, get_device=lambda: 0))
    else:
        pytest.skip("this torch has no CUDA")
