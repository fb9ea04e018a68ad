"""The conformance table. Every backend must pass each row, or refuse it with a reason."""

from dataclasses import dataclass, field, replace

import torch

from attnfuse_core import from_bhsd
from attnfuse_ops import SparseMask


@dataclass(frozen=True, eq=False)
class Row:
    """One call. `bias` and `mask` spell a shape: b, h, q or k for an axis, 1 for a broadcast."""

    batch: int = 2
    heads: tuple[int, int] = (2, 2)
    lengths: tuple[int, int] = (70, 70)
    dims: tuple[int, int] = (32, 32)
    layout: str = "bhsd"
    options: dict = field(default_factory=dict)
    bias: str | None = None
    # What the bias holds besides noise: "inf" or "min" on the upper triangle and on one whole row.
    bias_fill: str | None = None
    float32_bias: bool = False
    # A second bias. It and the option "reset_after" are arguments of the op, for the rewriter.
    late_bias: str | None = None
    mask: str | None = None
    # Makes `mask` a `SparseMask`, of one of `sparse_pattern`'s kinds.
    sparse: str | None = None
    alibi: str | None = None
    sinks: bool = False
    # Real lengths. What lies past them is NaN.
    q_lens: tuple[int, ...] | None = None
    kv_lens: tuple[int, ...] | None = None
    # For "thd": the room that each sequence has.
    rooms: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    page_size: int | None = None
    storage: str = "contiguous"
    gain: float = 1.0
    # Inputs that take no gradient when the row is run for training.
    frozen: tuple[str, ...] = ("alibi",)


CAUSAL = {"causal": True}
TOP_LEFT = {"causal": True, "align": "top_left"}
PACKED = {"layout": "thd", "batch": 4, "rooms": ((33, 0, 70, 5), (40, 7, 70, 0))}


