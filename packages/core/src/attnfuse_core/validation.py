"""Input checks. Each error names the argument, what it got and what it expects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse_core.call import Options, Tensors
from attnfuse_core.contents import INTEGERS, require
from attnfuse_core.fp8 import FP8
from attnfuse_core.layout import LAYOUTS, bhsd_shape, kv_layout, lse_dtype, output_shapes
from attnfuse_core.problem import Problem, paged_length

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DTYPES = {
    "q": _FLOATS,
    "bias": _FLOATS,
    "alibi": _FLOATS,
    "sinks": _FLOATS,
    "mask": (torch.bool,),
    "q_lens": INTEGERS,
    "kv_lens": INTEGERS,
    "cu_seqlens_q": INTEGERS,
    "cu_seqlens_kv": INTEGERS,
    "page_table": INTEGERS,
    "seed": (torch.int64,),
}
_BACKWARDS = (None, "flash")
_ALIGNMENTS = ("bottom_right", "top_left")

# Kernels hold positions, and sums of two of them, in 32 bits.
MAX_LENGTH = 2**30
# They hold scales and caps in float32.
_FLOAT32 = torch.finfo(torch.float32)


def check_call(tensors: Tensors, options: Options) -> None:
    """Checks all that needs no tensor's contents, so it also runs on fake tensors."""
    _check_options(options)
    _check_dtypes_and_devices(tensors)
    _check_qkv(tensors, options.layout)
    _check_packing(tensors, options)

    batch, heads, q_len, _ = bhsd_shape(tensors.q, options.layout)
    lengths: tuple[int | None, ...] = (q_len, bhsd_shape(tensors.k, options.layout)[2])
    if tensors.cu_seqlens_q is not None:
        batch = tensors.cu_seqlens_q.shape[0] - 1
        lengths = (options.max_seqlen_q, options.max_seqlen_kv)
    if tensors.page_table is not None:
        lengths = (lengths[0], _check_paging(tensors, tensors.page_table, batch, options))
    _check_score_terms(tensors, (batch, heads, *lengths))
    _check_shape("alibi", tensors.alibi, {"[Hq]": (heads,), "[B, Hq]": (batch, heads)})
    _check_shape("sinks", tensors.sinks, {"[Hq]": (heads,)})
    _check_shape("q_lens", tensors.q_lens, {"[B]": (batch,)})
    _check_shape("kv_lens", tensors.kv_lens, {"[B]": (batch,)})
    _check_shape("cu_seqlens_kv", tensors.cu_seqlens_kv, {"[B + 1]": (batch + 1,)})
    _check_shape("seed", tensors.seed, {"a scalar": ()})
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


def check_values(problem: Problem, tensors: Tensors) -> None:
    """Checks lengths, offsets and pages."""
    if max(problem.q_len, problem.kv_len) > MAX_LENGTH:
        got = f"{problem.q_len} queries and {problem.kv_len} keys"
        rule = f"max_seqlen_q, max_seqlen_kv and page_table may span {MAX_LENGTH} tokens"
        raise ValueError(f"{rule}, got {got}")
    if problem.layout == "thd":  # Only now are the longest lengths sure to be known.
        _check_score_terms(tensors, (problem.batch, problem.q_heads, problem.q_len, problem.kv_len))
    for side, x, offsets, lens, longest in (
        ("q", tensors.q, tensors.cu_seqlens_q, tensors.q_lens, problem.q_len),
        ("kv", tensors.k, tensors.cu_seqlens_kv, tensors.kv_lens, problem.kv_len),
    ):
        room: Tensor | int = longest
        if offsets is not None:
            room = offsets.diff()
            rising = (offsets[1:] >= offsets[:-1]).all()  # A difference could wrap around.
            valid = (offsets[0] == 0) & rising & (offsets[-1] <= len(x))
            rule = f"cu_seqlens_{side} must start at 0, never fall and end within {len(x)} tokens"
            require(valid, rule, offsets)
            rule = f"max_seqlen_{side}={longest} must cover each sequence of cu_seqlens_{side}"
            require(room <= longest, rule, offsets)
        if lens is not None and not (offsets is None and _plainly_within(lens, longest)):
            limit = longest if offsets is None else f"the room that cu_seqlens_{side} leaves"
            rule = f"{side}_lens must lie between 0 and {limit}"
            require((lens >= 0) & (lens <= room), rule, lens)
    if (table := tensors.page_table) is not None and tensors.kv_lens is not None:
        starts = torch.arange(table.shape[1], device=table.device) * tensors.k.shape[2]
        valid = ((table >= 0) & (table < len(tensors.k))) | (starts >= tensors.kv_lens[:, None])
        rule = f"page_table must name pages from 0 to {len(tensors.k) - 1} as far as kv_lens reach"
        require(valid, rule, table)


def _plainly_within(lens: Tensor, longest: int) -> bool:
    """For a few lengths, Python takes a tenth of the time of torch's operators."""
    return lens.is_cpu and len(lens) <= 256 and all(0 <= n <= longest for n in lens.tolist())


def check_descale(descale: object, device: torch.device) -> None:
    """Checks the three scales as `attention` takes them."""
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        got = (
            f"{len(descale)} scales"
            if isinstance(descale, (tuple, list))
            else type(descale).__name__
        )
        raise TypeError(f"descale must be (q's scale, k's scale, v's scale), got {got}")
    for x in descale:
        if isinstance(x, Tensor):
            if x.numel() != 1 or not x.is_floating_point() or x.device != device:
                raise ValueError(
                    f"descale's tensors must each hold one float on q's device, {device}, "
                    f"got shape {tuple(x.shape)} and {x.dtype} on {x.device}"
                )
        elif isinstance(x, bool) or not isinstance(x, (int, float)):
            raise TypeError(f"descale must hold floats or tensors, got {type(x).__name__}")
        elif not 0 < x <= _FLOAT32.max:
            raise ValueError(f"descale must hold positive, finite scales, got {x}")


