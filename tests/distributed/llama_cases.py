"""A small Llama of transformers', head-sharded by torch's own tensor parallelism."""

import copy

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import attnfuse_inductor
import attnfuse_ops
from attnfuse_ops import kernels_in_profile
from tests.distributed.world import device, mesh_of

LAYERS = 1
CONFIG = transformers.LlamaConfig(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=LAYERS,
    num_attention_heads=8,
    num_key_value_heads=4,
    initializer_range=0.2,  # Large enough that attention is far from an average.
)
Llama = transformers.LlamaForCausalLM
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def _models(attention):
    """The whole model, a sharded copy, and some tokens."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    whole = Llama._from_config(copy.copy(CONFIG), attn_implementation=attention).to(device())
    plan = {f"model.layers.*.self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    sharded = parallelize_module(copy.deepcopy(whole), mesh_of(2), plan)
    return whole, sharded, torch.randint(64, (2, 12)).to(device())


def _rewriting(graphs):
    """The rewriter without Inductor, which takes most of a compile's time."""

    def backend(graph_module, example_inputs):
        sites = attnfuse_inductor.fuse_attention(graph_module).sites
        assert [site.fused for site in sites] == [True] * LAYERS, sites
        graphs.append(graph_module)
        return graph_module

    return backend


def check_inductor():
    whole, sharded, tokens = _models("eager")
    compiled = torch.compile(sharded, backend="attnfuse", fullgraph=True)
    with torch.no_grad():
        expected = whole(tokens, use_cache=False).logits
        torch.testing.assert_close(compiled(tokens, use_cache=False).logits, expected, **CLOSE)
        with torch.profiler.profile() as profile:
            compiled(tokens, use_cache=False)
    assert kernels_in_profile(profile).total() == LAYERS


def check_training(attention):
    (whole, sharded, tokens), graphs = _models(attention), []
    compiled = torch.compile(sharded, backend=_rewriting(graphs), fullgraph=True)
    for model in (whole, compiled):
        model(tokens, use_cache=False).logits.square().mean().backward()
    assert len(graphs) == 1
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        torch.testing.assert_close(grad, theirs.grad, **CLOSE)


def _decode(step, tokens):
    """The logits of a prompt of 8 tokens, and then of the rest one by one."""
    positions = torch.arange(tokens.shape[1], device=tokens.device).split([8, 1, 1, 1, 1])
    return torch.cat([step(tokens[:, at], at[None]) for at in positions], dim=1)


@torch.no_grad()
def check_decoding_on_kv_caches(compiler):
    """Each rank caches its own two KV heads."""

    def attend(module, q, k, v, mask, **_):
        return attnfuse_ops.attention(q, k, v, causal=True, cache=module.cache).transpose(
            1, 2
        ), None

    transformers.AttentionInterface.register("on_kv_caches", attend)
    whole, sharded, tokens = _models("eager")
    sharded.config._attn_implementation = "on_kv_caches"
    for layer in sharded.model.layers:
        layer.self_attn.cache = attnfuse_ops.KVCache(
            2, 16, 2, 8, dtype=torch.float32, device=device()
        )

    def step(new, positions):
        return sharded(new, position_ids=positions, use_cache=False).logits

    actual = _decode(torch.compile(step, backend=compiler, fullgraph=True, dynamic=False), tokens)
    torch.testing.assert_close(actual, whole(tokens).logits, **CLOSE)


@torch.no_grad()
def check_decoding_on_transformers_cache():
    (whole, sharded, tokens), graphs = _models("sdpa"), []
    cache = transformers.StaticCache(CONFIG, max_cache_len=16)

    def step(new, positions):
        return sharded(new, position_ids=positions, past_key_values=cache).logits

    compiled = torch.compile(step, backend=_rewriting(graphs), fullgraph=True, dynamic=False)
    actual = _decode(lambda new, at: (step if len(at[0]) > 1 else compiled)(new, at), tokens)
    torch.testing.assert_close(actual, whole(tokens).logits, **CLOSE)
    assert len(graphs) == 1