def bent(score, b, h, i, j):
    """A score_mod that hides keys, and has terms of the queries, of the keys and of both."""
    bias = (j % 7 - 3) / (1 + i // 16) + (i - j).abs() * -0.01 * (h + 1)
    return torch.where((i + j + b) % 11 != 0, (score * 0.5).tanh() * 3 + bias, -torch.inf)


TABLE = {
    "plain": Row(),
    "whole_tiles": Row(batch=1, lengths=(256, 256), dims=(64, 64)),
    "many_tiles": Row(batch=1, heads=(1, 1), lengths=(331, 397), options=CAUSAL),
    "one_token": Row(lengths=(1, 1)),
    "decode": Row(heads=(8, 2), lengths=(1, 301), dims=(64, 64), options=CAUSAL),
    "decode_long": Row(batch=1, heads=(4, 1), lengths=(1, 2100), dims=(64, 64)),
    "decode_few": Row(heads=(4, 2), lengths=(3, 200), options=CAUSAL, kv_lens=(200, 2)),
    "decode_everything": Row(
        heads=(6, 2),
        lengths=(2, 700),
        dims=(40, 24),
        options={**CAUSAL, "window": (600, None), "softcap": 3.0, "return_lse": True},
        bias="bh1k",
        mask="b1qk",
        alibi="h",
        sinks=True,
        kv_lens=(700, 90),
    ),
    "scale": Row(options={"scale": 0.37}),
    "negative_scale": Row(options={"scale": -0.2, **CAUSAL}),
    "zero_scale": Row(options={"scale": 0.0, **CAUSAL}),
    "large_logits": Row(gain=40.0, options=CAUSAL),
    "bshd": Row(layout="bshd", heads=(3, 3), lengths=(37, 53)),
    "sbhd": Row(layout="sbhd", heads=(3, 3), lengths=(37, 53)),
    "grouped": Row(heads=(6, 2), options=CAUSAL),
    "multi_query": Row(heads=(5, 1), lengths=(19, 130)),
    "head_dim_1": Row(dims=(1, 1)),
    "head_dim_odd": Row(dims=(37, 21)),
    "head_dim_80": Row(dims=(80, 80), batch=1),
    "head_dim_128": Row(dims=(128, 128), batch=1, options=CAUSAL),
    "head_dim_192_128": Row(dims=(192, 128), batch=1, options=CAUSAL),
    "head_dim_256": Row(dims=(256, 256), batch=1),
    "head_dim_576_512": Row(dims=(576, 512), batch=1, heads=(4, 1), lengths=(9, 70)),
    "causal": Row(lengths=(130, 130), options=CAUSAL),
    "causal_more_keys": Row(lengths=(40, 133), options=CAUSAL),
    "causal_fewer_keys": Row(lengths=(133, 40), options={**CAUSAL, "return_lse": True}),
    "top_left_more_keys": Row(lengths=(40, 133), options=TOP_LEFT),
    "top_left_fewer_keys": Row(lengths=(133, 40), options=TOP_LEFT),
    "window_causal": Row(batch=1, lengths=(300, 300), options={**CAUSAL, "window": (45, None)}),
    "window_both_sides": Row(lengths=(100, 150), options={"window": (17, 9)}),
    "window_right_only": Row(lengths=(70, 90), options={"window": (None, 5), "align": "top_left"}),
    "window_left_only": Row(lengths=(133, 40), options={"window": (5, None), "align": "top_left"}),
    "window_of_one": Row(options={"window": (0, 0)}, sinks=True),
    "softcap": Row(gain=3.0, options={"softcap": 2.0}),
    "softcap_far_away": Row(options={"softcap": 50.0, **CAUSAL}),
    "softcap_window": Row(gain=3.0, options={"softcap": 2.0, **CAUSAL, "window": (20, None)}),
    "softcap_hiding_bias": Row(gain=3.0, options={"softcap": 2.0}, bias="11qk", bias_fill="inf"),
    "bias": Row(bias="bhqk", lengths=(50, 110)),
    "bias_per_head": Row(bias="1hqk", heads=(4, 2)),
    "bias_per_key": Row(bias="b11k"),
    "bias_per_query": Row(bias="bhq1", sinks=True),
    "bias_two_axes": Row(bias="qk", options=CAUSAL),
    "bias_frozen": Row(bias="1hqk", frozen=("bias",)),
    "bias_float32": Row(bias="b1qk", float32_bias=True),
    "bias_hides": Row(
        bias="b1qk", bias_fill="inf", lengths=(200, 200), options={"return_lse": True}
    ),
    "bias_finfo_min": Row(bias="b1qk", bias_fill="min", lengths=(200, 200)),
    "mask": Row(mask="bhqk", lengths=(50, 110), options={"return_lse": True}),
    "mask_per_key": Row(mask="b11k", options=CAUSAL),
    "sparse_documents": Row(lengths=(400, 400), mask="b1qk", sparse="documents", options=CAUSAL),
    "sparse_blocks": Row(
        batch=1, lengths=(300, 600), mask="11qk", sparse="blocks", options={"return_lse": True}
    ),
    "sparse_per_head": Row(heads=(6, 2), lengths=(50, 230), mask="bhqk", sparse="documents"),
    "sparse_noise": Row(lengths=(70, 110), mask="1hqk", sparse="noise", bias="b1qk"),
    "sparse_per_key": Row(lengths=(70, 400), mask="b11k", sparse="blocks"),
    "sparse_per_query": Row(mask="b1q1", sparse="noise", sinks=True),
    "sparse_decode": Row(heads=(4, 2), lengths=(2, 2100), mask="bhqk", sparse="blocks"),
    "sparse_packed": Row(**PACKED, mask="b1qk", sparse="documents", options=CAUSAL),
    "sparse_paged": Row(
        lengths=(40, 300), kv_lens=(300, 131), page_size=16, mask="11qk", sparse="documents"
    ),
    "sparse_everything": Row(
        heads=(4, 2),
        lengths=(150, 290),
        layout="bshd",
        options={"window": (200, 30), "softcap": 4.0, "dropout": 0.2, "return_lse": True},
        bias="1hqk",
        mask="b1qk",
        sparse="documents",
        alibi="bh",
        sinks=True,
        q_lens=(150, 61),
        kv_lens=(220, 290),
        frozen=(),
    ),
    "score_mod": Row(heads=(4, 2), lengths=(70, 130), options={"score_mod": bent, **CAUSAL}),
    "score_mod_decode": Row(heads=(4, 2), lengths=(1, 700), options={"score_mod": bent}),
    "two_biases": Row(bias="1hqk", late_bias="b1qk", heads=(4, 2)),
    "two_biases_one_hiding": Row(
        bias="b1qk", bias_fill="min", late_bias="1h1k", lengths=(200, 200), frozen=("bias",)
    ),
    "reset_product": Row(mask="b1qk", late_bias="b1qk", options={"reset_after": 0, "softcap": 2.0}),
    "reset_bias": Row(bias="1hqk", mask="b1qk", late_bias="b11k", options={"reset_after": 1}),
    "reset_decode": Row(
        lengths=(1, 300), bias="1hqk", mask="b11k", late_bias="b11k", options={"reset_after": 1}
    ),
    "alibi": Row(alibi="h", heads=(4, 2), options=CAUSAL),
    "alibi_per_sequence": Row(alibi="bh", lengths=(40, 90), kv_lens=(90, 55), frozen=()),
    "sinks": Row(sinks=True, heads=(4, 2), options=CAUSAL),
    "sinks_alone": Row(sinks=True, lengths=(70, 30), options={**CAUSAL, "return_lse": True}),
    "lengths": Row(batch=3, q_lens=(70, 33, 0), kv_lens=(41, 70, 9), options={"return_lse": True}),
    "lengths_causal": Row(batch=3, q_lens=(70, 33, 5), kv_lens=(70, 50, 0), options=CAUSAL),
    "lengths_sinks": Row(q_lens=(70, 33), sinks=True, options={"return_lse": True}),
    "packed": Row(**PACKED, options={"return_lse": True}),
    "packed_causal": Row(**PACKED, heads=(4, 2), options={**CAUSAL, "window": (20, None)}),
    "packed_with_gaps": Row(**PACKED, q_lens=(20, 0, 70, 4), kv_lens=(40, 3, 51, 0), sinks=True),
    "packed_bias": Row(**PACKED, bias="bhqk", alibi="bh"),
    "paged_decode": Row(
        heads=(8, 2), lengths=(1, 600), dims=(64, 64), kv_lens=(600, 37), page_size=16
    ),
    "paged_prefill": Row(
        layout="bshd", lengths=(70, 150), kv_lens=(150, 81), page_size=64, options=CAUSAL
    ),
    "paged_packed": Row(
        **PACKED,
        heads=(4, 2),
        kv_lens=(40, 7, 70, 0),
        page_size=5,
        sinks=True,
        alibi="h",
        options={**CAUSAL, "window": (30, None), "softcap": 3.0},
    ),
    "dropout": Row(options={"dropout": 0.3}, lengths=(70, 103)),
    "dropout_window": Row(
        heads=(4, 2), layout="bshd", lengths=(150, 150), options={"dropout": 0.1, "window": (21, 2)}
    ),
    "dropout_packed": Row(**PACKED, options={"dropout": 0.5, **CAUSAL}),
    "lse": Row(options={"return_lse": True, **CAUSAL}, layout="bshd"),
    "fused_qkv": Row(storage="fused", layout="bshd", options=CAUSAL),
    "reversed_strides": Row(storage="reversed", bias="bhqk", mask="b1qk"),
    "unaligned": Row(storage="unaligned", bias="1hqk"),
    "broadcast_kv": Row(storage="broadcast"),
    "only_q_trains": Row(frozen=("k", "v"), options=CAUSAL),
    "only_v_trains": Row(frozen=("q", "k"), options=CAUSAL),
    "no_sequences": Row(batch=0),
    "no_queries": Row(lengths=(0, 20)),
    "no_keys": Row(lengths=(20, 0), options={"return_lse": True}),
    "everything": Row(
        heads=(6, 2),
        lengths=(90, 140),
        dims=(48, 40),
        layout="sbhd",
        gain=2.0,
        options={"window": (60, 7), "softcap": 4.0, "dropout": 0.2, "return_lse": True},
        bias="1hqk",
        mask="b1qk",
        alibi="bh",
        sinks=True,
        q_lens=(90, 61),
        kv_lens=(120, 140),
        frozen=(),
    ),
}


def with_flash_backward(row):
    return replace(row, options=row.options | {"backward": "flash"})


def arguments(row, dtype, device="cpu", seed=0):
    """The keyword arguments of `attnfuse.attention` for a row. The same on every call."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape, dtype=dtype, gain=1.0):
        return (gain * torch.randn(shape, generator=generator)).to(device, dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def tokens(side, dim, gain):
        lens = (row.q_lens, row.kv_lens)[side]
        x = noise(row.batch, row.heads[side], lengths[side], dim, gain=gain)
        for b, length in enumerate(lens or ()):
            x[b, :, length:] = torch.nan
        if side and row.page_size:
            return x
        if row.rooms:
            x = torch.cat([x[b, :, :room] for b, room in enumerate(row.rooms[side])], dim=1)[None]
        return from_bhsd(x, row.layout).contiguous()

    def shape(axes):
        return [sizes[axis] for axis in axes]

    lengths = tuple(map(max, row.rooms)) if row.rooms else row.lengths
    sizes = {"b": row.batch, "h": row.heads[0], "q": lengths[0], "k": lengths[1], "1": 1}
    call = {
        "q": tokens(0, row.dims[0], row.gain),
        "k": tokens(1, row.dims[0], row.gain),
        "v": tokens(1, row.dims[1], 1.0),
    }
    if row.bias:
        bias = noise(*shape(row.bias), dtype=torch.float32 if row.float32_bias else dtype)
        if row.bias_fill:
            hidden = torch.ones(lengths, dtype=torch.bool, device=device).triu(1)
            hidden[3] = True
            fill = -torch.inf if row.bias_fill == "inf" else torch.finfo(bias.dtype).min
            bias = bias.masked_fill(hidden, fill)
        call["bias"] = bias
    if row.late_bias:
        call["late_bias"] = noise(*shape(row.late_bias))
    if row.mask:
        call["mask"] = noise(*shape(row.mask)) > -0.5
        call["mask"][..., 1:2, :] = False
    if row.sparse:
        call["mask"] = sparse_pattern(row.sparse, call["mask"], generator)
    if row.alibi:
        call["alibi"] = noise(*shape(row.alibi), dtype=torch.float32, gain=0.1).abs()
    if row.sinks:
        call["sinks"] = noise(row.heads[0], gain=2.0) + 1
    _store(call, row.storage)
    if row.sparse:
        call["mask"] = SparseMask.from_dense(call["mask"])

    for side, name in enumerate(("q", "kv")):
        if lens := (row.q_lens, row.kv_lens)[side]:
            call[f"{name}_lens"] = integers(lens)
        if side and row.page_size:
            call.update(_paged(call, row.page_size, generator), max_seqlen_kv=lengths[side])
        elif row.rooms:
            call[f"cu_seqlens_{name}"] = integers((0, *row.rooms[side])).cumsum(0).int()
            call[f"max_seqlen_{name}"] = lengths[side]
    return {**call, "layout": row.layout, **row.options}


def sparse_pattern(kind, noise, generator):
    """Booleans like `noise`. Whole blocks of them are alike, unless the kind is "noise"."""
    *planes, q_len, kv_len = noise[(None,) * (4 - noise.dim())].shape
    if kind == "documents":  # Three of them, which cover the queries and the keys in proportion.
        cuts = torch.rand(*planes, 1, 2, generator=generator)
        i, j = ((torch.arange(n)[:, None] >= n * cuts).sum(-1) for n in (q_len, kv_len))
        return (i[..., None] == j[..., None, :]).to(noise.device)
    if kind == "blocks":  # In each column of blocks, some are hidden, some whole, and some noise.
        i, j = torch.arange(q_len)[:, None] // 128, torch.arange(kv_len) // 128
        turn = (i + j + torch.randint(4, (*planes, 1, 1), generator=generator)) % 4
        return (turn == 0).to(noise.device) | (turn == 1).to(noise.device) & noise
    return noise


def _paged(call, page_size, generator):
    """Deals [B, H, S, D] keys and values into shuffled pages. Unused table entries are -1."""
    batch, _, length, _ = call["k"].shape
    count = -(-length // page_size)
    table = torch.randperm(batch * count, generator=generator).to(call["k"].device)
    pools = {}
    for name in "kv":
        padded = torch.nn.functional.pad(
            call[name], (0, 0, 0, -length % page_size), value=torch.nan
        )
        pages = padded.unflatten(2, (count, page_size)).transpose(1, 2).flatten(0, 1)
        pools[name] = pages[table.argsort()]
    used = torch.arange(count, device=table.device) * page_size < call["kv_lens"][:, None]
    return {**pools, "page_table": table.view(batch, count).where(used, -1).int()}


def _store(call, storage):
    if storage == "fused":
        call["q"], call["k"], call["v"] = torch.stack([call[x] for x in "qkv"], dim=2).unbind(2)
    elif storage == "broadcast":
        call.update({x: call[x][:1].expand_as(call[x]) for x in "kv"})
    elif storage == "reversed":
        flip = (3, 2, 1, 0)
        call.update({name: x.permute(flip).contiguous().permute(flip) for name, x in call.items()})
    elif storage == "unaligned":
        call.update({name: torch.cat([x[..., :1], x], dim=-1)[..., 1:] for name, x in call.items()})
