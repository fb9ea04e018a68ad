"""`score_mod` through FlexAttention's GPU kernels."""

import pytest
import torch

import attnfuse_ops
from tests.conformance.score_mod_cases import check_score_mod
from tests.conformance.table import TABLE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "name", ["plain", "softcap_window", "mask", "alibi_per_sequence", "packed_with_gaps"]
)
def test_training(name):
    check_score_mod(TABLE[name], torch.float16, True, "flex", "cuda")


def test_under_fullgraph():
    compiled = torch.compile(attnfuse_ops.attention, fullgraph=True)
    check_score_mod(TABLE["sinks"], torch.bfloat16, True, "flex", "cuda", compiled)


def test_flex_is_the_default():
    x = torch.zeros(1, 1, 8, 64, device="cuda", requires_grad=True)
    assert attnfuse_ops.explain(x, x, x, score_mod=lambda score, *_: score).backend == "flex"
