"""The table of arguments: every one that a call can have, and all that is generic about it.

The ops' schemas and fakes, autograd, `vmap`, sharding, the checks of dtypes, shapes and ranges,
and the features that a backend must declare all follow from these rows. Callers may pass fields by
position and stored programs name them, so a new row goes last and has a default.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from attnfuse_core.features import Feature

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
HALVES = (torch.bfloat16, torch.float16)
QUANTIZED = (torch.int8, torch.float8_e4m3fn)
INTEGERS = (torch.int32, torch.int64)
LAYOUTS = ("bhsd", "bshd", "sbhd", "thd")
FLOAT32 = torch.finfo(torch.float32)  # Kernels hold scales and caps in it.

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""(score, batch, head, q_idx, kv_idx) to the new score. Each is a 0-dim tensor."""


class TensorRow(NamedTuple):
    # A letter for each axis: b is the batch, h the heads, q the queries and k the keys; o is
    # the batch plus one, p pages, n any size, and a digit that size. "|" separates two allowed
    # shapes, with the longer one last, and "*" is any shape.
    # "Q" and "K" stand for the call's layout, with the tokens of that side.
    axes: str
    dtypes: tuple[torch.dtype, ...]
    # What a backend must declare to be given it, and to be asked for its gradient.
    feature: Feature | None = None
    gradient: Feature | None = None  # None if it is not differentiable
    # Whether any axis may have size 1, and leading ones be left out.
    broadcasts: bool = False
    kind: str = "Tensor?"  # as a schema spells it


class OptionRow(NamedTuple):
    kind: str | None  # as a schema spells it; None if no op can take it
    # What a backend must declare to be given any value but the default.
    feature: Feature | None = None
    # What such a value must do, in the words of an error, and the test of that.
    must: str = ""
    holds: Callable[[Any], bool] | None = None


def _one_of(*choices: str | None) -> OptionRow:
    kind = "str?" if None in choices else "str"
    return OptionRow(kind, None, f"be one of {choices}", lambda x: x in choices)


_SCALE = OptionRow("float?", None, "be finite in float32", lambda x: abs(x) <= FLOAT32.max)
_SOFTCAP = OptionRow(
    "float?",
    Feature.SOFTCAP,
    "be positive and finite in float32, or None",
    lambda x: FLOAT32.tiny <= x <= FLOAT32.max,
)
_DROPOUT = OptionRow("float", Feature.DROPOUT, "lie in [0, 1)", lambda x: 0 <= x < 1)

_QUERIES = TensorRow("Q", FLOATS, gradient=Feature.BACKWARD, kind="Tensor")
_KEYS = _QUERIES._replace(axes="K")
_SPARSE = TensorRow("bhq5", (torch.int32,), Feature.SPARSE_MASK, broadcasts=True)
_CAPTURED = TensorRow(
    "*",
    (torch.float32, *HALVES, *INTEGERS, torch.int16, torch.int8, torch.uint8, torch.bool),
    gradient=Feature.CAPTURED_GRADIENT,
    kind="Tensor[]?",
)


