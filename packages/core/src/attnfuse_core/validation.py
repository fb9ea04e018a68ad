"""Checks that read no tensor. Each error names the argument, what it expects and what it got."""

import torch
from torch import Tensor

from attnfuse_core.call import (
    FLOAT32,
    FLOATS,
    HALVES,
    INTEGERS,
    OPTIONS,
    QUANTIZED,
    TENSORS,
    Options,
    TensorRow,
    Tensors,
    argument_of,
)
from attnfuse_core.errors import UnsupportedError
from attnfuse_core.fp8 import FP8
from attnfuse_core.layout import bhsd_shape, kv_layout, lse_dtype, output_shapes
from attnfuse_core.problem import paged_length
from attnfuse_core.score_program import tensors_read
from attnfuse_core.sparse import shape_of
from attnfuse_core.symbols import can_broadcast, certainly

_AXIS_WORDS = {"b": "B", "h": "Hq", "q": "Sq", "k": "Skv", "o": "B + 1", "n": "N"}
_ORDERS = ("bhsd", "bshd", "hbsd", "hsbd", "sbhd", "shbd")
_NEEDS = {"page_table": "kv_lens", "kv_starts": "kv_lens", "k_center": "k_scale"}
_RANGED = {name: row for name, row in OPTIONS.items() if row.holds}

# Kernels hold positions, and sums of two of them, in 32 bits.
MAX_LENGTH = 2**30


def check_call(tensors: Tensors, options: Options) -> None:
    """Checks all that needs no tensor's contents, so it also runs on fake tensors."""
    _check_options(options)
    _check_fp8(tensors, options)
    _check_dtypes_and_devices(tensors, options)
    _check_qkv(tensors, options.layout)
    _check_stored_keys(tensors, options)
    _check_packing(tensors, options)
    _check_sparse_mask(tensors)
    _check_score_program(tensors, options)
    for name, other in _NEEDS.items():
        if getattr(tensors, name) is not None and getattr(tensors, other) is None:
            raise ValueError(f"{name} needs {other}, got None")

    batch, heads, q_len, _ = bhsd_shape(tensors.q, options.layout)
    lengths: tuple[int | None, int | None] = (q_len, bhsd_shape(tensors.k, options.layout)[2])
    if tensors.cu_seqlens_q is not None:
        batch = tensors.cu_seqlens_q.shape[0] - 1
        lengths = (options.max_seqlen_q, options.max_seqlen_kv)
    if tensors.page_table is not None:
        lengths = (lengths[0], _check_paging(tensors, tensors.page_table, batch, options))
    check_shapes(tensors, batch, heads, *lengths)
    if tensors.k_center is not None:
        _, kv_heads, _, head_dim = bhsd_shape(tensors.k, kv_layout(tensors, options.layout))
        got, shape = tuple(tensors.k_center.shape), (batch, kv_heads, head_dim)
        if not _fits(got, shape, broadcasts=False):
            raise ValueError(f"k_center must have shape [B, Hkv, D] = {shape}, got {got}")
    if (after := options.reset_after) is not None:
        if tensors.mask is None:
            raise ValueError(f"reset_after={after} needs a mask, got None")
        if not 0 <= after < len(tensors.biases):
            raise ValueError(f"reset_after must index {len(tensors.biases)} biases, got {after}")
    if options.dropout > 0 and tensors.seed is None:
        raise ValueError(f"dropout={options.dropout} needs a seed, got None")
    if options.gradients:
        wanted, known = options.gradients.split(","), list(tensors.differentiable())
        if len(set(wanted) & set(known)) != len(wanted):
            raise ValueError(f"gradients must list some of {known} once, got {options.gradients!r}")


def check_shapes(
    tensors: Tensors, batch: int, heads: int, q_len: int | None, kv_len: int | None
) -> None:
    """Holds each tensor to its row's axes. A length is None while only the device knows it."""
    sizes = {"b": batch, "h": heads, "q": q_len, "k": kv_len, "o": batch + 1, "n": None}
    if tensors.sparse_queries is not None and tensors.sparse_keys is not None:
        shape = shape_of(tensors.sparse_queries, tensors.sparse_keys)
        _check_shape("mask", shape, TENSORS["mask"], sizes)
    for name, x in tensors.named().items():
        row = TENSORS[argument_of(name)]
        # Those with other axes, such as q's, have rules of their own.
        if all(axis in sizes or axis in "|0123456789" for axis in row.axes):
            _check_shape(label_of(name), tuple(x.shape), row, sizes)


