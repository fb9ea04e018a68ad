"""A cuDNN graph as plain data, in cuDNN's conventions. csrc/plan.cc hands it to cuDNN."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from attnfuse_core.fp8 import FP8
from attnfuse_cudnn.form import Form

Strides = tuple[int, ...]

PAGE_TABLES = ("k_pages", "v_pages")

# One float each. The "s" are for the probabilities, and cuDNN writes the last two.
FP8_SCALARS = (
    *("descale_q", "descale_k", "descale_v"),
    *("descale_s", "scale_s", "scale_o", "amax_s", "amax_o"),
)


class Operand(NamedTuple):
    """A tensor that must be bound when the graph runs. Its axes are [B, H, S, D]."""

    name: str
    dtype: str
    dims: tuple[int, ...]
    strides: Strides
    # For packed tokens: the operand that holds where each sequence starts, in elements.
    offsets: str | None = None


class Step(NamedTuple):
    """One pointwise operation. An input is a constant, an operand or an earlier result."""

    result: str
    op: str
    inputs: tuple[str | int | float, ...]
    dtype: str = "float32"


class Graph(NamedTuple):
    backward: bool
    operands: tuple[Operand, ...]  # Offsets come last.
    kv_len: int
    scale: float
    dropout: float
    # Keys from `left_bound - 1` before the diagonal to `right_bound` after it are visible.
    left_bound: int | None
    right_bound: int | None
    bottom_right: bool
    deterministic: bool
    # What happens to the scaled "scores" before the masks, and to their "gradient" on the way back.
    score_steps: tuple[Step, ...]
    gradient_steps: tuple[Step, ...]
    # Bounds on the packed tokens, which size backward's workspace.
    q_tokens: int | None
    kv_tokens: int | None


class Variant(NamedTuple):
    """Which of a form's graphs. By default every tensor is contiguous."""

    backward: bool
    # The tensors that are not, each with its strides as torch gives them.
    strides: tuple[tuple[str, Strides], ...] = ()
    # Bounds on the packed queries and keys, if those are below batch * length.
    tokens: tuple[int, int] | None = None
    pool: int | None = None  # How many pages k and v have, if not just enough for the batch.


def has_packed_stats(form: Form) -> bool:
    """Whether softmax statistics are [T, H]. They are [B, H, S] where cuDNN has no such kernel."""
    # For one query, cuDNN writes packed statistics only for the first head of each group.
    return form.layout == "thd" and form.gpu.arch // 10 in (9, 10) and form.q_len > 1


def raw_out_dtype(form: Form) -> torch.dtype:
    """What cuDNN writes. From FP8 it gives 16 bits only on Blackwell, since version 9.13."""
    widens = form.gpu.arch >= 100 and (form.gpu.cudnn or 0) >= 91300
    return FP8 if form.fp8 and not widens else form.dtype


def shift_shape(form: Form) -> tuple[int, int, int, int]:
    """One shift for each row of the bias, and for each sequence if their lengths differ."""
    assert form.bias is not None
    return form.batch if form.uneven else form.bias.shape[0], form.bias.shape[1], form.q_len, 1


def _offsets_name(side: str, token_stride: int) -> str:
    return f"{side}_offsets_{token_stride}"


def split_offsets_name(name: str) -> tuple[bool, int]:
    """Whether those offsets are of the keys, and their token stride."""
    side, _, token_stride = name.split("_")
    return side == "kv", int(token_stride)


def describe(form: Form, variant: Variant) -> Graph:
    tokens: Sequence[int | None] = (None, None)
    if variant.backward and has_packed_stats(form):
        tokens = variant.tokens or (form.batch * form.q_len, form.batch * form.kv_len)
    operands = [*_rows(form, variant), *_extras(form, variant)]
    starts = dict.fromkeys(operand.offsets for operand in operands if operand.offsets)
    operands += [_dense(name, torch.int64, (form.batch + 1, 1, 1, 1)) for name in starts]
    return Graph(
        backward=variant.backward,
        operands=tuple(operands),
        kv_len=form.kv_len,
        scale=form.scale,
        dropout=form.dropout,
        left_bound=None if form.left is None else form.left + 1,
        right_bound=form.right,
        bottom_right=form.bottom_right,
        deterministic=form.deterministic,
        score_steps=tuple(_score_steps(form)),
        gradient_steps=tuple(_gradient_steps(form)) if variant.backward else (),
        q_tokens=tokens[0],
        kv_tokens=tokens[1],
    )


def _rows(form: Form, variant: Variant) -> Iterator[Operand]:
    """The operands that have a row for each token."""
    queries = ("q", form.layout, (form.batch, form.q_heads, form.q_len))
    keys = ("kv", form.kv_layout, (form.batch, form.kv_heads, form.kv_len))
    if form.page_size is not None:
        pool = variant.pool or form.batch * _pages(form, form.page_size)
        keys = ("kv", form.kv_layout, (pool, form.kv_heads, form.page_size))
    tensors = {
        "q": (*queries, form.head_dim),
        "k": (*keys, form.head_dim),
        "v": (*keys, form.v_head_dim),
        "out": (*queries, form.v_head_dim),
    }
    if variant.backward:
        tensors |= {f"grad_{name}": tensor for name, tensor in tensors.items()}
    given = dict(variant.strides)
    for name, (side, layout, sizes, width) in tensors.items():
        dtype = raw_out_dtype(form) if name == "out" else FP8 if form.fp8 else form.dtype
        yield _laid_out(name, dtype, (*sizes, width), side, layout, given.get(name))
    layout = "thd" if has_packed_stats(form) else "bhsd"
    yield _laid_out("stats", torch.float32, (*queries[2], 1), "q", layout, None)


