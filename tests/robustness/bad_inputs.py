"""Bad calls of `attention`: what each changes in a good one, and what its error must say.

Each message names the argument, what it expects and what it got, in that order.
"""

import torch

Q, KV = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8)
GOOD = {"q": Q, "k": KV, "v": KV}
OFFSETS = torch.tensor([0, 4, 9])
PACKED = {
    "layout": "thd",
    "q": torch.zeros(9, 4, 8),
    **dict.fromkeys("kv", torch.zeros(9, 2, 8)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), OFFSETS),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), 5),
}
PAGED = {"page_table": torch.tensor([[0, 1], [1, -1]]), "kv_lens": torch.tensor([14, 7])}
FP8 = {name: x.to(torch.float8_e4m3fn) for name, x in GOOD.items()} | {"descale": (1.0, 1.0, 1.0)}
# Each step is 2**30, if it is taken in 32 bits.
WRAPPING = torch.tensor([0, 2**30, -(2**31), -(2**30), 0], dtype=torch.int32)
NAN, INF = float("nan"), float("inf")

# What the ops check, whoever calls them.
VALUES = {
    "rank": ({"q": Q[0]}, r"q must have 4 dimensions .* got shape \(4, 5, 8\)"),
    "batch": ({"k": KV[:1]}, "k must have q's batch size, 2, got 1"),
    "head_dim": ({"k": KV[..., :4]}, "k must have q's head dim, 8, got 4"),
    "v_length": ({"v": KV[:, :, :3]}, "v must have k's length, 7, got 3"),
    "heads": ({"q": Q[:, :3]}, "k's number of heads must divide q's, 3, got 2"),
    "v_heads": ({"v": KV[:, :1]}, "v must have k's number of heads, 2, got 1"),
    "q_dtype": ({"q": Q.long()}, "q must have dtype torch.float32 or .*, got torch.int64"),
    "v_dtype": ({"v": KV.half()}, "v must have dtype torch.float32 like q, got torch.float16"),
    "device": ({"k": KV.to("meta")}, "k must be on q's device, cpu, got meta"),
    "layout": ({"layout": "hbsd"}, "layout must be one of .*bhsd.* got .?'hbsd"),
    "align": ({"align": "left"}, "align must be one of .*top_left.* got .?'left"),
    "backend": ({"backend": "flash"}, "backend must be None or .*cudnn.* got .?'flash"),
    "backward": ({"backward": "cudnn"}, "backward must be one of .*flash.* got .?'cudnn"),
    "scale_nan": ({"scale": NAN}, "scale must be finite in float32, got nan"),
    "scale_huge": ({"scale": 1e39}, r"scale must be finite in float32, got 1e\+39"),
    "softcap_nan": ({"softcap": NAN}, "softcap must be positive and finite.* got nan"),
    "softcap_negative": ({"softcap": -1.0}, "softcap must be positive .* got -1.0"),
    "softcap_vanishing": ({"softcap": 1e-50}, "softcap must be positive .*float32.* got 1e-50"),
    "dropout_one": ({"dropout": 1.0}, r"dropout must lie in \[0, 1\), got 1.0"),
    "dropout_negative": ({"dropout": -0.1}, r"dropout must lie in \[0, 1\), got -0.1"),
    "dropout_nan": ({"dropout": NAN}, r"dropout must lie in \[0, 1\), got nan"),
    "window": ({"window": (-1, 0)}, r"window bounds must be at least 0.* got \(-1, 0\)"),
    "bias_shape": ({"bias": torch.zeros(3, 7)}, r"bias must broadcast to .* got shape \(3, 7\)"),
    "bias_dtype": ({"bias": torch.tensor(True)}, "bias must have dtype .* got torch.bool"),
    "mask_dtype": ({"mask": torch.tensor(1.0)}, "mask must have dtype torch.bool, got torch.fl"),
    "sinks": ({"sinks": torch.zeros(2)}, r"sinks must have shape \[Hq\] = \(4,\), got \(2,\)"),
    "alibi": ({"alibi": torch.zeros(4, 2)}, r"alibi must have shape .* got \(4, 2\)"),
    "lens_dtype": ({"q_lens": torch.ones(2)}, "q_lens must have dtype torch.int32 .* got torch.fl"),
    "lens_shape": ({"q_lens": OFFSETS}, r"q_lens must have shape \[B\] = \(2,\), got \(3,\)"),
    "lens_negative": ({"q_lens": torch.tensor([-1, 1])}, "q_lens must lie .* 0 and 5, got .*-1"),
    "lens_long": ({"kv_lens": torch.tensor([8, 1])}, "kv_lens must lie .* 0 and 7, got .*8"),
    "offsets_missing": (
        PACKED | {"cu_seqlens_q": None, "cu_seqlens_kv": None},
        "layout .?'thd.?' needs cu_seqlens_q, got None",
    ),
    "offsets_unpacked": (
        {"cu_seqlens_q": OFFSETS},
        "cu_seqlens_q needs layout .?'thd.* got .*bhsd",
    ),
    "offsets_fall": (
        PACKED | {"cu_seqlens_q": torch.tensor([0, 5, 4])},
        "cu_seqlens_q must start at 0, never fall .* got .*0, 5, 4",
    ),
    "offsets_overrun": (
        PACKED | {"cu_seqlens_kv": torch.tensor([0, 5, 10])},
        "cu_seqlens_kv must .* end within 9 tokens, got .*10",
    ),
    "offsets_wrap": (
        PACKED | {"cu_seqlens_q": WRAPPING, "cu_seqlens_kv": WRAPPING, "max_seqlen_q": 2**30},
        "cu_seqlens_q must start at 0, never fall",
    ),
    "longest": (PACKED | {"max_seqlen_q": 4}, "max_seqlen_q=4 must cover each .* got .*4, 9"),
    "page_high": (
        PAGED | {"page_table": torch.tensor([[0, 2], [1, 0]])},
        "page_table must name pages from 0 to 1 .* got .*0, 2",
    ),
    "page_negative": (
        PAGED | {"kv_lens": torch.tensor([14, 8])},
        "(?s)page_table must name pages from 0 to 1 .* got .*-1",
    ),
    "too_many_keys": (
        dict.fromkeys("kv", KV[:, :, :1].expand(2, 2, 2**30 + 1, 8)),
        "k may have 1073741824 elements along an axis, got shape .*1073741825",
    ),
    "too_many_sequences": (
        {name: x[:1].expand(2**40, -1, -1, -1) for name, x in GOOD.items()},
        "q may have 1073741824 elements along an axis, got shape .*1099511627776",
    ),
    "too_many_pages": (
        PAGED | {"page_table": torch.tensor(0).expand(2, 2**40)},
        "page_table may span 1073741824 tokens, got .*7696581394432 keys",
    ),
}