def label_of(name: str) -> str:
    """What the caller calls one of `Tensors.flattened_names`."""
    if name.startswith("sparse_"):
        return "mask"
    if name.startswith(("score_", "captured")):
        return "a tensor in score_mod"
    return "bias" if argument_of(name) == "biases" else name


def check_outputs(tensors: Tensors, layout: str, **given: Tensor | None) -> None:
    """Checks what backward is handed: `out`, `lse`, and their gradients as `grad_out` and so on."""
    q, (out_shape, lse_shape) = tensors.q, output_shapes(tensors, layout)
    for name, x in given.items():
        is_lse = name.endswith("lse")
        expected = (lse_shape, lse_dtype(q.dtype)) if is_lse else (out_shape, q.dtype)
        if x is not None and (tuple(x.shape), x.dtype, x.device) != (*expected, q.device):
            raise ValueError(
                f"{name} must have shape {expected[0]} and dtype {expected[1]} on {q.device}, "
                f"got {tuple(x.shape)} and {x.dtype} on {x.device}"
            )


def check_descale(descale: object, device: torch.device, by_row: bool = False) -> None:
    """Checks the three scales as `attention` takes them. `by_row`, k's and v's may be many."""
    rule = "descale must be (q's scale, k's scale, v's scale)"
    if not isinstance(descale, (tuple, list)):
        raise TypeError(f"{rule}, got {type(descale).__name__}")
    if len(descale) != 3:
        raise TypeError(f"{rule}, got {len(descale)} scales")
    for name, x in zip("qkv", descale, strict=True):
        if isinstance(x, Tensor):
            may_be_many = by_row and name != "q"
            if not (
                x.is_floating_point() and x.device == device and (may_be_many or x.numel() == 1)
            ):
                raise ValueError(
                    f"descale's tensors must each hold {'floats' if may_be_many else 'one float'} "
                    f"on q's device, {device}, "
                    f"got shape {tuple(x.shape)} and {x.dtype} on {x.device}"
                )
        elif isinstance(x, bool) or not isinstance(x, (int, float)):
            raise TypeError(f"descale must hold floats or tensors, got {type(x).__name__}")
        elif not 0 < x <= FLOAT32.max:
            raise ValueError(f"descale must hold positive, finite scales, got {x}")


def check_integers(name: str, x: Tensor) -> None:
    if x.dtype not in INTEGERS:
        raise TypeError(f"{name} must have dtype torch.int32 or torch.int64, got {x.dtype}")


def _check_fp8(tensors: Tensors, options: Options) -> None:
    if tensors.descale is None:
        if options.out_dtype is not None:
            raise ValueError(f"out_dtype={options.out_dtype} needs descale, got None")
    elif options.out_dtype not in (None, *FLOATS[:3]):
        raise TypeError(f"out_dtype must be one of {FLOATS[:3]}, got {options.out_dtype}")
    elif options.gradients:
        # Autograd would round the gradient of an E4M3 tensor to E4M3, where most of it is zero.
        raise UnsupportedError(
            f"FP8 attention (descale) has no gradients, but {options.gradients} requires grad: "
            "use torch.no_grad(), or train on 16-bit q, k and v"
        )


def _check_options(options: Options) -> None:
    for name, row in _RANGED.items():
        if (x := getattr(options, name)) is not None and row.holds and not row.holds(x):
            got = repr(x) if isinstance(x, str) else x  # Dynamo has no `repr` of a symbol.
            raise ValueError(f"{name} must {row.must}, got {got}")
    for name in ("out_order", "gradient_order"):
        order = getattr(options, name)
        if order is not None and (options.layout != "bhsd" or order not in _ORDERS):
            rule = f"{name} must be None or, in layout 'bhsd', one of {_ORDERS}"
            raise ValueError(f"{rule}, got {order!r} in layout {options.layout!r}")
    if options.score_mod is not None and not callable(options.score_mod):
        raise TypeError(
            "score_mod must be a function of (score, batch, head, q_idx, kv_idx) or None, "
            f"got {type(options.score_mod).__name__}"
        )
    window = (options.window_left, options.window_right)
    if any(bound is not None and certainly(bound < 0) for bound in window):
        raise ValueError(f"window bounds must be at least 0, or None for no bound, got {window}")


