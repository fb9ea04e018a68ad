"""`DotProductAttention`: puts a call in the terms of `attention`, and its result in TE's."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnfuse_core import UnsupportedError
from attnfuse_ops import draw_seed
from attnfuse_ops.library.ranks import seed_of_rank
from attnfuse_te import dense_offsets, inputs, masks, padding, parallel, policies, scores, switches
from attnfuse_te.dropout import Tracker, seeded_attention
from attnfuse_te.inference import InferenceParams
from attnfuse_te.inputs import FORMATS, Keywords, one_of, positive
from attnfuse_te.padding import Offsets, Padding
from attnfuse_te.parallel import Context
from attnfuse_te.torch_private import ModuleWithIgnoredState

_SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")


class DotProductAttention(ModuleWithIgnoredState):
    """TransformerEngine's module of this name, on any device, and whole under `torch.compile`.

    It has TE's arguments, defaults and conventions: True hides, plain "causal" puts the diagonal
    top left, -1 is an unbounded window, and the output merges the heads. An argument that it can't
    honour raises an error that names it. docs/migrating.md lists those, and what differs.

    Args:
        num_attention_heads: The number of query heads, over all tensor-parallel ranks.
        kv_channels: The head dim, or a pair of them: that of q and k, and that of v.
        num_gqa_groups: The number of key and value heads. By default one for each query head.
        attention_dropout: The probability of dropping each attention weight in training.
        qkv_format: "sbhd", "bshd", or "thd" for packed sequences.
        attn_mask_type: "no_mask", "causal", "causal_bottom_right", "padding", "padding_causal",
            "padding_causal_bottom_right" or "arbitrary".
        window_size: (left, right): how many keys before and after its diagonal a query sees.
        bottom_right_diagonal: Whether the diagonal of a window or of ALiBi ends at the last key,
            as it does by default. A causal mask type overrules this.
        sequence_parallel: Says that the caller has forked the RNG tracker already.
        tp_size, tp_group: The tensor-parallel ranks, among which the heads are split.
        get_rng_state_tracker: Returns the tracker whose `fork()` dropout draws from.
        layer_number: This layer's key in `InferenceParams`.
        attention_type: "self", or "cross", whose padding mask is a pair.
        cp_group, cp_global_ranks, cp_stream, cp_comm_type: See `set_context_parallel_group`.
        softmax_scale: Multiplies q·k. By default 1/sqrt(q's head dim).
        softmax_type: "vanilla", or "off-by-one" or "learnable" for an attention sink.
        return_max_logit: Makes `forward` also return each head's largest score.
        name: Names the layer in debugging output.
        softcap: If positive, caps the scores to `softcap * tanh(score / softcap)`. It must be
            passed by keyword.
    """

    # TE's checkpoints hold its FP8 scaling history under these keys.
    _ignored_state = ("_extra_state", "fused_attention._extra_state")

    softmax_offset: torch.nn.Parameter | None
    softcap = 0.0  # For modules that were pickled without one.

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
        *,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        _check_not_a_cap("sequence_parallel", sequence_parallel)
        self.softcap = scores.checked_softcap(softcap)
        heads = self.num_attention_heads = positive("num_attention_heads", num_attention_heads)
        groups = heads if num_gqa_groups is None else positive("num_gqa_groups", num_gqa_groups)
        self.num_gqa_groups = groups
        dims = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels,) * 2
        if len(dims) != 2:
            raise ValueError(f"kv_channels must be an int or a pair (qk, v), got {kv_channels}")
        self.hidden_size_per_attention_head_k = positive("kv_channels", dims[0])
        self.hidden_size_per_attention_head_v = positive("kv_channels", dims[1])
        self.softmax_scale = dims[0] ** -0.5 if softmax_scale is None else softmax_scale

        self.qkv_format = one_of("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = masks.mask_type_of(attn_mask_type)
        self.window_size = masks.window_of(self.attn_mask_type, window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.attention_type = one_of("attention_type", attention_type, ("self", "cross"))
        self.layer_number = 1 if layer_number is None else layer_number
        self.return_max_logit, self.name = bool(return_max_logit), name
        self.deterministic = switches.wants_determinism()

        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout must lie in [0, 1), got {attention_dropout}")
        self.attention_dropout = attention_dropout
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self._tracker = None
        # Under sequence parallelism, the caller has forked the tracker around the whole layer.
        if get_rng_state_tracker is not None and not sequence_parallel:
            self._tracker = Tracker(get_rng_state_tracker)

        if tp_group is not None and tp_size == 1:
            tp_size = parallel.checked_group("tp_group", tp_group).size()
        self.tp_size = positive("tp_size", tp_size)
        self._heads, self.num_gqa_groups_per_partition = parallel.heads_per_rank(
            heads, groups, tp_size
        )
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        self.softmax_type = one_of("softmax_type", softmax_type, _SOFTMAX_TYPES)
        self.register_parameter("softmax_offset", None)
        if softmax_type == "learnable":
            zeros = torch.zeros(self._heads, device=inputs.default_state_device())
            self.softmax_offset = torch.nn.Parameter(zeros)

    def reset_parameters(self) -> None:
        """Zeroes the learnable softmax offsets, if there are any."""
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Sets the group, which only says which heads are this rank's: heads are independent."""
        if tp_group is not None:
            size = parallel.checked_group("tp_group", tp_group).size()
            if size != self.tp_size:
                raise ValueError(f"tp_group must have tp_size={self.tp_size} ranks, got {size}")
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = "dual_chunk_swap",
    ) -> None:
        """Splits each sequence among a group's ranks.

        Args:
            cp_group: The process group, a pair of them for "a2a+p2p", or None to turn this off.
            cp_global_ranks: The group's ranks. They are only checked against it.
            cp_stream: Stays idle, since transfers overlap compute on the group's own stream.
            cp_comm_type: "p2p" for a ring, "all_gather", "a2a" or "a2a+p2p".
            load_balancing_strategy: TE's `DUAL_CHUNK_SWAP`, or its value. Under it, rank r of n
                passes chunks r and 2n-1-r of the sequence's 2n.
        """
        parallel.check_balancing(load_balancing_strategy)
        Context.of(cp_group, cp_comm_type).check_ranks(cp_global_ranks)
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: Callable[..., Tensor] | None = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        *,
        descale: Any = None,
        softcap: float | None = None,
        thd_attention_policies: list[dict[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Any:
        """Returns [s, b, h * dv], [b, s, h * dv] or [t, h * dv], and the [h] max logits if asked.

        An argument that the constructor has too overrides the module's for this call, unless it is
        None. Padding gives zeros with or without `fast_zero_fill`, and backward never runs in FP8,
        with or without `bf16_backward`. `descale` is `attention`'s, and stands for the scales
        inside TE's FP8 tensors.

        `thd_attention_policies` gives packed sequences different masks. Each dict has the
        `sequence_ids` that it applies to, their `mask_type` and `window_size`, and optionally their
        `bottom_right_diagonal`. Each policy's tokens are gathered for a call of their own, under
        either `thd_attention_policy_dispatch`, "auto" or "grouped".
        """
        _check_not_a_cap("checkpoint_core_attention", checkpoint_core_attention)
        one_of("thd_attention_policy_dispatch", thd_attention_policy_dispatch, ("auto", "grouped"))
        _refuse("the output is never FP8", fp8_output=bool(fp8_output))
        _refuse("each kernel chooses its own splits", num_splits=num_splits not in (None, 1))
        _refuse(
            "score_mod captures its tensors, and autograd derives it",
            score_mod_bprop=score_mod_bprop is not None,
            score_mod_tensors=score_mod_tensors is not None,
            score_mod_bprop_tensors=score_mod_bprop_tensors is not None,
        )
        layout = one_of("qkv_format", _given(qkv_format, self.qkv_format), FORMATS)
        separate = (query_layer, key_layer, value_layer)
        q, k, v = inputs.unpacked(separate, qkv_layer, kv_layer, qkv_interleave_dim)
        self._check_heads(q, k, v, layout)

        cached = inference_params is not None
        if thd_attention_policies is not None:
            if layout != "thd" or attn_mask_type is not None or window_size is not None:
                raise ValueError(
                    "thd_attention_policies needs qkv_format 'thd', and no attn_mask_type or "
                    f"window_size, got {layout!r}, {attn_mask_type!r} and {window_size!r}"
                )
            _refuse("a cache takes one mask type for all", thd_attention_policies=cached)
            attn_mask_type = "padding"  # Each policy then replaces the band that this implies.
        mask_type = masks.mask_type_of(_given(attn_mask_type, self.attn_mask_type))
        if "padding" not in mask_type and (cached or layout == "thd"):
            who = "inference_params" if cached else "qkv_format 'thd'"
            raise ValueError(f"{who} needs a padding attn_mask_type, got {mask_type!r}")
        if layout == "thd" or not ("padding" in mask_type or mask_type == "arbitrary"):
            attention_mask = None  # TE ignores it here, so callers often pass one anyway.
        context = Context.of(self.cp_group, self.cp_comm_type)
        if context.size > 1:
            context.refuse(
                mask_type,
                attention_mask=attention_mask,
                core_attention_bias=core_attention_bias,
                inference_params=inference_params,
                score_mod=score_mod,
                descale=descale,
                thd_attention_policies=thd_attention_policies,
            )

        window = masks.window_of(mask_type, window_size, self.window_size)
        diagonal = _given(bottom_right_diagonal, self.bottom_right_diagonal)
        features = {"layout": layout} | masks.band(mask_type, window, diagonal, cached)
        features |= self._score_terms(
            q, core_attention_bias_type, core_attention_bias, alibi_slopes, score_mod
        )
        if cap := scores.checked_softcap(_given(softcap, self.softcap)):
            if core_attention_bias_type == "pre_scale_bias":
                why = "with a pre_scale_bias it needs a dense qkv_format, and no inference_params"
                _refuse(why, softcap=cached or layout == "thd")
                features = scores.capped_with_bias(features, cap, q, k)
            else:
                features["softcap"] = cap
        if descale is not None:
            features["descale"] = descale
        if mask_type == "arbitrary":
            features["mask"] = ~padding.boolean(attention_mask)

        queries = Offsets("q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        keys = Offsets("kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
        if inference_params is not None:
            if not isinstance(inference_params, InferenceParams):
                got = type(inference_params).__module__
                raise TypeError(f"inference_params must be attnfuse's InferenceParams, got {got}'s")
            pads = inference_params._padding(self.layer_number, q, layout, attention_mask)
        elif layout == "thd":
            gaps = _given(pad_between_seqs, True)
            pads = padding.from_packing(queries, keys, q, k, gaps, context.size)
        elif "padding" not in mask_type:
            pads = Padding(layout, {})
        elif attention_mask is None:
            pads = padding.from_lengths(queries, keys, layout)
        else:
            pads = padding.from_mask(attention_mask, q, k, layout, self.attention_type)
        if layout != "thd":
            (batch, q_len), (_, kv_len) = (inputs.batch_and_length(x, layout) for x in (q, k))
            if cached:
                dense_offsets.check_step((queries, keys), batch)
            else:  # Offsets count the tokens of every rank.
                widths = q_len * context.size, kv_len * context.size
                dense_offsets.check((queries, keys), batch, widths, features, pads.lengths)

        features |= switches.backend_features(q, self.deterministic)
        if self.training and self.attention_dropout:
            features["dropout"] = self.attention_dropout
        attend: Callable[..., Any] = seeded_attention
        if inference_params is not None:
            attend = inference_params._attend
        elif context.size > 1 and layout == "thd":
            attend = functools.partial(context.attend_packed, pads)
            pads = Padding(layout, pads.lengths)
        elif context.size > 1:
            attend = context.attend
        elif "dropout" in features:
            # Drawn before the checkpoint below, whose second run would get another from a tracker.
            features["seed"] = self._own_seed(q.device)
        elif switches.wants_flash_backward(q, k, v, features | pads.lengths):
            features["backward"] = "flash"
        if thd_attention_policies is not None:
            offsets = pads.lengths["cu_seqlens_q"]
            each = policies.policies_of(thd_attention_policies, offsets, diagonal)
            attend = functools.partial(policies.attend, each)

        def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v, call = pads.sort(q, k, v, features)
            return pads.restore(attend(q, k, v, **call)).flatten(-2)

        # A cached call has no backward, and raises if its inputs want gradients. That error is
        # right in training mode. In eval mode we turn gradients off instead.
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        with torch.no_grad() if cached and not (trains and self.training) else nullcontext():
            if switches.is_debugging() and context.size == 1:
                who = self.name or f"layer {self.layer_number}"
                switches.log_choice(who, *pads.sort(q, k, v, features))
            recomputes = checkpoint_core_attention and trains
            out = checkpoint(run, q, k, v, use_reentrant=False) if recomputes else run(q, k, v)
        if not self.return_max_logit:
            return out
        with torch.no_grad():
            largest = scores.max_logit(attend, *pads.sort(q, k, v, features))
            return out, context.largest(largest).to(out.dtype)

    def extra_repr(self) -> str:
        dims = (self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v)
        names = ("num_gqa_groups", "qkv_format", "attn_mask_type", "window_size", "softmax_type")
        rest = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.num_attention_heads}, {dims}, {rest}"

    def _check_heads(self, q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
        qk_dim, v_dim = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        groups = self.num_gqa_groups_per_partition
        for name, x, heads, head_dim, rule in (
            ("query_layer", q, self._heads, qk_dim, "num_attention_heads"),
            ("key_layer", k, groups, qk_dim, "num_gqa_groups"),
            ("value_layer", v, groups, v_dim, "num_gqa_groups"),
        ):
            if x.dim() != len(layout) or x.shape[-2] != heads or x.shape[-1] != head_dim:
                expected = ", ".join([*layout[:-2], str(heads), str(head_dim)])
                raise ValueError(
                    f"{name} must have shape [{expected}] for qkv_format {layout!r}, {rule} and "
                    f"kv_channels, got {tuple(x.shape)}"
                )

    def _score_terms(
        self, q: Tensor, bias_type: str, bias: Any, slopes: Any, score_mod: Any
    ) -> Keywords:
        if bias_type == "alibi" and slopes is None:
            if self.tp_size > 1 and self.tp_group is None:
                raise ValueError("with tp_size above 1, ALiBi needs alibi_slopes or a tp_group")
            first = 0 if self.tp_group is None else self.tp_group.rank() * self._heads
            slopes = scores.default_slopes(self.num_attention_heads, first, q)
        terms = scores.bias_terms(bias_type, bias, slopes, self.softmax_scale)
        terms["scale"] = self.softmax_scale
        if score_mod is not None:
            scores.check_score_mod(score_mod)
            terms["score_mod"] = score_mod
        if self.softmax_offset is not None:
            terms["sinks"] = self.softmax_offset.to(q.device)
        elif self.softmax_type == "off-by-one":
            terms["sinks"] = q.new_zeros(self._heads, dtype=torch.float32)
        return terms

    def _own_seed(self, device: torch.device) -> Tensor | None:
        """A dropout seed that differs between ranks, or None if `attention` can draw its own."""
        if self._tracker is not None:
            return self._tracker.draw(device)
        if self.tp_group is not None and self.tp_size > 1:
            return seed_of_rank(draw_seed(device), self.tp_group.rank())
        return None


def _given(argument: Any, default: Any) -> Any:
    return default if argument is None else argument


def _check_not_a_cap(name: str, flag: Any) -> None:
    """TE takes `softcap` at this flag's position, and a cap would pass for True."""
    if isinstance(flag, float):
        raise TypeError(f"{name} must be a bool, got {flag}. Pass softcap by keyword")


def _refuse(reason: str, **in_use: bool) -> None:
    for name, is_used in in_use.items():
        if is_used:
            raise UnsupportedError(f"{name} is not supported: {reason}")
