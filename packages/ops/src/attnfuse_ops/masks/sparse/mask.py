"""`SparseMask`: a boolean mask whose hidden blocks cost neither memory nor time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import UnsupportedError, require
from attnfuse_core.layout import with_axes
from attnfuse_core.scores import over_every_score
from attnfuse_core.sparse import OPEN_END, dense_mask, shape_of
from attnfuse_core.validation import check_integers
from attnfuse_ops.masks.sparse import intervals, picture
from attnfuse_ops.masks.sparse.mask_program import MaskMod
from attnfuse_ops.masks.sparse.ops import sparse_combined, sparse_from_intervals
from attnfuse_ops.runtime.arguments import as_type, check_is_tensor
from attnfuse_ops.torch_private import expect_any_length


@dataclass(eq=False, repr=False)
class SparseMask:
    """A boolean attention mask, stored so that kernels can skip the blocks that it hides.

    It has the same meaning as a boolean tensor of its `shape`, where True keeps a score. Its memory
    grows with the number of tokens and the complexity of the pattern, not with Sq * Skv.

    Build one with `from_ranges`, `from_function` or `from_dense`, and reuse it in every layer. Pass
    it to `attention` as `mask`, or to `flex_attention` as `block_mask`. `a & b` keeps the scores
    that both masks keep, and `a | b` those that either keeps. Printing a mask shows its pattern.
    """

    _queries: Tensor
    _keys: Tensor
    _runs: Tensor

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling() and isinstance(self._runs, Tensor):
            if self._runs.is_inference():  # It was moved, copied or loaded in inference mode.
                with torch.inference_mode(False):
                    self._queries, self._keys, self._runs = [x.clone() for x in self._tensors()]
            expect_any_length(self._runs)

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def from_ranges(cls, starts: Tensor, ends: Tensor, kv_len: int) -> "SparseMask":
        """Builds a mask in which query i sees the keys j with `starts[i] <= j < ends[i]`.

        This is the fastest builder. Its time and memory grow with the number of queries, and do not
        depend on `kv_len`.

        Args:
            starts, ends: Integer tensors on one device that broadcast to [B, H, Sq]. With two axes,
                those are heads and queries. They must satisfy `0 <= starts <= ends <= kv_len`.
            kv_len: The number of keys.
        """
        for name, x in (("starts", starts), ("ends", ends)):
            check_is_tensor(name, x)
            check_integers(name, x)
            if not 1 <= x.dim() <= 3:
                raise ValueError(f"{name} must broadcast to [B, H, Sq], got {tuple(x.shape)}")
        sizes = zip(reversed(starts.shape), reversed(ends.shape), strict=False)
        if starts.device != ends.device or any(m != n and 1 not in (m, n) for m, n in sizes):
            got = " and ".join([f"{tuple(x.shape)} on {x.device}" for x in (starts, ends)])
            raise ValueError(f"starts and ends must broadcast together on one device, got {got}")
        _check_not_traced(*starts.shape)
        kv_len = _size("kv_len", kv_len)
        require(starts >= 0, "starts must be at least 0", starts)
        require(ends <= kv_len, "ends must be at most kv_len", ends)
        require(starts <= ends, "ends - starts must be at least 0", ends - starts)
        starts, ends = [with_axes(x, 3) for x in torch.broadcast_tensors(starts, ends)]
        found = intervals.of_ranges(starts, ends)
        return cls(*sparse_from_intervals(found, [*starts.shape, kv_len]))

    @classmethod
    def from_function(
        cls,
        mask_mod: MaskMod,
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int,
        device: torch.device | str | None = None,
    ) -> "SparseMask":
        """Builds a mask from a FlexAttention `mask_mod`, as `create_block_mask` does.

        It evaluates the function for every score, so its time is quadratic in the length. It holds
        only a few million scores in memory at once.

        Args:
            mask_mod: `(batch, head, q_idx, kv_idx) -> bool`, on 0-dim tensors. True keeps a score.
            batch, heads: The sizes of those axes. Pass None for an axis that the function ignores,
                and the mask will broadcast along it.
            q_len, kv_len: The numbers of queries and keys.
            device: Where to evaluate the function and keep the mask. None is torch's default.
        """
        if not callable(mask_mod):
            raise TypeError(f"mask_mod must be a function, got {type(mask_mod).__name__}")
        _check_not_traced(batch, heads, q_len, kv_len)
        shape = (
            _size("batch", 1 if batch is None else batch),
            _size("heads", 1 if heads is None else heads),
            _size("q_len", q_len),
            _size("kv_len", kv_len),
        )
        b, h, _, j = [torch.arange(n, device=device) for n in shape]
        everywhere = over_every_score(lambda *indices: one_boolean(mask_mod(*indices)))
        found = intervals.of_dense(lambda i: everywhere(b, h, i, j), shape, j.device)
        return cls(*sparse_from_intervals(found, shape))

    @classmethod
    def from_dense(cls, mask: Tensor) -> "SparseMask":
        """Builds a mask from a boolean tensor, on that tensor's device.

        It reads every element, a few million at a time, and keeps no reference to the tensor.

        Args:
            mask: Booleans that broadcast to [B, H, Sq, Skv]. True keeps a score.
        """
        check_is_tensor("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must have dtype torch.bool, got {mask.dtype}")
        if mask.dim() > 4:
            got = tuple(mask.shape)
            raise ValueError(f"mask must broadcast to [B, H, Sq, Skv], got shape {got}")
        mask = with_axes(mask, 4)
        _check_not_traced(*mask.shape)
        found = intervals.of_dense(lambda i: mask.index_select(2, i), mask.shape, mask.device)
        return cls(*sparse_from_intervals(found, mask.shape))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The mask's sizes, (B, H, Sq, Skv). An axis of size 1 broadcasts."""
        return shape_of(self._queries, self._keys)

    @property
    def device(self) -> torch.device:
        """The device that holds the mask. It must be the device of q."""
        return self._runs.device

    @property
    def density(self) -> float:
        """The fraction of the scores that the mask keeps, from 0 to 1."""
        return picture.density(*self._tensors())

    def to(self, device: torch.device | str) -> "SparseMask":
        """Returns the same mask on `device`, and leaves this one where it is."""
        return SparseMask(*[x.to(device=device) for x in self._tensors()])

    def to_dense(self) -> Tensor:
        """Returns the mask as a boolean tensor of its `shape`, with a byte for each score."""
        return dense_mask(self._queries, self._runs, self.shape[3])

    def __and__(self, other: "SparseMask") -> "SparseMask":
        """Keeps the scores that both masks keep. Their shapes must broadcast together."""
        return self._combined(other, union=False)

    def __or__(self, other: "SparseMask") -> "SparseMask":
        """Keeps the scores that either mask keeps. Their shapes must broadcast together."""
        return self._combined(other, union=True)

    def __repr__(self) -> str:
        return f"SparseMask(shape={self.shape}, density={100 * self.density:.3g}%)"

    def __str__(self) -> str:
        return "\n".join([repr(self), *picture.picture(*self._tensors())])

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._queries, self._keys, self._runs

    def _arguments(self) -> dict[str, Any]:
        """As fields of `Tensors`."""
        queries, keys, runs = self._tensors()
        return {"sparse_queries": queries, "sparse_keys": keys, "sparse_runs": runs}

    def _combined(self, other: Any, union: bool) -> "SparseMask":
        if not isinstance(other, SparseMask):
            got = type(other).__name__
            raise TypeError(f"a SparseMask combines with another, as from `from_dense`, got {got}")
        if other.device != self.device:
            raise ValueError(f"masks must be on one device, got {self.device} and {other.device}")
        return SparseMask(*sparse_combined(self._tensors(), other._tensors(), union))


def one_boolean(seen: Any) -> Tensor:
    """Checks what a `mask_mod` returned."""
    if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.dim():
        got = f"{seen.dtype} of {tuple(seen.shape)}" if torch.is_tensor(seen) else seen
        raise TypeError(f"mask_mod must return one boolean, as a tensor, got {got}")
    return seen


def _check_not_traced(*sizes: Any) -> None:
    if any(isinstance(n, Tensor) for n in sizes) and torch.jit.is_tracing():
        raise UnsupportedError(
            "torch.jit.trace would keep the example's sizes for this SparseMask: build it outside "
            "the model, or use torch.export"
        )


def _size(name: str, n: Any) -> int:
    size: int = as_type(name, n, int)
    if not 0 <= size <= OPEN_END:
        raise ValueError(f"{name} must lie between 0 and {OPEN_END}, got {size}")
    return size


# So that an exported program can take one as an input.
torch.export.register_dataclass(SparseMask, serialized_type_name="attnfuse.SparseMask")
