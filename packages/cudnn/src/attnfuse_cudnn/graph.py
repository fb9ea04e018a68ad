"""A cuDNN graph as plain data, in cuDNN's conventions. csrc/plan.cc hands it to cuDNN."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from attnfuse_core.fp8 import FP8
from attnfuse_cudnn.spec import GraphSpec

Strides = tuple[int, ...]

PAGE_TABLES = ("k_pages", "v_pages")

# One float each. The "s" are for the probabilities, and cuDNN writes the last two.
FP8_SCALARS = (
    *("descale_q", "descale_k", "descale_v"),
    *("descale_s", "scale_s", "scale_o", "amax_s", "amax_o"),
)


class GraphTensor(NamedTuple):
    """A tensor that must be bound when the graph runs. Its axes are [B, H, S, D]."""

    name: str
    dtype: str
    dims: tuple[int, ...]
    strides: Strides
    # For packed tokens: the operand that holds where each sequence starts, in elements.
    offsets: str | None = None


class PointwiseOp(NamedTuple):
    """One pointwise operation. An input is a constant, an operand or an earlier result."""

    result: str
    op: str
    inputs: tuple[str | int | float, ...]
    dtype: str = "float32"


class Graph(NamedTuple):
    backward: bool
    operands: tuple[GraphTensor, ...]  # Offsets come last.
    kv_len: int
    scale: float
    dropout: float
    # Keys from `left_bound - 1` before the diagonal to `right_bound` after it are visible.
    left_bound: int | None
    right_bound: int | None
    bottom_right: bool
    deterministic: bool
    # What happens to the scaled "scores" before the masks, and to their "gradient" on the way back.
    score_steps: tuple[PointwiseOp, ...]
    gradient_steps: tuple[PointwiseOp, ...]
    # Bounds on the packed tokens, which size backward's workspace.
    q_tokens: int | None
    kv_tokens: int | None


class GraphVariant(NamedTuple):
    """Selects one of a spec's graphs. By default every tensor is contiguous."""

    backward: bool
    # The non-contiguous tensors, with their torch strides.
    strides: tuple[tuple[str, Strides], ...] = ()
    # Bounds on the packed queries and keys, if those are below batch * length.
    tokens: tuple[int, int] | None = None
    pool: int | None = None  # How many pages k and v have, if not just enough for the batch.


def has_packed_stats(spec: GraphSpec) -> bool:
    """Whether softmax statistics are [T, H]. They are [B, H, S] where cuDNN has no such kernel."""
    # For one query, cuDNN writes packed statistics only for the first head of each group.
    return spec.layout == "thd" and spec.gpu.arch // 10 in (9, 10) and spec.q_len > 1


def raw_out_dtype(spec: GraphSpec) -> torch.dtype:
    """What cuDNN writes. From FP8 it gives 16 bits only on Blackwell, since version 9.13."""
    widens = spec.gpu.arch >= 100 and (spec.gpu.cudnn or 0) >= 91300
    return FP8 if spec.fp8 and not widens else spec.dtype


def shift_shape(spec: GraphSpec) -> tuple[int, int, int, int]:
    """One shift for each row of the bias, and for each sequence if their lengths differ."""
    assert spec.bias is not None
    return spec.batch if spec.uneven else spec.bias.shape[0], spec.bias.shape[1], spec.q_len, 1


def _offsets_name(side: str, token_stride: int) -> str:
    return f"{side}_offsets_{token_stride}"


def split_offsets_name(name: str) -> tuple[bool, int]:
    """Whether those offsets are of the keys, and their token stride."""
    side, _, token_stride = name.split("_")
    return side == "kv", int(token_stride)


def describe(spec: GraphSpec, variant: GraphVariant) -> Graph:
    tokens: Sequence[int | None] = (None, None)
    if variant.backward and has_packed_stats(spec):
        tokens = variant.tokens or (spec.batch * spec.q_len, spec.batch * spec.kv_len)
    operands = [*_rows(spec, variant), *_extras(spec, variant)]
    starts = dict.fromkeys(operand.offsets for operand in operands if operand.offsets)
    operands += [_dense(name, torch.int64, (spec.batch + 1, 1, 1, 1)) for name in starts]
    return Graph(
        backward=variant.backward,
        operands=tuple(operands),
        kv_len=spec.kv_len,
        scale=spec.scale,
        dropout=spec.dropout,
        left_bound=None if spec.left is None else spec.left + 1,
        right_bound=spec.right,
        bottom_right=spec.bottom_right,
        deterministic=spec.deterministic,
        score_steps=tuple(_score_steps(spec)),
        gradient_steps=tuple(_gradient_steps(spec)) if variant.backward else (),
        q_tokens=tokens[0],
        kv_tokens=tokens[1],
    )


def _rows(spec: GraphSpec, variant: GraphVariant) -> Iterator[GraphTensor]:
    """The operands that have a row for each token."""
    queries = ("q", spec.layout, (spec.batch, spec.q_heads, spec.q_len))
    keys = ("kv", spec.kv_layout, (spec.batch, spec.kv_heads, spec.kv_len))
    if spec.page_size is not None:
        pool = variant.pool or spec.batch * _pages(spec, spec.page_size)
        keys = ("kv", spec.kv_layout, (pool, spec.kv_heads, spec.page_size))
    tensors = {
        "q": (*queries, spec.head_dim),
        "k": (*keys, spec.head_dim),
        "v": (*keys, spec.v_head_dim),
        "out": (*queries, spec.v_head_dim),
    }
    if variant.backward:
        tensors |= {f"grad_{name}": tensor for name, tensor in tensors.items()}
    given = dict(variant.strides)
    for name, (side, layout, sizes, width) in tensors.items():
        dtype = raw_out_dtype(spec) if name == "out" else FP8 if spec.fp8 else spec.dtype
        yield _laid_out(name, dtype, (*sizes, width), side, layout, given.get(name))
    layout = "thd" if has_packed_stats(spec) else "bhsd"
    yield _laid_out("stats", torch.float32, (*queries[2], 1), "q", layout, None)