def check_fp8(tensors: Tensors, descale: Tensor, out_dtype: torch.dtype) -> None:
    """Checks what an FP8 call has that the call which it stands for does not."""
    for name, x in zip("qkv", tensors[:3], strict=True):
        if x.dtype != FP8:
            raise TypeError(f"{name} must have dtype {FP8} with descale, got {x.dtype}")
    if (descale.shape, descale.dtype, descale.device) != ((3,), torch.float32, tensors.q.device):
        raise ValueError(
            f"descale must hold three float32 scales on q's device, {tensors.q.device}, "
            f"got shape {tuple(descale.shape)} and {descale.dtype} on {descale.device}"
        )
    if out_dtype not in _FLOATS[:3]:
        raise TypeError(f"out_dtype must be one of {_FLOATS[:3]}, got {out_dtype}")


def _check_options(options: Options) -> None:
    if options.layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {options.layout!r}")
    if options.align not in _ALIGNMENTS:
        raise ValueError(f"align must be one of {_ALIGNMENTS}, got {options.align!r}")
    if options.backward not in _BACKWARDS:
        raise ValueError(f"backward must be one of {_BACKWARDS}, got {options.backward!r}")
    if options.scale is not None and not abs(options.scale) <= _FLOAT32.max:
        raise ValueError(f"scale must be finite in float32, got {options.scale}")
    if options.softcap is not None and not _FLOAT32.tiny <= options.softcap <= _FLOAT32.max:
        raise ValueError(
            f"softcap must be positive and finite in float32, or None, got {options.softcap}"
        )
    if not 0 <= options.dropout < 1:
        raise ValueError(f"dropout must lie in [0, 1), got {options.dropout}")
    window = (options.window_left, options.window_right)
    if any(bound is not None and bound < 0 for bound in window):
        raise ValueError(f"window bounds must be at least 0, or None for no bound, got {window}")


def _check_dtypes_and_devices(tensors: Tensors) -> None:
    q = tensors.q
    named = [*zip(Tensors._fields, tensors, strict=True), *(("bias", b) for b in tensors.biases)]
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            continue
        dtypes = _DTYPES.get(name, (q.dtype,))
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes)) + ("" if name in _DTYPES else " like q")
            hint = " without descale" if name == "q" and tensor.dtype == FP8 else ""
            raise TypeError(f"{name} must have dtype {expected}{hint}, got {tensor.dtype}")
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
        if any(isinstance(n, int) and n > MAX_LENGTH for n in tensor.shape):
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
        if got != expected:
            raise ValueError(
                f"{name} must have {other}'s {what}, {expected}, got {got} (layout {layout!r})"
            )
    if q_heads != kv_heads and (kv_heads == 0 or q_heads % kv_heads != 0):
        raise ValueError(
            f"k's number of heads must divide q's, {q_heads}, got {kv_heads} (layout {layout!r})"
        )


def _check_packing(tensors: Tensors, options: Options) -> None:
    for side, offsets, longest in (
        ("q", tensors.cu_seqlens_q, options.max_seqlen_q),
        ("kv", tensors.cu_seqlens_kv, options.max_seqlen_kv),
    ):
        if longest is not None and longest < 0:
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
        elif offsets.dim() != 1 or offsets.shape[0] == 0:
            got = tuple(offsets.shape)
            raise ValueError(f"cu_seqlens_{side} must have shape [B + 1], got {got}")


def _check_paging(tensors: Tensors, table: Tensor, batch: int, options: Options) -> int:
    """Returns Skv."""
    if tensors.kv_lens is None:
        raise ValueError("page_table needs kv_lens, got None")
    if table.dim() != 2 or table.shape[0] != batch:
        got = tuple(table.shape)
        raise ValueError(f"page_table must have shape [B, pages] with B = {batch}, got {got}")
    page_size = tensors.k.shape[2]
    if page_size == 0:
        raise ValueError(
            f"k's pages must hold a token at least, got shape {tuple(tensors.k.shape)}"
        )
    length, room = paged_length(table, page_size, options), table.shape[1] * page_size
    if length > room:
        raise ValueError(f"max_seqlen_kv must fit page_table's {room} tokens, got {length}")
    return length


def _check_score_terms(tensors: Tensors, scores: Sequence[int | None]) -> None:
    for name, term in (("mask", tensors.mask), *(("bias", bias) for bias in tensors.biases)):
        if term is None:
            continue
        sizes = zip(reversed(term.shape), reversed(scores), strict=False)
        if term.dim() > 4 or any(full is not None and n != 1 and n != full for n, full in sizes):
            raise ValueError(
                f"{name} must broadcast to [B, Hq, Sq, Skv] = {tuple(scores)}, "
                f"got shape {tuple(term.shape)}"
            )


def _check_shape(name: str, tensor: Tensor | None, shapes: dict[str, tuple[int, ...]]) -> None:
    if tensor is None:
        return
    if not any(tensor.dim() == len(shape) and tensor.shape == shape for shape in shapes.values()):
        expected = " or ".join(f"{words} = {shape}" for words, shape in shapes.items())
        raise ValueError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
