"""What the fixtures were made from. Each function gives what to save, and inputs for it."""

import contextlib

import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask

import attnfuse


class Variants(torch.nn.Module):
    """Between them, its calls use each argument of the forward op that autograd does not fill."""

    def forward(self, q, k, v, bias, alibi, sinks, mask, lengths, offsets, pages):
        out, lse = attnfuse.attention(
            q, k, v, causal=True, window=(3, None), softcap=2.0, sinks=sinks, return_lse=True
        )
        biased = attnfuse.attention(
            q, k, v, scale=0.5, window=(None, 2), align="top_left", bias=bias, alibi=alibi
        )
        padded = attnfuse.attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            layout="bshd",
            mask=mask,
            q_lens=lengths - 2,
            kv_lens=lengths,
            dropout=0.25,
        )
        packed = attnfuse.attention(
            *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)),
            layout="thd",
            causal=True,
            cu_seqlens_q=offsets[0],
            cu_seqlens_kv=offsets[1],
            max_seqlen_q=7,
            max_seqlen_kv=9,
            backend="reference",
        )
        paged = attnfuse.attention(
            q.detach(), k.detach(), v.detach(), page_table=pages, kv_lens=lengths + 5
        )
        # For the rewriter, which makes two biases and `reset_after` of it.
        scores = (q[:, :2] @ k.mT + bias[:2]).masked_fill(~mask, -4.0)
        return out, lse, biased, padded, packed, paged, scores.softmax(-1) @ v


def variants():
    inputs = {
        "q": torch.randn(2, 4, 5, 8),
        "k": torch.randn(2, 2, 7, 8),
        "v": torch.randn(2, 2, 7, 4),
        "bias": torch.randn(4, 5, 7),
        "alibi": torch.rand(4),
        "sinks": torch.randn(4),
        "mask": torch.rand(5, 7) < 0.7,
        "lengths": torch.tensor([7, 4]),
        "offsets": torch.tensor([[0, 3, 10], [0, 5, 14]], dtype=torch.int32),
        "pages": torch.tensor([[1, 0], [0, 1]], dtype=torch.int32),
    }
    program = torch.export.export(Variants(), (), inputs)
    (site,) = attnfuse.fuse_attention(program).sites
    assert site.fused, site.reason
    return program, inputs


class Decoder(torch.nn.Module):
    """Two steps on a dense cache and on a paged one, which each hold three tokens already."""

    def __init__(self):
        super().__init__()
        self.dense = attnfuse.KVCache(2, 16, 2, 8, dtype=torch.float32)
        self.paged = attnfuse.KVCache(2, 16, 2, 8, dtype=torch.float32, page_size=4)
        for cache in self.children():
            attnfuse.attention(*torch.randn(3, 2, 2, 3, 8), cache=cache)

    def forward(self, q, k, v, sinks, lengths):
        q, k, v, sinks = (x.detach() for x in (q, k, v, sinks))
        results = []
        for cache in (self.dense, self.paged):
            ragged = {"q_lens": lengths, "kv_lens": lengths}
            chunk = attnfuse.attention(q, k, v, cache=cache, causal=True, softcap=2.0, **ragged)
            first = (x[:, :, :1] for x in (q, k, v))
            token = attnfuse.attention(*first, cache=cache, window=(4, None), sinks=sinks)
            results += [chunk, token, cache.lengths.clone()]
        return results


def cached():
    inputs = {
        "q": torch.randn(2, 4, 3, 8),
        "k": torch.randn(2, 2, 3, 8),
        "v": torch.randn(2, 2, 3, 8),
        "sinks": torch.randn(4),
        "lengths": torch.tensor([3, 1]),
    }
    return torch.export.export(Decoder(), (), inputs), inputs


def learnable_module():
    return attnfuse.DotProductAttention(4, 8, num_gqa_groups=2, softmax_type="learnable")


def softmax_offset():
    module = learnable_module()
    torch.nn.init.normal_(module.softmax_offset)
    inputs = {
        "query_layer": torch.randn(5, 2, 4, 8),
        "key_layer": torch.randn(5, 2, 2, 8),
        "value_layer": torch.randn(5, 2, 2, 8),
    }
    return module.state_dict(), inputs