class Tensors(NamedTuple):
    """Every tensor of one call, as the caller gave it: any strides, broadcasts not expanded."""

    q: Annotated[Tensor, _QUERIES]
    k: Annotated[Tensor, _KEYS]
    v: Annotated[Tensor, _KEYS]
    # Several, added in order, so that nobody has to build their [B, Hq, Sq, Skv] sum.
    biases: Annotated[
        Sequence[Tensor],
        TensorRow("bhqk", FLOATS, Feature.BIAS, Feature.BIAS_GRADIENT, True, kind="Tensor[]"),
    ] = ()
    alibi: Annotated[
        Tensor | None, TensorRow("h|bh", FLOATS, Feature.ALIBI, Feature.ALIBI_GRADIENT)
    ] = None
    sinks: Annotated[
        Tensor | None, TensorRow("h", FLOATS, Feature.SINKS, Feature.SINKS_GRADIENT)
    ] = None
    mask: Annotated[
        Tensor | None, TensorRow("bhqk", (torch.bool,), Feature.MASK, broadcasts=True)
    ] = None
    q_lens: Annotated[Tensor | None, TensorRow("b", INTEGERS, Feature.LENGTHS)] = None
    kv_lens: Annotated[Tensor | None, TensorRow("b", INTEGERS, Feature.LENGTHS)] = None
    cu_seqlens_q: Annotated[Tensor | None, TensorRow("o", INTEGERS)] = None
    cu_seqlens_kv: Annotated[Tensor | None, TensorRow("o", INTEGERS)] = None
    # k and v are then pools, [pages, Hkv, page size, D] in every layout.
    page_table: Annotated[Tensor | None, TensorRow("bp", INTEGERS, Feature.PAGED)] = None
    # Keys the dropout mask.
    seed: Annotated[Tensor | None, TensorRow("", (torch.int64,))] = None
    # q, k and v then hold E4M3 values, and each stands for them times its scale.
    descale: Annotated[
        Tensor | None, TensorRow("3", (torch.float32,), Feature.FP8, Feature.DESCALE_GRADIENT)
    ] = None
    # A `SparseMask`, as sparse.py describes it.
    sparse_queries: Annotated[Tensor | None, _SPARSE] = None
    sparse_keys: Annotated[Tensor | None, _SPARSE._replace(axes="bh2k", feature=None)] = None
    sparse_runs: Annotated[Tensor | None, TensorRow("n4", (torch.int32,))] = None
    # The numbers that `Options.score_program` reads.
    score_floats: Annotated[
        Tensor | None, TensorRow("n", (torch.float32,), None, Feature.CAPTURED_GRADIENT)
    ] = None
    score_ints: Annotated[Tensor | None, TensorRow("n", (torch.int64,))] = None
    # k and v then hold 8 bits, and each row stands for its values times its scale. These have the
    # shapes of k and v, but for a last axis of 1.
    k_scale: Annotated[Tensor | None, TensorRow("K", (torch.float32,), Feature.QUANTIZED_KV)] = None
    v_scale: Annotated[Tensor | None, TensorRow("K", (torch.float32,))] = None
    # Where each sequence's keys start. Those before are padding, like those past `kv_lens`.
    kv_starts: Annotated[Tensor | None, TensorRow("b", INTEGERS, Feature.LEFT_PADDING)] = None
    # The tensors that `Options.score_program` indexes. A schema's list can't default to empty.
    captured: Annotated[Sequence[Tensor] | None, _CAPTURED] = None
    # [B, Hkv, D]. It is added to each row of k whose scale is negative, as a cache stores them.
    k_center: Annotated[
        Tensor | None, TensorRow("bhd", (torch.float32,), Feature.CENTERED_KEYS)
    ] = None

    def has_terms(self) -> bool:
        """Whether there is a bias or a mask, whose shape must fit the lengths."""
        return bool(self.biases) or self.mask is not None or self.sparse_queries is not None

    def flattened(self) -> tuple[Any, ...]:
        """Each field's tensor, or None if it has none or a list. Then the lists, split by None."""
        if self.captured is not None:
            return (*self._replace(captured=None).flattened(), None, *self.captured)
        return (*self[:3], None, *self[4:], *self.biases)

    @classmethod
    def unflattened(cls, flat: Sequence[Any]) -> "Tensors":
        count = len(cls._fields)
        for end in range(count, len(flat)):
            if flat[end] is None:
                return cls.unflattened(flat[:end])._replace(captured=flat[end + 1 :])
        return cls(flat[0], flat[1], flat[2], flat[count:], *flat[4:count])

    def flattened_names(self) -> tuple[str, ...]:
        """The fields' names, and then bias0, bias1... and captured0, captured1..."""
        if self.captured is not None:
            names = [f"captured{index}" for index in range(len(self.captured))]
            return (*self._replace(captured=None).flattened_names(), "captured", *names)
        if not self.biases:
            return self._fields
        return (*self._fields, *[f"bias{index}" for index in range(len(self.biases))])

    def named(self) -> dict[str, Tensor]:
        """The tensors that were given, under their `flattened_names`."""
        pairs = zip(self.flattened_names(), self.flattened(), strict=True)
        return {name: x for name, x in pairs if x is not None}

    def replaced(self, named: Mapping[str, Tensor | None]) -> "Tensors":
        """`_replace`, by `flattened_names`."""
        pairs = zip(self.flattened_names(), self.flattened(), strict=True)
        return self.unflattened([named.get(name, x) for name, x in pairs])

    def differentiable(self) -> dict[str, Tensor]:
        """Those of `named` that have a gradient."""
        named: dict[str, Any] = {name: self[n] for name, n in _TRAINABLE if self[n] is not None}
        for index, bias in enumerate(self.biases):
            named[f"bias{index}"] = bias
        for index, x in enumerate(self.captured or ()):
            if x.is_floating_point():
                named[f"captured{index}"] = x
        return named