def _check_stored_keys(tensors: Tensors, options: Options) -> None:
    """Checks k and v that have fewer bits than q, as a cache may store them."""
    scales = tensors.k_scale, tensors.v_scale
    if any(x is not None for x in scales):
        if tensors.descale is not None:
            raise ValueError("k_scale and v_scale need float queries, got FP8 ones with descale")
        for name, x, scale in zip("kv", tensors[1:3], scales, strict=True):
            shape, got = (*x.shape[:-1], 1), None if scale is None else tuple(scale.shape)
            if got is None or not _fits(got, shape, broadcasts=False):
                raise ValueError(f"{name}'s scales must have shape {shape}, got {got}")
    if options.gradients and tensors.k.dtype != tensors.q.dtype:
        raise UnsupportedError(
            f"attention over keys stored in {tensors.k.dtype} has no gradients, but "
            f"{options.gradients} requires grad: use torch.no_grad()"
        )


def _advice_on_dtype(name: str, dtype: torch.dtype) -> str:
    """SDPA has one argument for both a mask and a bias, so callers mix ours up."""
    if name == "mask" and dtype.is_floating_point:
        return ". Pass a mask that is added to the scores as bias="
    if name == "mask":
        return ". If nonzero means keep, pass mask.bool()"
    if name == "bias" and dtype == torch.bool:
        return ". Pass a boolean mask as mask="
    return ""


def _check_dtypes_and_devices(tensors: Tensors, options: Options) -> None:
    q, k = tensors[:2]
    may_narrow = tensors.page_table is not None or options.kv_dtype == k.dtype
    for field, tensor in tensors.named().items():
        name, dtypes, why = label_of(field), TENSORS[argument_of(field)].dtypes, ""
        if name in ("q", "k", "v") and tensors.descale is not None:
            dtypes, why = (FP8,), " with descale"
        elif name == "k" and tensors.k_scale is not None:
            dtypes, why = QUANTIZED, " with scales"
        elif name == "k" and may_narrow and q.dtype == torch.float32 and k.dtype in HALVES:
            dtypes = HALVES
        elif name == "v" and k.dtype != q.dtype:
            dtypes, why = (k.dtype,), " like k"
        elif name in ("k", "v"):
            dtypes, why = (q.dtype,), " like q" + ", or descale" * (tensor.dtype in QUANTIZED)
        elif name == "q" and q.dtype == FP8:
            why = " without descale"
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            got = f"{tensor.dtype}{_advice_on_dtype(name, tensor.dtype)}"
            raise TypeError(f"{name} must have dtype {expected}{why}, got {got}")
        if tensor.layout != torch.strided or tensor.is_nested:
            got = "a nested one" if tensor.is_nested else f"layout {tensor.layout}"
            raise TypeError(f"{name} must be a dense tensor, got {got}")
        if tensor.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {tensor.device}")


def _check_qkv(tensors: Tensors, layout: str) -> None:
    kv_axes = kv_layout(tensors, layout)
    for name, tensor, axes in zip("qkv", tensors[:3], (layout, kv_axes, kv_axes), strict=True):
        if tensor.dim() != len(axes):
            raise ValueError(
                f"{name} must have {len(axes)} dimensions in layout {axes!r}, "
                f"got shape {tuple(tensor.shape)}"
            )
        # A symbolic size would gain a guard. It is checked when the call runs.
        if any(isinstance(n, int) and certainly(n > MAX_LENGTH) for n in tensor.shape):
            raise ValueError(
                f"{name} may have {MAX_LENGTH} elements along an axis, "
                f"got shape {tuple(tensor.shape)}"
            )
    batch, q_heads, _, head_dim = bhsd_shape(tensors.q, layout)
    k_batch, kv_heads, kv_len, k_head_dim = bhsd_shape(tensors.k, kv_axes)
    v_batch, v_heads, v_len, _ = bhsd_shape(tensors.v, kv_axes)
    for name, what, other, expected, got in (
        ("k", "batch size", "q", batch if tensors.page_table is None else k_batch, k_batch),
        ("k", "head dim", "q", head_dim, k_head_dim),
        ("v", "batch size", "k", k_batch, v_batch),
        ("v", "number of heads", "k", kv_heads, v_heads),
        ("v", "length", "k", kv_len, v_len),
    ):
        if certainly(got != expected):
            raise ValueError(
                f"{name} must have {other}'s {what}, {expected}, got {got} (layout {layout!r})"
            )
    if certainly(q_heads != kv_heads) and (
        certainly(kv_heads == 0) or certainly(q_heads % kv_heads != 0)
    ):
        raise ValueError(
            f"k's number of heads must divide q's, {q_heads}, got {kv_heads} (layout {layout!r})"
        )


