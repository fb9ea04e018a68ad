"""`Problem`: one checked call as plain, hashable data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core.call import (
    DEFAULTS,
    HALVES,
    OPTIONS,
    TENSORS,
    Options,
    ScoreMod,
    Tensors,
    argument_of,
    is_set,
    parse_backends,
)
from attnfuse_core.features import Feature
from attnfuse_core.gpu import Gpu, gpu_of
from attnfuse_core.layout import bhsd_shape, kv_layout, out_dtype, token_axis

PADDING_TILE = 128

# The tensors that a `Problem` has a field for. Any other is only named, in `Problem.others`.
_FIELDS = {
    "biases": "biases",
    "alibi": "has_alibi",
    "sinks": "has_sinks",
    "mask": "mask",
    "q_lens": "has_q_lens",
    "kv_lens": "has_kv_lens",
    "page_table": "page_size",
    "descale": "fp8",
}
_FEATURES = tuple(Feature)
_OTHERS = tuple(name for name, row in TENSORS.items() if row.feature and name not in _FIELDS)
_OPTION_FEATURES = {name: row.feature for name, row in OPTIONS.items() if row.feature}
_WORKED_OUT = ("scale", "gradients", "kv_dtype")


class ScoreTerm(NamedTuple):
    """A bias or a mask. Its shape has four entries, each 1 or that of [B, Hq, Sq, Skv]."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "ScoreTerm":
        return cls((1,) * (4 - tensor.dim()) + tuple(tensor.shape), tensor.dtype)


class Problem(NamedTuple):
    """All that selection and plan caches may know about a call. It holds no tensor."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    q_heads: int
    kv_heads: int
    # Padded lengths; for packed or paged sequences, bounds on the longest.
    q_len: int
    kv_len: int
    head_dim: int
    v_head_dim: int
    scale: float
    layout: str = "bhsd"
    # A query sees from `left` keys before its diagonal to `right` keys after it. None is
    # unbounded, and causal is `right == 0`.
    left: int | None = None
    right: int | None = None
    align: str = "bottom_right"
    softcap: float | None = None
    dropout: float = 0.0
    biases: tuple[ScoreTerm, ...] = ()
    mask: ScoreTerm | None = None
    reset_after: int | None = None
    has_alibi: bool = False
    has_sinks: bool = False
    has_q_lens: bool = False
    has_kv_lens: bool = False
    page_size: int | None = None
    return_lse: bool = False
    # The keys of `Tensors.differentiable` whose gradients will be asked for.
    gradients: tuple[str, ...] = ()
    deterministic: bool = False
    gpu: Gpu | None = None
    # The backend that the caller named. A backend may take some problems only when asked to.
    backend: str | None = None
    backward: str | None = None
    # Whether q, k and v are E4M3. `dtype` is then the output's alone.
    fp8: bool = False
    # Whether backward is given the `lse` and `out` of more keys than these, as in a ring of ranks.
    partial: bool = False
    score_mod: ScoreMod | None = None
    others: tuple[str, ...] = ()
    # A backend may ignore these, at the price of a copy of its results.
    out_order: str | None = None
    gradient_order: str | None = None
    untraced: str | None = None
    score_program: str | None = None
    kv_dtype: torch.dtype | None = None  # if it is not q's
    # A promise to a backend that `READS_PADDING`: k and v are finite past each of `kv_lens`, up to
    # the next multiple of `PADDING_TILE`, and every entry of the page table names a page.
    finite_padding: bool = False
    batch_invariant: bool = False
    # The name and value of each option that implies a feature, is set, and has no field above.
    other_options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(
        cls,
        tensors: Tensors,
        options: Options,
        gpu_of: Callable[[torch.device], Gpu | None] = gpu_of,
    ) -> "Problem":
        """Describes a call that passed `check_call`. Traced code must bring its own `gpu_of`."""
        batch, q_heads, _, head_dim = bhsd_shape(tensors.q, options.layout)
        _, kv_heads, rows, v_head_dim = bhsd_shape(tensors.v, kv_layout(tensors, options.layout))
        if tensors.cu_seqlens_q is not None:
            batch = tensors.cu_seqlens_q.shape[0] - 1
        other_options = [(name, getattr(options, name)) for name in _OTHER_OPTIONS]
        return cls(
            **_by_lengths(tensors, options),
            **{name: getattr(options, name) for name in _COPIED},
            device=tensors.q.device,
            dtype=out_dtype(tensors, options),
            batch=batch,
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            v_head_dim=v_head_dim,
            scale=max(head_dim, 1) ** -0.5 if options.scale is None else options.scale,
            has_alibi=tensors.alibi is not None,
            has_sinks=tensors.sinks is not None,
            has_q_lens=tensors.q_lens is not None,
            has_kv_lens=tensors.kv_lens is not None,
            page_size=None if tensors.page_table is None else rows,
            gradients=tuple(options.gradients.split(",")) if options.gradients else (),
            gpu=gpu_of(tensors.q.device),
            fp8=tensors.descale is not None,
            kv_dtype=None if tensors.k.dtype == tensors.q.dtype else tensors.k.dtype,
            others=tuple([name for name in _OTHERS if getattr(tensors, name) is not None]),
            other_options=tuple([pair for pair in other_options if is_set(*pair)]),
        )

    def resized(self, tensors: Tensors, options: Options) -> "Problem":
        """`of`, in less time, for a call that differs from this one only in its lengths."""
        return self._replace(**_by_lengths(tensors, options))

    @staticmethod
    def reads_values(tensors: Tensors, options: Options) -> bool:
        """Whether `of` looks into a tensor, rather than at its shape alone."""
        return (tensors.cu_seqlens_q is not None and options.max_seqlen_q is None) or (
            tensors.cu_seqlens_kv is not None and options.max_seqlen_kv is None
        )

    @property
    def training(self) -> bool:
        """Whether a backward pass may follow."""
        return bool(self.gradients)

    @property
    def named_backends(self) -> list[str]:
        """Those that the caller asked for, in the order to try them."""
        return parse_backends(self.backend)[0]

    def has(self, name: str) -> bool:
        """Whether the call was given this tensor, of those that imply a feature."""
        return bool(getattr(self, _FIELDS[name])) if name in _FIELDS else name in self.others

    def option(self, name: str) -> Any:
        """The value of an option, of those that imply a feature."""
        if name in _COPIED:
            return getattr(self, name)
        return dict(self.other_options).get(name, DEFAULTS[name])

    @property
    def uneven(self) -> bool:
        """Whether the real lengths are known only on the device."""
        return self.has_q_lens or self.has_kv_lens or self.layout == "thd"

    @property
    def group(self) -> int:
        """How many query heads read each KV head."""
        return self.q_heads // self.kv_heads if self.kv_heads else 1

    @property
    def _indexes_keys(self) -> bool:
        """Whether a key's own index matters, and not only its distance from the last key."""
        terms = self.biases or self.mask or self.has("sparse_queries") or self.dropout
        is_modified = self.score_mod is not None or self.score_program is not None
        return bool(terms) or is_modified or self.align == "top_left" or self.training

    @property
    def features(self) -> list[Feature]:
        used = {
            Feature.GROUPED_HEADS: self.q_heads != self.kv_heads,
            Feature.UNEQUAL_HEAD_DIMS: self.head_dim != self.v_head_dim,
            Feature.CAUSAL: self.right == 0,
            Feature.WINDOW: self.left is not None or bool(self.right),
            Feature.PACKED: self.layout == "thd",
            Feature.NARROW_KV: self.kv_dtype in HALVES,
            Feature.BACKWARD: self.training,
            Feature.LSE_GRADIENT: self.return_lse and self.training,
            Feature.PAGED_GRADIENT: self.page_size is not None and self.training,
            Feature.INDEXED_LEFT_PADDING: self.has("kv_starts") and self._indexes_keys,
        }
        used |= {x: is_set(name, self.option(name)) for name, x in _OPTION_FEATURES.items()}
        trained = [argument_of(name) for name in self.gradients]
        for name, row in TENSORS.items():
            if row.feature is not None and self.has(name):
                used[row.feature] = True
            if row.gradient is not None and name in trained:
                used[row.gradient] = True
        return [feature for feature in _FEATURES if used.get(feature)]