class BeyondTheForwardOp(torch.nn.Module):
    """FP8 inputs, and the op that checks the lengths of a call with a score function."""

    def forward(self, q, k, v, scales, lengths):
        eights = (x.detach().to(torch.float8_e4m3fn) for x in (q, k, v))
        scaled = attnfuse.attention(*eights, descale=tuple(scales.detach()), causal=True)
        (checked,) = torch.ops.attnfuse.checked_indices(q, k, v, [], kv_lens=lengths)
        return scaled, attnfuse.attention(q, k, v, kv_lens=checked)


def fp8_and_checks():
    inputs = {
        "q": torch.randn(2, 4, 5, 8),
        "k": torch.randn(2, 2, 7, 8),
        "v": torch.randn(2, 2, 7, 8),
        "scales": torch.tensor([0.5, 0.25, 2.0]),
        "lengths": torch.tensor([7, 4]),
    }
    return torch.export.export(BeyondTheForwardOp(), (), inputs), inputs


class Composed(torch.nn.Module):
    """FP8 scales as an argument of the forward op and of a cache's, and SDPA's memory order."""

    def __init__(self):
        super().__init__()
        self.cache = attnfuse.KVCache(2, 16, 2, 8, dtype=torch.float8_e4m3fn)

    def forward(self, q, k, v):
        eights = [x.detach().to(torch.float8_e4m3fn) for x in (q, k, v)]
        options = {"descale": (0.5, 0.25, 2.0), "layout": "bshd", "backend": "reference"}
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = attnfuse.scaled_dot_product_attention(*heads_first, enable_gqa=True)
        return (
            out.transpose(1, 2).view(2, 5, 32),
            attnfuse.attention(*eights, **options),
            attnfuse.attention(*eights, **options, cache=self.cache),
        )


def composed():
    inputs = {name: torch.randn(2, 5, heads, 8) for name, heads in {"q": 4, "k": 2, "v": 2}.items()}
    return torch.export.export(Composed(), (), inputs), inputs


class Programmable(torch.nn.Module):
    """Sparse masks, both stored and built, a traced score_mod, and int8 keys and values."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 70))
        self.register_buffer("documents", torch.arange(70) // 30)
        near = attnfuse.SparseMask.from_function(lambda b, h, i, j: i - j < 9, 1, 1, 70, 70)
        for n, x in enumerate(near._tensors()):
            self.register_buffer(f"near{n}", x.clone())

    def score_mod(self, score, b, h, i, j):
        bias = torch.where(self.documents[i] == self.documents[j], self.table[h, i - j], j // 7 / 9)
        return 3 * (score / 3).tanh() + bias

    def forward(self, q, k, v, ends):
        near = attnfuse.SparseMask(self.near0, self.near1, self.near2)
        mask = near & attnfuse.SparseMask.from_ranges(ends // 2, ends, 70)
        eights = [(x.detach() * 30).to(torch.int8) for x in (k, v)]
        return (
            attnfuse.attention(q, k, v, mask=mask, score_mod=self.score_mod),
            attnfuse.attention(q.detach(), *eights, descale=(1, ends.view(1, 1, 70) / 999, 0.03)),
        )


def programmable():
    inputs = {name: torch.randn(1, 2, 70, 8) for name in "qkv"} | {"ends": torch.arange(70) + 1}
    return torch.export.export(Programmable(), (), inputs), inputs


class WithBlockMask(torch.nn.Module):
    """Its `mask_mod` takes most kinds of step and of argument that a mask program has."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bounds", torch.arange(70)[:, None] // torch.tensor([3, 1]))
        mask_mod = and_masks(lambda b, h, i, j: self.sees(h, i, j))
        self.blocks = create_block_mask(mask_mod, None, 2, 70, 70, "cpu", BLOCK_SIZE=16)

    def sees(self, h, i, j):
        first, last = self.bounds[i]
        distance = (i - j).to("cpu", torch.float32).clamp(min=-torch.inf, max=40.5)
        seen = (first <= j) & (j <= last) & (distance < 30 + 20 * h)
        return seen | (torch.stack([self.bounds[j][0], i])[..., :1].sum() == 0)

    def forward(self, q, k, v):
        return attnfuse.flex_attention(q, k, v, block_mask=self.blocks)


