"""What lies at a key that no query of its sequence may see reaches no output and no gradient."""

import functools

import pytest
import torch

import attnfuse_cpu
import attnfuse_ops
from tests.conformance.check import run
from tests.robustness.hidden_keys import KEYS, PADDING, ways_to_hide

BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]


@pytest.mark.sweep(at_least=60)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 71])
@pytest.mark.parametrize("way", ways_to_hide(1))
@pytest.mark.parametrize("build", [*BUILDS, "reference"])
def test_junk_there_changes_nothing(build, way, queries, dtype, monkeypatch):
    torch.manual_seed(0)
    backend = "cpu" if build in BUILDS else build
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build if build in BUILDS else "")
    options, seen = ways_to_hide(queries)[way]
    q, (k, v) = torch.randn(2, 4, queries, 24).to(dtype), torch.randn(2, 2, 2, KEYS, 24).to(dtype)
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0] * 6, dtype=dtype)
    attend = functools.partial(attnfuse_ops.attention, backend=backend, return_lse=True)
    trained = ["q", "k", "v", *options.keys() & {"bias"}]

    def results(k, v):
        return run(attend, {"q": q, "k": k, "v": v, **options}, trained, dtype)

    spoilt = results(k.where(seen[:, None], junk), v.where(seen[:, None], junk))
    for name, clean in results(k, v).items():
        allowed = 8 * torch.finfo(dtype).eps * clean.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(spoilt[name], clean, rtol=0, atol=allowed, msg=name)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_at_a_visible_key_still_shows(name, backend):
    call = {x: torch.randn(1, 1, KEYS, 8) for x in "qkv"}
    call[name][0, 0, 5, 2] = torch.nan
    results = run(
        functools.partial(attnfuse_ops.attention, backend=backend, mask=PADDING),
        call,
        "q",
        torch.float32,
    )
    assert results["out"][..., 2].isnan().all()
    assert results["the gradient of q"].isnan().all()
