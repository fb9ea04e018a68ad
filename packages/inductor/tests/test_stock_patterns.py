"""Everything that Inductor's own SDPA patterns describe is fused."""

import inspect

import pytest
import torch
from torch._inductor.fx_passes import fuse_attention as stock

from packages.inductor.tests.harness import noise, run_fused

PATTERNS = {
    name: x for name, x in vars(stock).items() if name.removeprefix("_sfdp_pattern_").isdigit()
}


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_pattern(pattern, batch):
    source, names = inspect.getsource(pattern), inspect.signature(pattern).parameters
    shape = (batch, 4, 4) if pattern is stock._sfdp_pattern_13 else (batch, 4, 4, 4)
    tensors = dict(zip(("query", "key", "value"), noise(*shape, count=3), strict=True))
    tensors["causal_mask"] = torch.ones(4, 4, dtype=torch.bool).tril()
    tensors["attn_mask"] = tensors["attention_mask"] = noise(batch, 1, 1, 4)
    if "attn_mask == 0" in source:
        tensors["attn_mask"] = torch.tensor([[1, 2, 0, 1]] * batch)
    if "float16" in source:
        tensors["value"] = tensors["value"].half()
    given = [name for name in names if name in tensors]
    numbers = {name: 0.0 if "dropout" in name else 0.7 for name in names if name not in tensors}

    def attend(*inputs):
        return pattern(**dict(zip(given, inputs, strict=True)), **numbers)

    # Dynamo does not trace into torch's own modules unless it is told to.
    attend = torch._dynamo.dont_skip_tracing(attend)
    tolerance = 2e-2 if "float16" in source else 2e-4
    fused = run_fused(attend, *(tensors[name] for name in given), tolerance=tolerance)
    assert [site.reason for site in fused.sites] == [None]
