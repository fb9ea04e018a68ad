"""The twins of test_flash_backward.py and test_offloading.py."""

import pytest
import torch

import attnfuse_ops
from tests.conformance.check import check, run
from tests.conformance.offloading_cases import HOOKS, ROWS, check_offloading
from tests.conformance.table import TABLE, arguments, with_flash_backward

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "name", ["plain", "causal", "causal_more_keys", "grouped", "sbhd", "head_dim_192_128"]
)
def test_flash_backward_after_cudnn(name):
    check(with_flash_backward(TABLE[name]), torch.bfloat16, True, "cudnn", "cuda")


def test_flash_backward_compiled():
    call = arguments(with_flash_backward(TABLE["grouped"]), torch.float16, "cuda")
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True)
    with torch.profiler.profile() as profile:
        actual = run(compiled, call, "qkv", torch.float16)
    assert "aten::_flash_attention_backward" in {event.name for event in profile.events()}
    expected = run(attnfuse_ops.attention, call, "qkv", torch.float16)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("compiler", [None, "inductor"])
@pytest.mark.parametrize("name", ROWS)
def test_offloading(name, compiler, hooks):
    check_offloading(name, hooks, compiler, torch.float16, "cuda")