def _laid_out(
    name: str,
    dtype: torch.dtype,
    dims: tuple[int, ...],
    side: str,
    layout: str,
    given: Strides | None,
) -> Operand:
    sizes = dict(zip("bhsd", dims, strict=True))
    axes = "bshd" if layout == "thd" else layout
    strides = dict(zip(axes, _contiguous([sizes[axis] for axis in axes]), strict=True))
    offsets = None
    if layout == "thd":
        if given is not None:
            strides["s"], strides["b"] = given[0], given[0] * sizes["s"]
            strides |= _significant("hd", given[1:], sizes)
        offsets = _offsets_name(side, strides["s"])
    elif given is not None:
        strides |= _significant(axes, given, sizes)
    return Operand(name, _name(dtype), dims, tuple(strides[axis] for axis in "bhsd"), offsets)


def _significant(axes: str, strides: Strides, sizes: Mapping[str, int]) -> dict[str, int]:
    """torch may give an axis of size 1 any stride, but cuDNN checks it."""
    return {axis: stride for axis, stride in zip(axes, strides, strict=True) if sizes[axis] > 1}


def _extras(form: Form, variant: Variant) -> Iterator[Operand]:
    if form.lengths:
        yield _dense("q_lens", torch.int32, (form.batch, 1, 1, 1))
        yield _dense("kv_lens", torch.int32, (form.batch, 1, 1, 1))
    if form.page_size is not None:
        for name in PAGE_TABLES:
            yield _dense(name, torch.int32, (form.batch, 1, _pages(form, form.page_size), 1))
    if form.dropout:
        yield _dense("seed", torch.int64, (1, 1, 1, 1))
        yield _dense("seed_offset", torch.int64, (1, 1, 1, 1))
    if form.fp8:
        yield from (_dense(name, torch.float32, (1, 1, 1, 1)) for name in FP8_SCALARS)
    if form.alibi:
        yield _dense("slopes", torch.float32, (form.batch, form.q_heads, 1, 1))
    if form.bias is not None:
        dims, dtype = form.bias
        given = dict(variant.strides).get("bias")
        if given is not None:  # cuDNN broadcasts by size, not by stride.
            dims = tuple(size if stride else 1 for size, stride in zip(dims, given, strict=True))
        yield _laid_out("bias", dtype, dims, "q", "bhsd", given)
        yield _dense("shifts", torch.float32, shift_shape(form))
        if variant.backward and form.bias_gradient:
            yield _dense("grad_bias", dtype, form.bias.shape)


def _score_steps(form: Form) -> Iterator[Step]:
    """Steps 2 and 3 of the definition. cuDNN's own ALiBi takes no slopes, so this spells it out."""
    scores = "scores"
    if form.softcap is not None:
        yield Step("uncapped", "div", (scores, float(form.softcap)))
        yield Step("unit", "tanh", ("uncapped",))
        yield Step(scores := "capped", "mul", ("unit", float(form.softcap)))
    if form.bias is not None:
        yield Step("biased", "add", (scores, "bias"))
        scores = "biased"
    if form.alibi:
        yield Step("i", "row", (scores,), "int32")
        yield Step("j", "column", (scores,), "int32")
        yield Step(past := "past", "sub", ("j", "i"), "int32")
        if form.bottom_right:
            q_len, kv_len = ("q_lens", "kv_lens") if form.lengths else (form.q_len, form.kv_len)
            yield Step("past_last", "sub", (past, kv_len), "int32")
            yield Step(past := "past_diagonal", "add", ("past_last", q_len), "int32")
        yield Step("distance", "abs", (past,))
        yield Step("penalty", "mul", ("distance", "slopes"))
        yield Step("sloped", "sub", (scores, "penalty"))
        scores = "sloped"
    if form.bias is not None:
        yield Step("shifted", "sub", (scores, "shifts"))


def _gradient_steps(form: Form) -> Iterator[Step]:
    if form.softcap is not None:
        yield Step("grad_unit", "mul", ("gradient", float(form.softcap)))
        yield Step("grad_uncapped", "tanh_gradient", ("grad_unit", "uncapped"))
        yield Step("grad_scores", "div", ("grad_uncapped", float(form.softcap)))


def _pages(form: Form, page_size: int) -> int:
    return -(-form.kv_len // page_size)


def _dense(name: str, dtype: torch.dtype, dims: tuple[int, ...]) -> Operand:
    return Operand(name, _name(dtype), dims, _contiguous(dims))


def _contiguous(dims: Sequence[int]) -> Strides:
    strides = [1]
    for size in reversed(dims[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