def _laid_out(
    name: str,
    dtype: torch.dtype,
    dims: tuple[int, ...],
    side: str,
    layout: str,
    given: Strides | None,
) -> GraphTensor:
    sizes = dict(zip("bhsd", dims, strict=True))
    axes = "bshd" if layout == "thd" else layout
    strides = dict(zip(axes, _contiguous([sizes[axis] for axis in axes]), strict=True))
    offsets = None
    if layout == "thd":
        if given is not None:
            strides["s"], strides["b"] = given[0], given[0] * sizes["s"]
            strides |= _strides_that_matter("hd", given[1:], sizes)
        offsets = _offsets_name(side, strides["s"])
    elif given is not None:
        strides |= _strides_that_matter(axes, given, sizes)
    return GraphTensor(name, _name(dtype), dims, tuple(strides[axis] for axis in "bhsd"), offsets)


def _strides_that_matter(axes: str, strides: Strides, sizes: Mapping[str, int]) -> dict[str, int]:
    """torch may give an axis of size 1 any stride, but cuDNN checks it."""
    return {axis: stride for axis, stride in zip(axes, strides, strict=True) if sizes[axis] > 1}


def _extras(spec: GraphSpec, variant: GraphVariant) -> Iterator[GraphTensor]:
    if spec.lengths:
        yield _dense("q_lens", torch.int32, (spec.batch, 1, 1, 1))
        yield _dense("kv_lens", torch.int32, (spec.batch, 1, 1, 1))
    if spec.page_size is not None:
        for name in PAGE_TABLES:
            yield _dense(name, torch.int32, (spec.batch, 1, _pages(spec, spec.page_size), 1))
    if spec.dropout:
        yield _dense("seed", torch.int64, (1, 1, 1, 1))
        yield _dense("seed_offset", torch.int64, (1, 1, 1, 1))
    if spec.fp8:
        yield from (_dense(name, torch.float32, (1, 1, 1, 1)) for name in FP8_SCALARS)
    if spec.alibi:
        yield _dense("slopes", torch.float32, (spec.batch, spec.q_heads, 1, 1))
    if spec.bias is not None:
        dims, dtype = spec.bias
        given = dict(variant.strides).get("bias")
        if given is not None:  # cuDNN broadcasts by size, not by stride.
            dims = tuple(size if stride else 1 for size, stride in zip(dims, given, strict=True))
        yield _laid_out("bias", dtype, dims, "q", "bhsd", given)
        yield _dense("shifts", torch.float32, shift_shape(spec))
        if variant.backward and spec.bias_gradient:
            yield _dense("grad_bias", dtype, spec.bias.shape)


def _score_steps(spec: GraphSpec) -> Iterator[PointwiseOp]:
    """Softcap, bias and ALiBi. cuDNN's own ALiBi takes no slopes, so we build it from ops."""
    scores = "scores"
    if spec.softcap is not None:
        yield PointwiseOp("uncapped", "div", (scores, float(spec.softcap)))
        yield PointwiseOp("unit", "tanh", ("uncapped",))
        yield PointwiseOp(scores := "capped", "mul", ("unit", float(spec.softcap)))
    if spec.bias is not None:
        yield PointwiseOp("biased", "add", (scores, "bias"))
        scores = "biased"
    if spec.alibi:
        yield PointwiseOp("i", "row", (scores,), "int32")
        yield PointwiseOp("j", "column", (scores,), "int32")
        yield PointwiseOp(past := "past", "sub", ("j", "i"), "int32")
        if spec.bottom_right:
            q_len, kv_len = ("q_lens", "kv_lens") if spec.lengths else (spec.q_len, spec.kv_len)
            yield PointwiseOp("past_last", "sub", (past, kv_len), "int32")
            yield PointwiseOp(past := "past_diagonal", "add", ("past_last", q_len), "int32")
        yield PointwiseOp("distance", "abs", (past,))
        yield PointwiseOp("penalty", "mul", ("distance", "slopes"))
        yield PointwiseOp("sloped", "sub", (scores, "penalty"))
        scores = "sloped"
    if spec.bias is not None:
        yield PointwiseOp("shifted", "sub", (scores, "shifts"))


def _gradient_steps(spec: GraphSpec) -> Iterator[PointwiseOp]:
    if spec.softcap is not None:
        yield PointwiseOp("grad_unit", "mul", ("gradient", float(spec.softcap)))
        yield PointwiseOp("grad_uncapped", "tanh_gradient", ("grad_unit", "uncapped"))
        yield PointwiseOp("grad_scores", "div", ("grad_uncapped", float(spec.softcap)))


def _pages(spec: GraphSpec, page_size: int) -> int:
    return -(-spec.kv_len // page_size)


def _dense(name: str, dtype: torch.dtype, dims: tuple[int, ...]) -> GraphTensor:
    return GraphTensor(name, _name(dtype), dims, _contiguous(dims))


def _contiguous(dims: Sequence[int]) -> Strides:
    strides = [1]
    for size in reversed(dims[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
