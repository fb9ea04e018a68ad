"""torch's nested tensors as packed sequences, for the drop-in. Nothing is ever padded."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnfuse_core import Options, Tensors
from attnfuse_core.torch_private import assert_async
from attnfuse_ops.torch_private import known_extremes, ragged_axis


def check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """Raises the kind of error that torch does, which depends on the layout."""
    qkv = query, key, value
    error = ValueError if any(x.layout == torch.jagged for x in qkv) else RuntimeError
    if not all(x.is_nested and x.layout == query.layout for x in qkv):
        got = ", ".join(str(x.layout) if x.is_nested else "dense" for x in qkv)
        raise error(f"Expected query, key, and value to be nested in one layout, got {got}")
    if mask is not None:
        raise error("attn_mask must be None with nested tensors")
    if any(x.dtype != query.dtype for x in qkv) and not torch.is_autocast_enabled(
        query.device.type
    ):
        got = ", ".join(str(x.dtype) for x in qkv)
        raise error(f"Expected query, key, and value to have the same dtype, got {got}")
    axes = [(x.dim(), _ragged_axis(x)) for x in qkv]
    if not (axes[0] == axes[1] == axes[2] and query.dim() >= 3 and axes[0][1] < query.dim() - 1):
        raise error(
            "Expected query, key, and value to have the same 3 or more axes, and to be ragged on "
            f"the same one, which is not the last. Got (axes, ragged axis) {axes}"
        )
    sizes = [x.size(0) for x in qkv]
    if sizes[0] != sizes[1] or sizes[0] != sizes[2]:
        raise RuntimeError(f"Expected query, key, and value to have one batch size, got {sizes}")


def has_ragged_tokens(x: Tensor) -> bool:
    """If not, it is an axis of the batch that is ragged, and attention on it is dense."""
    return _ragged_axis(x) == x.dim() - 2


def flattened(x: Tensor) -> Tensor:
    """x without its first axis: its parts lie end to end along the ragged one."""
    return x.values() if x.layout == torch.jagged else torch.cat(x.unbind(), dim=-2)


def like(x: Tensor, flat: Tensor) -> Tensor:
    """The inverse of `flattened`, for a tensor that is ragged as x is."""
    if x.layout != torch.jagged:
        return torch.nested.as_nested_tensor(list(flat.split(_sizes(x), dim=-2)))
    shortest, longest = known_extremes(x)
    offsets, lengths = x.offsets(), x.lengths()  # type: ignore[attr-defined]
    return torch.nested.nested_tensor_from_jagged(
        flat, offsets, lengths, ragged_axis(x), shortest, longest
    )


def packed(
    tensors: Tensors, options: Options, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensors, Options]:
    """Turns a call on the `flattened` tensors into one that keeps their sequences apart."""
    has_holes = any(_lengths(x) is not None for x in (query, key, value))
    q_offsets, q_lens, max_q = _sequences(query, has_holes)
    kv_offsets, kv_lens, max_kv = _sequences(key, has_holes)
    v_offsets, v_lens, _ = _sequences(value, has_holes)
    for of_key, of_value in ((kv_offsets, v_offsets), (kv_lens, v_lens)):
        if of_key is not None and of_value is not None and of_key is not of_value:
            assert_async((of_key == of_value).all(), "key and value must hold the same sequences")
    q, k, v = [x.flatten(0, 1).transpose(0, 1) for x in tensors[:3]]
    tensors = tensors._replace(
        q=q, k=k, v=v, q_lens=q_lens, kv_lens=kv_lens,
        cu_seqlens_q=q_offsets, cu_seqlens_kv=kv_offsets,
    )  # fmt: skip
    return tensors, options._replace(
        layout="thd", max_seqlen_q=max_q, max_seqlen_kv=max_kv, out_order=None, gradient_order=None
    )


def _sequences(x: Tensor, has_holes: bool) -> tuple[Tensor, Tensor | None, int | None]:
    """Their offsets, their lengths if those fall short of the offsets, and the widest step."""
    if x.layout != torch.jagged:
        sizes = _sizes(x)
        return torch.tensor([0, *itertools.accumulate(sizes)], device=x.device), None, max(sizes)
    offsets, lengths = x.offsets(), _lengths(x)  # type: ignore[attr-defined]
    if not has_holes:
        return offsets, None, known_extremes(x)[1]
    # A hole ahead of the first sequence becomes one more sequence, which is empty.
    return pad(offsets, (1, 0)), pad(offsets.diff() if lengths is None else lengths, (1, 0)), None


def _lengths(x: Tensor) -> Tensor | None:
    return x.lengths() if x.layout == torch.jagged else None  # type: ignore[attr-defined]


def _ragged_axis(x: Tensor) -> int:
    return ragged_axis(x) if x.layout == torch.jagged else x.dim() - 2


def _sizes(x: Tensor) -> list[int]:
    return [part.shape[-2] for part in x.unbind()]