class Options(NamedTuple):
    """Everything else about one call, unchecked. Under tracing, its integers may be symbolic."""

    layout: Annotated[str, _one_of(*LAYOUTS)] = "bhsd"
    scale: Annotated[float | None, _SCALE] = None
    causal: Annotated[bool, OptionRow("bool")] = False
    window_left: Annotated[int | None, OptionRow("SymInt?")] = None
    window_right: Annotated[int | None, OptionRow("SymInt?")] = None
    align: Annotated[str, _one_of("bottom_right", "top_left")] = "bottom_right"
    softcap: Annotated[float | None, _SOFTCAP] = None
    dropout: Annotated[float, _DROPOUT] = 0.0
    max_seqlen_q: Annotated[int | None, OptionRow("SymInt?")] = None
    max_seqlen_kv: Annotated[int | None, OptionRow("SymInt?")] = None
    # If set, a False in `mask` hides nothing. It resets the score to 0 once this many biases are
    # in, and a later bias supplies its value: that is `masked_fill` with a finite number, exactly.
    reset_after: Annotated[int | None, OptionRow("int?", Feature.RESET)] = None
    return_lse: Annotated[bool, OptionRow("bool", Feature.LSE)] = False
    # Names joined by commas, to be tried in that order. A minus before a name rules it out.
    backend: Annotated[str | None, OptionRow("str?")] = None
    # Autograd fills these in, and hands them on to backward: the comma-separated keys of
    # `Tensors.differentiable` that need gradients, and whether torch's deterministic mode is on.
    gradients: Annotated[str, OptionRow("str")] = ""
    deterministic: Annotated[bool, OptionRow("bool")] = False
    # "flash" leaves backward to the FlashAttention-2 in torch, whichever backend ran forward.
    backward: Annotated[str | None, _one_of(None, "flash")] = None
    # With `descale`, the output's dtype. By default bfloat16.
    out_dtype: Annotated[torch.dtype | None, OptionRow("ScalarType?")] = None
    score_mod: Annotated[ScoreMod | None, OptionRow(None, Feature.SCORE_MOD)] = None
    # How the output, and the gradients of q, k and v, lie in memory: the letters of the layout,
    # slowest first. By default they are contiguous.
    out_order: Annotated[str | None, OptionRow("str?")] = None
    gradient_order: Annotated[str | None, OptionRow("str?")] = None
    # What kept `score_mod` from becoming a program, if that was tried.
    untraced: Annotated[str | None, OptionRow(None)] = None
    # A `score_mod` in a form that an op can take (score_program.py).
    score_program: Annotated[str | None, OptionRow("str?", Feature.SCORE_PROGRAM)] = None
    # Lets k and v have this 16-bit dtype under a float32 q. Paged k and v don't need this.
    kv_dtype: Annotated[torch.dtype | None, OptionRow("ScalarType?")] = None
    # What a cache's step promises about its own keys and values: see `Problem`.
    finite_padding: Annotated[bool, OptionRow(None)] = False
    # Gives a sequence the same bits in any batch with the same Sq, on any number of threads.
    batch_invariant: Annotated[bool, OptionRow("bool", Feature.BATCH_INVARIANCE)] = False


class Outputs(NamedTuple):
    """What forward returns."""

    out: Tensor
    lse: Tensor


Gradients = dict[str, Tensor]
"""Keyed like `Tensors.differentiable`; each has its input's shape and dtype."""


def _rows_of(record: type) -> dict[str, Any]:
    hints = get_type_hints(record, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


TENSORS: dict[str, TensorRow] = _rows_of(Tensors)
OPTIONS: dict[str, OptionRow] = _rows_of(Options)
DEFAULTS = Options._field_defaults
# What backward takes ahead of the call, in that order, each with its axes.
RESULTS = {"grad_out": "Q", "grad_lse": "bhq", "out": "Q", "lse": "bhq"}

_LISTS = {"bias": "biases", "captured": "captured"}
_TRAINABLE = tuple(
    (name, position)
    for position, (name, row) in enumerate(TENSORS.items())
    if row.gradient is not None and "[]" not in row.kind
)


def argument_of(name: str) -> str:
    """The field of `Tensors` that holds one of `flattened_names`."""
    return _LISTS.get(name.rstrip("0123456789"), name)


def is_set(option: str, value: Any) -> bool:
    """Whether the value is not the option's default."""
    return value is not None and (DEFAULTS[option] is None or value != DEFAULTS[option])


def parse_backends(option: str | None) -> tuple[list[str], list[str]]:
    """The names that `Options.backend` asks for, in its order, and those that it rules out."""
    words = [] if option is None else option.split(",")
    return [x for x in words if x[:1] != "-"], [x[1:] for x in words if x[:1] == "-"]


def ruling_out(names: Sequence[str]) -> str | None:
    """The `Options.backend` that allows every backend but these."""
    return ",".join([f"-{name}" for name in names]) or None
