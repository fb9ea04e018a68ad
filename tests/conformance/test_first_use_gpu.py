import pytest
import torch

import attnfuse_core
import attnfuse_ops
from tests.conformance.first_use_cases import check_first_use, checked_strictly
from tests.conformance.table import TABLE, arguments

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["cudnn", "sdpa", "triton"]),
]


@pytest.mark.parametrize("name", ["causal", "decode", "packed", "dropout"])
def test_a_right_backend_passes(name, backend, tmp_path):
    call = arguments(TABLE[name], torch.bfloat16, "cuda")
    check_first_use(call, () if name == "decode" else ("q", "k", "v"), backend, tmp_path, share=1)


def test_a_default_device_fails_no_backend(backend, tmp_path):
    call = arguments(TABLE["causal"], torch.bfloat16, "cuda")
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        check_first_use(call, "qkv", backend, tmp_path, share=1)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def test_a_ban_on_waiting_fails_no_backend(backend, tmp_path):
    call = arguments(TABLE["causal"], torch.bfloat16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        check_first_use(call, "qkv", backend, tmp_path, share=1)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_no_check_runs_under_capture(backend, tmp_path):
    x = torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
    with checked_strictly(backend, "cuda", tmp_path, share=1) as found:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.neg()
            with pytest.raises(attnfuse_core.UnsupportedError, match="being captured"):
                attnfuse_ops.attention(x, x, x, backend=backend)
        assert not found
        expected = attnfuse_ops.attention(x, x, x, backend=backend)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attnfuse_ops.attention(x, x, x, backend=backend)
    graph.replay()
    assert torch.equal(out, expected)