# An option goes as it is into the field of its name, unless `Problem.of` works that one out.
_COPIED = tuple(x for x in OPTIONS if x in Problem._fields and x not in _WORKED_OUT)
_OTHER_OPTIONS = tuple(name for name in _OPTION_FEATURES if name not in _COPIED)


def _by_lengths(tensors: Tensors, options: Options) -> dict[str, Any]:
    """The fields of a `Problem` that change with its lengths."""
    axis = token_axis(options.layout)
    q_len, kv_len = tensors.q.shape[axis], tensors.v.shape[axis]
    if tensors.page_table is not None:
        kv_len = paged_length(tensors.page_table, tensors.v.shape[2], options)
    if tensors.cu_seqlens_q is not None:
        q_len = _longest(tensors, tensors.cu_seqlens_q, options.max_seqlen_q, q_len)
    if tensors.cu_seqlens_kv is not None:
        kv_len = _longest(tensors, tensors.cu_seqlens_kv, options.max_seqlen_kv, kv_len)
    return {
        "q_len": q_len,
        "kv_len": kv_len,
        "left": _window_bound(options.window_left, q_len, kv_len),
        "right": 0 if options.causal else _window_bound(options.window_right, q_len, kv_len),
        "biases": tuple(map(ScoreTerm.of, tensors.biases)),
        "mask": None if tensors.mask is None else ScoreTerm.of(tensors.mask),
    }


def paged_length(page_table: Tensor, page_size: int, options: Options) -> int:
    """The Skv of paged keys: all that the table has room for, unless the caller states less."""
    room = page_table.shape[1] * page_size
    return room if options.max_seqlen_kv is None else options.max_seqlen_kv


def _longest(tensors: Tensors, cu_seqlens: Tensor, stated: int | None, tokens: int) -> int:
    """Time and memory follow this, so it is held to the tokens, unless it shapes a bias or mask."""
    if stated is None:  # On a GPU, this waits for the device.
        return min(max([0, *cu_seqlens.diff().tolist()]), tokens)
    return stated if tensors.has_terms() else min(stated, tokens)


def _window_bound(bound: int | None, q_len: int, kv_len: int) -> int | None:
    """Drops a window bound that hides nothing, so kernels never see one that could overflow."""
    if isinstance(kv_len, Tensor):  # `jit.trace` would repeat the answer for longer inputs.
        return bound
    return None if bound is None or bound >= max(q_len, kv_len) else bound
