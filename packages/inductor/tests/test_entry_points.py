"""The pass where users meet it: torch.compile with Inductor, torch.export, and `report`."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnfuse_inductor
from attnfuse_ops import kernels_in_profile
from packages.inductor.tests.harness import OP, noise, results


class Layer(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.scale, self.cap, self.dropout = 0.3, 2.0, dropout

    def forward(self, q, k, v):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        scores = torch.tanh(q @ k.mT * self.scale / self.cap) * self.cap
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        p = scores.masked_fill(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
        p = torch.nn.functional.dropout(p, self.dropout, self.training)
        return (p @ v).transpose(1, 2).contiguous()


def qkv(length=7):
    return noise(2, 4, length, 8), *noise(2, 2, length, 8, count=2)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def inside_the_op(event):
    return event is not None and ("attnfuse" in event.name or inside_the_op(event.cpu_parent))


def assert_fused_and_right(compiled, eager, inputs, training=True):
    results(compiled, inputs, training)
    with torch.profiler.profile() as profile:
        actual = results(compiled, inputs, training)
    torch.testing.assert_close(actual, results(eager, inputs, training), rtol=1e-4, atol=1e-4)
    assert kernels_in_profile(profile)
    assert all(inside_the_op(event) for event in profile.events() if "bmm" in event.name)


def test_dynamic_training_compiles_once():
    compiled = torch.compile(Layer(), backend="attnfuse", fullgraph=True, dynamic=True)
    assert_fused_and_right(compiled, Layer(), qkv(7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_fused_and_right(compiled, Layer(), qkv(19))


def test_a_changed_cap_is_noticed():
    layer = Layer()
    compiled = torch.compile(layer, backend="attnfuse", dynamic=True)
    for layer.cap in (2.0, 0.5):
        assert_fused_and_right(compiled, layer, qkv(), training=False)


def test_checkpointing_recomputes_the_same_dropout():
    layer = Layer(dropout=0.5)

    def checkpointed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    compiled = [torch.compile(x, backend="attnfuse", fullgraph=True) for x in (checkpointed, layer)]
    assert_fused_and_right(*compiled, qkv())


def test_mode_and_options_reach_inductor():
    seen = []
    options = {"pre_grad_custom_pass": lambda graph: seen.extend(x.target for x in graph.nodes)}
    with torch._inductor.config.patch(force_disable_caches=True):
        torch.compile(Layer(), backend="attnfuse", options=options)(*qkv())
    assert OP in seen
    compiled = torch.compile(Layer(), backend="attnfuse", mode="reduce-overhead")
    assert_fused_and_right(compiled, Layer(), qkv(), training=False)
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(Layer(), backend="attnfuse", options={"no_such_option": 1})(*qkv())


def exported(decompose=False):
    shapes = [{2: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(Layer().eval(), qkv(), dynamic_shapes=shapes)
    return program.run_decompositions() if decompose else program


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("unlift", [False, True])
def test_exported_graphs(decompose, unlift):
    program = exported(decompose)
    graph_module = program.module() if unlift else program.graph_module
    (site,) = attnfuse_inductor.fuse_attention(graph_module).sites
    assert site.fused and {"grouped heads", "softcap"} <= set(site.features)
    assert_fused_and_right(graph_module if unlift else program.module(), Layer(), qkv(12))


def test_sdpa_after_export_has_decomposed_it():
    class Sdpa(torch.nn.Module):
        def forward(self, q, mask):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)

    inputs = noise(2, 3, 7, 8), torch.ones(7, 7, dtype=torch.bool).tril(-1)
    program = torch.export.export(Sdpa(), inputs).run_decompositions()
    assert [site.reason for site in attnfuse_inductor.fuse_attention(program).sites] == [None]
    assert_fused_and_right(program.module(), Sdpa(), inputs)


def test_a_fused_program_runs_in_a_new_process(tmp_path):
    program = exported()
    attnfuse_inductor.fuse_attention(program)
    torch.export.save(program, tmp_path / "fused.pt2")
    torch.save((qkv(12), Layer()(*qkv(12))), tmp_path / "case.pt")
    script = f"""
import attnfuse_ops, sys, torch
assert not {{"sympy", "torch._dynamo", "torch._inductor"}} & set(sys.modules), "a costly import"
module = torch.export.load(r"{tmp_path}/fused.pt2").module()
inputs, expected = torch.load(r"{tmp_path}/case.pt")
torch.testing.assert_close(module(*inputs), expected)
print(module.graph)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "attnfuse.attention_forward" in done.stdout, done.stderr


def test_report_counts_each_layer_across_graph_breaks():
    layer = Layer()

    def model(q, k, v):
        for _ in range(3):
            q = layer(q, k, v).transpose(1, 2)
            torch._dynamo.graph_break()
        return q

    for _ in range(2):
        report = attnfuse_inductor.report(model, *qkv())
        assert [site.fused for site in report.sites] == [True] * 3
    assert f"{__file__}:" in str(report) and "fused 3 of 3" in str(report)
    assert report.sites[0].features == ("grouped heads", "causal", "softcap")