# Each of these equals a good value, or hashes like one: (that good value, the bad one, the error).
LOOKALIKES = {
    "scale_bool": ({"scale": 1.0}, {"scale": True}, "scale must be a float, got bool"),
    "softcap_bool": ({"softcap": 1.0}, {"softcap": True}, "softcap must be a float, got bool"),
    "dropout_bool": ({"dropout": 0.0}, {"dropout": True}, "dropout must be a float, got bool"),
    "causal_float": ({"causal": True}, {"causal": 1.0}, "causal must be a bool, got float"),
    "window_float": ({"window": (2, 0)}, {"window": (2.0, 0)}, "window.* be an int, got float"),
    "window_bool": ({"window": (2, 0)}, {"window": (2, False)}, "window.* be an int, got bool"),
    "longest_float": (PACKED, PACKED | {"max_seqlen_q": 5.0}, "max_seqlen_q .* an int, got float"),
}

# What `attention` checks before it reaches an op.
TYPES = {name: (bad, message) for name, (_, bad, message) in LOOKALIKES.items()} | {
    "q_none": ({"q": None}, "q must be a tensor, got NoneType"),
    "lens_list": ({"kv_lens": [7, 7]}, "kv_lens must be a tensor, got list"),
    "scale_str": ({"scale": "0.5"}, "scale must be a float, got str"),
    "scale_list": ({"scale": [0.5]}, "scale must be a float, got list"),
    "scale_trained": (
        {"scale": torch.ones((), requires_grad=True)},
        "scale must be a float, got a tensor that requires grad",
    ),
    "causal_str": ({"causal": "no"}, "causal must be a bool, got str"),
    "causal_mask": ({"causal": torch.ones(5, 7).bool()}, "causal must be a bool, got Tensor"),
    "window_int": ({"window": 3}, r"window must be a pair \(left, right\) or None, got 3"),
    "layout_int": ({"layout": 0}, "layout must be a str, got int"),
    "backend_list": ({"backend": ["cpu"]}, "backend must be a str, got list"),
}

# The arguments that have a route of their own.
ROUTES = {
    "score_mod_str": ({"score_mod": "relu"}, "score_mod must be a function .* got str"),
    "score_mod_none": ({"score_mod": lambda *_: None}, "score_mod must return a tensor, got None"),
    "score_mod_shape": (
        {"score_mod": lambda score, *_: score + Q[0, 0, 0]},
        r"score_mod must return one score, got shape \(8,\)",
    ),
    "score_mod_lens": (
        {"score_mod": lambda score, *_: score, "kv_lens": torch.tensor([8, 1])},
        "kv_lens must lie between 0 and 7, got .*8",
    ),
    "fp8_alone": (
        FP8 | {"descale": None},
        "q must have dtype .* without descale, got torch.float8",
    ),
    "descale_alone": (
        FP8 | {"k": KV},
        "k must have dtype torch.float8_e4m3fn .* got torch.float32",
    ),
    "descale_one": (FP8 | {"descale": 1.0}, r"descale must be \(q.* got float"),
    "descale_bool": (FP8 | {"descale": (1.0, True, 1.0)}, "descale must hold floats .* got bool"),
    "descale_zero": (FP8 | {"descale": (1.0, 0.0, 1.0)}, "descale must hold positive.* got 0.0"),
    "descale_inf": (
        FP8 | {"descale": (1.0, torch.tensor(INF), 1.0)},
        "descale must hold positive, finite scales, got .*inf",
    ),
    "descale_heads": (
        FP8 | {"descale": (torch.ones(4), 1.0, 1.0)},
        r"descale.*s must each hold one float .* got shape \(4,\)",
    ),
    "fp8_lens": (FP8 | {"kv_lens": torch.tensor([8, 1])}, "kv_lens must lie between 0 and 7"),
}