def block_mask():
    inputs = {name: torch.randn(1, 2, 70, 8) for name in "qkv"}
    return torch.export.export(WithBlockMask(), (), inputs), inputs


class Capturing(torch.nn.Module):
    """A score program that reads tensors of several dtypes in place, and rounds like torch."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(5, 2))
        self.gain = torch.nn.Parameter(torch.tensor(0.7))
        self.register_buffer("slopes", torch.tensor([0.3, -0.1], dtype=torch.bfloat16))
        self.register_buffer("groups", (torch.arange(20) * 11).to(torch.uint8))

    def forward(self, q, k, v, seen):
        table = self.table.T

        def score_mod(score, b, h, i, j):
            bucket = (j + 1.5).log2().floor().long()
            bias = table[h, bucket] + self.slopes[h] * (i - j) + self.groups[j] * 3 // 1.6 % 2
            score = torch.add(bias, score * self.gain, alpha=0.5) + (i / 30).tan().half() * j
            return torch.where(seen[j, i], score, -torch.inf)

        return attnfuse.attention(q, k, v, score_mod=score_mod)


def capturing():
    inputs = {name: torch.randn(1, 2, 20, 8) for name in "qkv"} | {"seen": torch.rand(20, 20) > 0.3}
    return torch.export.export(Capturing(), (), inputs), inputs


class Compact(torch.nn.Module):
    """A long step and a token, on caches with narrow storage that hold 30 tokens already."""

    def __init__(self):
        super().__init__()
        sizes = {"batch": 2, "max_len": 99, "kv_heads": 2, "head_dim": 8, "dtype": torch.float32}
        self.int8 = attnfuse.KVCache(**sizes, storage=torch.int8, window=6, max_rollback=2)
        self.e4m3 = attnfuse.KVCache(**sizes, storage=torch.float8_e4m3fn, page_size=4)
        self.float16 = attnfuse.KVCache(**sizes, storage=torch.float16)
        for cache in self.children():
            attnfuse.attention(*torch.randn(3, 2, 2, 30, 8), window=(6, 0), cache=cache)

    def forward(self, q, k, v):
        results = []
        for cache in self.children():
            for count in (18, 1):
                new = (x.detach()[:, :, :count] for x in (q, k, v))
                results.append(attnfuse.attention(*new, window=(6, 0), cache=cache))
            results.append(cache.lengths.clone())
        return results


def compact():
    inputs = {name: torch.randn(2, 2, 18, 8) for name in "qkv"}
    return torch.export.export(Compact(), (), inputs), inputs


def with_saved_caches(saved, make=Compact):
    module = make()
    for name, cache in module.named_children():
        cache.load(saved["dicts"][name])
    for name, cache in saved["pickles"].items():
        module.add_module(f"pickled_{name}", cache)
    return module


def saved_caches():
    """The second sequence of each is a fork of the first."""
    caches = dict(Compact().named_children())
    for cache in caches.values():
        cache.fork(0, 1, 29)
    saved = {"dicts": {name: x.save() for name, x in caches.items()}, "pickles": caches}
    return saved, {name: torch.randn(2, 2, 18, 8) for name in "qkv"}


class Centered(torch.nn.Module):
    """Two steps on 8-bit caches whose keys have a constant part. Sequence 1 is still empty."""

    def __init__(self):
        super().__init__()
        sizes = {"batch": 2, "max_len": 99, "kv_heads": 2, "head_dim": 8, "dtype": torch.float32}
        self.int8 = attnfuse.KVCache(**sizes, storage=torch.int8, window=6, page_size=8)
        self.e4m3 = attnfuse.KVCache(**sizes, storage=torch.float8_e4m3fn)
        # Coming from smaller pages, the window's first page starts with a gap.
        for cache, window in ((self.int8, 6), (self.e4m3, None)):
            first = attnfuse.KVCache(**sizes, storage=cache.keys.dtype, window=window, page_size=1)
            q, k, v = torch.randn(3, 1, 2, 33, 8)
            attnfuse.attention(q, k + self.constant(), v, window=(6, 0), cache=first)
            cache.load(first.save())

    def constant(self):
        return 3 * torch.arange(8) - 12

    def forward(self, q, k, v):
        q, k, v, results = q.detach(), k.detach() + self.constant(), v.detach(), []
        for cache in self.children():
            for count in (5, 1):
                new = (x[:, :, :count] for x in (q, k, v))
                results += attnfuse.attention(*new, window=(6, 0), cache=cache, return_lse=True)
        return results


def centered():
    inputs = {name: torch.randn(2, 2, 5, 8) for name in "qkv"}
    return torch.export.export(Centered(), (), inputs), inputs


def saved_centers():
    caches = dict(Centered().named_children())
    saved = {"dicts": {name: x.save() for name, x in caches.items()}, "pickles": caches}
    return saved, {name: torch.randn(2, 2, 5, 8) for name in "qkv"}


class Holder(torch.nn.Module):
    """A user's module, whose attributes are every public name of the release that pickled it."""

    def __init__(self):
        super().__init__()
        self.public = {name: getattr(attnfuse, name) for name in attnfuse.__all__}
        self.mask = torch.rand(5, 5) < 0.7
        if "SparseMask" in self.public:
            self.mask = attnfuse.SparseMask.from_dense(self.mask)

    def forward(self, q, k, v):
        assert self.public == {name: getattr(attnfuse, name) for name in self.public}
        return self.public["attention"](q, k, v, mask=self.mask)


