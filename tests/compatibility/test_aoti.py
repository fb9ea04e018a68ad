"""Every op in an AOTInductor package, which calls it through an executor of its own.

A package takes long to compile, so each holds many calls.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.export import Dim
from torch.nn.attention.flex_attention import BlockMask
from torch.testing import assert_close

import attnfuse
from attnfuse.flash_attn import flash_attn_with_kvcache
from attnfuse_hf.packing import sequence_offsets
from tests.compatibility import programs

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse.FallbackWarning")
OPS = torch.ops.attnfuse


CACHE_OPS = {"attention_cached", "attention_compact", "attention_centered"}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def packaged(module, example, dynamic_shapes, folder, ops):
    program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=dynamic_shapes)
    named = {node.target.name() for node in program.graph.nodes if hasattr(node.target, "name")}
    assert {f"attnfuse::{name}" for name in ops} <= named
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "a.pt2"))
    return torch._inductor.aoti_load_package(path)


def check(package, module, *inputs):
    results = []
    for run in (package, module):
        torch.manual_seed(0)
        results.append(run(*inputs))
    for name, expected in results[1].items():
        assert_close(results[0][name], expected, msg=lambda why, name=name: f"{name}: {why}")


def qkv(batch, tokens):
    return tuple(torch.randn(batch, heads, tokens, 8) for heads in (4, 2, 2))


class Stateless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(4, 99))
        one = torch.ones(1, 1, 1, dtype=torch.int32)
        self.blocks = BlockMask.from_kv_blocks(
            one, one[None] * 0, BLOCK_SIZE=2**30, mask_mod=lambda b, h, i, j: i + h >= j
        )
        self.core = attnfuse.DotProductAttention(
            4, 8, 2, 0.25, "bshd", "padding_causal", get_rng_state_tracker=programs.RngTracker
        )

    def forward(self, q, k, v, eight, lens):
        attention, tokens = attnfuse.attention, q.shape[2]
        positions, heads = torch.arange(tokens), self.table[:, 0]
        bias, real = self.table[:, None, positions], positions < lens[:, None]
        rows = [x.transpose(1, 2) for x in (q, k, v)]
        offsets = sequence_offsets(positions.expand(q.shape[0], -1) // 3)
        near = attnfuse.SparseMask.from_ranges(positions // 2, positions + 1, tokens)
        early = attnfuse.SparseMask.from_ranges(positions * 0, positions * 0 + 1, tokens)
        eights = [eight] * 3
        out, lse = OPS.attention_forward(q, k, v, [], causal=True)
        call = None, None, q, k, v, []
        group = dist.group.WORLD.group_name
        ring = {"group": group, "rank": 0, "size": 1, "strategy": "ring", "order": "contiguous"}
        shards = q, k, v, None, None, None
        ring_results = OPS.context_parallel_forward(*shards, **ring)
        return {
            "ring": ring_results,
            "ring_backward": OPS.context_parallel_backward(
                q, None, *ring_results, *shards, **ring, gradients="k,v"
            ),
            "rank": OPS.rank_in(q, group),
            "plain": attention(q, k, v),
            "drop_in": attnfuse.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            "traced_drop_in": OPS.scaled_dot_product_attention(
                q, k, v, None, 0.0, True, None, True, "top_left"
            ),
            "numbers": attention(
                q, k, v, scale=1e-30, softcap=3e38, window=(2**62, 0), backend="cpu,reference"
            ),
            "symbolic_window": attention(q, k, v, window=(tokens // 2, None), return_lse=True),
            "terms": attention(q, k, v, bias=bias, alibi=heads, sinks=heads, align="top_left"),
            "padded": attention(q, k, v, mask=real[:, None, None], q_lens=lens, dropout=0.25),
            "reset": OPS.attention_forward(
                q, k, v, [bias, bias], mask=real[:, None, None], reset_after=1
            ),
            "packed": attention(
                *(x.flatten(0, 1) for x in rows),
                layout="thd",
                cu_seqlens_q=offsets,
                cu_seqlens_kv=offsets,
                max_seqlen_q=tokens,
                max_seqlen_kv=tokens,
            ),
            "paged": attention(q, k, v, page_table=lens[:, None] * 0, kv_lens=lens),
            "flash": flash_attn_with_kvcache(*rows, cache_leftpad=lens - 1, num_splits=1),
            "sparse": attention(q, k, v, mask=near | early),
            "flex": attnfuse.flex_attention(q, k, v, block_mask=self.blocks, enable_gqa=True),
            "score_mod": attention(q, k, v, score_mod=lambda s, b, h, i, j: s + self.table[h, j]),
            "no_captures": attention(q, k, v, score_mod=lambda s, b, h, i, j: s.tanh()),
            "fp8": attention(*eights, descale=(0.5, 0.25, 2.0)),
            "stored_fp8": OPS.attention_fp8(heads[:3].abs(), torch.float16, *eights, [])[0],
            "int8": attention(q, *((30 * x).to(torch.int8) for x in (k, v)), descale=(1, 0.1, 0.2)),
            "weights": attnfuse.attention_weights(q, k, kv_lens=lens),
            "te": self.core(*rows, ~real[:, None, None]),
            "backward": OPS.attention_backward(
                q, None, out, lse, q, k, v, [], causal=True, gradients="q,v"
            ),
            "no_directions": OPS.attention_derivative("k", [], q, *call[1:]),
            "second": OPS.attention_derivative("q/k", [q], q, *call[1:]),
            "tangents": OPS.attention_with_tangents("q/grad_out", [q], *call),
            "forward_mode": OPS.attention_in_forward_mode(q, k, v, []),
        }


def stateless_inputs(tokens, *lens):
    q, k, v = qkv(len(lens), tokens)
    return q, k, v, q.to(torch.float8_e4m3fn), torch.tensor(lens)


def test_stateless_ops_at_any_size(tmp_path, one_rank):
    module, batch, tokens = Stateless(), Dim.DYNAMIC, Dim.DYNAMIC
    shapes = (*[{0: batch, 2: tokens}] * 4, {0: batch})
    ops = {x[10:] for x in torch._C._dispatch_get_all_op_names() if x.startswith("attnfuse::")}
    ops -= CACHE_OPS
    package = packaged(module, stateless_inputs(7, 7, 2, 5), shapes, tmp_path, ops)
    check(package, module, *stateless_inputs(40, 9, 40))
    with torch.inference_mode():
        check(package, module, *stateless_inputs(5, 1, 2, 3, 4, 5))


class Decoder(torch.nn.Module):
    KINDS = {  # noqa: RUF012
        "dense": {},
        "paged": {"page_size": 4},
        "narrow": {"storage": torch.bfloat16},
        "half": {"storage": torch.float16},
        "int8": {"storage": torch.int8, "page_size": 4},
        "window": {"window": 6},
    }

    def __init__(self):
        super().__init__()
        for name, kind in self.KINDS.items():
            self.add_module(
                f"{name}_cache", attnfuse.KVCache(3, 64, 2, 8, dtype=torch.float32, **kind)
            )

    def forward(self, q, k, v, slots):
        results = {}
        for name, cache in self.named_children():
            out = attnfuse.attention(q, k, v, window=(6, 0), cache=cache, slots=slots)
            results[name] = out, cache.lengths.clone()
        return results


def test_caches_keep_their_tokens_between_calls(tmp_path):
    module, shapes = Decoder(), (*[{2: Dim("tokens", min=1, max=30)}] * 3, None)
    package = packaged(module, (*qkv(2, 5), torch.tensor([0, 1])), shapes, tmp_path, CACHE_OPS)
    for tokens, slots in ((20, [2, 0]), (1, [0, 1]), (3, [1, 2])):
        check(package, module, *qkv(2, tokens), torch.tensor(slots))