def _check_packing(tensors: Tensors, options: Options) -> None:
    for side, offsets, longest in (
        ("q", tensors.cu_seqlens_q, options.max_seqlen_q),
        ("kv", tensors.cu_seqlens_kv, options.max_seqlen_kv),
    ):
        if longest is not None and certainly(longest < 0):
            raise ValueError(f"max_seqlen_{side} must be at least 0, got {longest}")
        if side == "kv" and tensors.page_table is not None:
            if offsets is not None:
                raise ValueError("cu_seqlens_kv must be None with a page_table: pass kv_lens")
        elif options.layout != "thd":
            if offsets is not None or longest is not None:
                name = f"max_seqlen_{side}" if offsets is None else f"cu_seqlens_{side}"
                raise ValueError(f"{name} needs layout 'thd', got layout {options.layout!r}")
        elif offsets is None:
            raise ValueError(f"layout 'thd' needs cu_seqlens_{side}, got None")
        elif offsets.dim() != 1 or certainly(offsets.shape[0] == 0):
            got = tuple(offsets.shape)
            raise ValueError(f"cu_seqlens_{side} must have shape [B + 1], got {got}")


def _check_sparse_mask(tensors: Tensors) -> None:
    queries, keys, runs = tensors.sparse_queries, tensors.sparse_keys, tensors.sparse_runs
    if queries is None and keys is None and runs is None:
        return
    if queries is None or keys is None or runs is None:
        raise ValueError("sparse_queries, sparse_keys and sparse_runs go together, got only some")
    shapes = tuple(queries.shape), tuple(keys.shape), tuple(runs.shape)
    if (shapes[0][3:], shapes[1][2:-1], shapes[2][1:]) != ((5,), (2,), (4,)) or certainly(
        runs.shape[0] == 0
    ):
        raise ValueError(f"mask must hold the tensors of a SparseMask, got shapes {shapes}")


def _check_score_program(tensors: Tensors, options: Options) -> None:
    missing = [x is None for x in (options.score_program, tensors.score_floats, tensors.score_ints)]
    if any(missing) and not all(missing):
        raise ValueError("score_program, score_floats and score_ints go together, got only some")
    if options.score_program is None:
        if tensors.captured:
            raise ValueError("captured needs a score_program, got None")
        return
    if options.reset_after is not None:
        raise ValueError(f"score_program needs reset_after=None, got {options.reset_after}")
    captured = tensors.captured or ()
    for step, index, axis in tensors_read(options.score_program):
        if index >= len(captured):
            raise ValueError(f"score_program reads captured[{index}], got {len(captured)} tensors")
        x = captured[index]
        is_loaded = axis == x.dim() and x.is_floating_point() == (step == "load")
        if not (is_loaded if step.endswith("load") else step == "tensor" or axis < x.dim()):
            raise ValueError(
                f"score_program's {step} after {axis} indices must fit captured[{index}], "
                f"got {x.dtype} of shape {tuple(x.shape)}"
            )


def _check_paging(tensors: Tensors, table: Tensor, batch: int, options: Options) -> int:
    """Returns Skv."""
    if table.dim() != 2 or certainly(table.shape[0] != batch):
        got = tuple(table.shape)
        raise ValueError(f"page_table must have shape [B, pages] with B = {batch}, got {got}")
    page_size = tensors.k.shape[2]
    if certainly(page_size == 0):
        raise ValueError(
            f"k's pages must hold a token at least, got shape {tuple(tensors.k.shape)}"
        )
    length, room = paged_length(table, page_size, options), table.shape[1] * page_size
    if certainly(length > room):
        raise ValueError(f"max_seqlen_kv must fit page_table's {room} tokens, got {length}")
    return length


def _check_shape(
    name: str, given: tuple[int, ...], row: TensorRow, sizes: dict[str, int | None]
) -> None:
    shapes = {
        axes: tuple([int(axis) if axis.isdigit() else sizes[axis] for axis in axes])
        for axes in row.axes.split("|")
    }
    if any(_fits(given, shape, row.broadcasts) for shape in shapes.values()):
        return
    expected = " or ".join(f"{_in_words(axes)} = {shape}" for axes, shape in shapes.items())
    if row.broadcasts:
        raise ValueError(f"{name} must broadcast to {expected}, got shape {given}")
    raise ValueError(f"{name} must have shape {expected}, got {given}")


def _fits(given: tuple[int, ...], shape: tuple[int | None, ...], broadcasts: bool) -> bool:
    if len(given) > len(shape) or (len(given) < len(shape) and not broadcasts):
        return False
    pairs = zip(reversed(given), reversed(shape), strict=False)
    known = [(n, full) for n, full in pairs if full is not None]
    return all(
        can_broadcast(n, full) if broadcasts else not certainly(n != full) for n, full in known
    )


def _in_words(axes: str) -> str:
    return f"[{', '.join([_AXIS_WORDS.get(axis, axis) for axis in axes])}]" if axes else "a scalar"