def holder():
    return Holder(), {name: torch.randn(2, 2, 5, 8) for name in "qkv"}


early_holder = holder  # The same, from before most names left the package `attnfuse`.


class RngTracker:
    def fork(self):
        return contextlib.nullcontext()


class Resumed(torch.nn.Module):
    """Takes one more step with each object that `pickled` left in the middle of its work."""

    def __init__(self, objects):
        super().__init__()
        self.objects, self.module = objects, objects["module"]

    def forward(self, q, k, v):
        held = self.objects
        results = [self.module(*(x.permute(2, 0, 1, 3) for x in (q, k, v)))]
        q, k, v = (x.detach() for x in (q, k, v))
        for cache in (held["dense"], held["paged"]):
            results += [attnfuse.attention(q, k, v, cache=cache, causal=True), cache.lengths]
        held["inference_params"].pre_step({"b": 3, "a": 3})
        step = (x.transpose(1, 2) for x in (q, k, v))
        results.append(held["decoder"](*step, inference_params=held["inference_params"]))
        assert str(held["explanation"]).startswith("runs on reference (torch)")
        return [*results, *held["transformers_cache"].update(k, v, 0)]


def pickled():
    from transformers import LlamaConfig

    from attnfuse.hf import TransformersCache

    inputs = {name: torch.randn(2, heads, 3, 8) for name, heads in {"q": 4, "k": 2, "v": 2}.items()}
    q, k, v = (torch.randn_like(x) for x in inputs.values())
    shared = {"num_attention_heads": 4, "kv_channels": 8, "num_gqa_groups": 2}
    objects = {
        **dict(Decoder().named_children()),
        "module": attnfuse.DotProductAttention(
            **shared,
            softmax_type="learnable",
            attention_dropout=0.25,
            get_rng_state_tracker=RngTracker,
        ),
        "decoder": attnfuse.DotProductAttention(
            **shared, qkv_format="bshd", attn_mask_type="padding_causal"
        ),
        "inference_params": attnfuse.InferenceParams(
            2, 16, 2, 8, torch.float32, is_paged=True, page_size=4
        ),
        "transformers_cache": TransformersCache(LlamaConfig(num_hidden_layers=1), 8),
        "explanation": attnfuse.explain(q, k, v, backend="reference"),
    }
    params = objects["inference_params"]
    params.allocate_memory(1)
    params.pre_step({"a": 3, "b": 3})
    objects["decoder"](*(x.transpose(1, 2) for x in (q, k, v)), inference_params=params)
    objects["transformers_cache"].update(k, v, 0)
    return objects, inputs
