"""Launches the helper kernels that run before and after cuDNN's. See csrc/kernels.cu."""

import torch
from torch import Tensor

from attnfuse_core import Outputs, Problem, Tensors, as_bhsd
from attnfuse_core.fp8 import FP8
from attnfuse_cudnn import _native
from attnfuse_cudnn.torch_private import current_stream

# The values of `DType` and `Storage` in sequences.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}
_STORAGE = {"thd": 1, "paged": 2}
_UNBOUNDED = 2**40


def view(x: Tensor | None, layout: str = "bhsd") -> _native.View:
    """`layout` may also be "paged". The caller keeps x alive until its kernel is launched."""
    if x is None:
        return _native.View()
    if layout != "paged":
        x = as_bhsd(x, layout)
    dtype, shape = x.dtype, tuple(x.shape)
    if dtype == FP8:  # Rows are only copied, so two FP8 values can pass as one float16.
        dtype, shape = torch.float16, (*shape[:3], shape[3] // 2)
    storage = _STORAGE.get(layout, 0)
    return _native.View(x.data_ptr(), _DTYPES[dtype], storage, shape, x.stride(), x.element_size())


class SequenceKernels:
    """The helper kernels for one call. An idle row is padding, or is wholly outside the band."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self._q, self._layout = tensors.q, problem.layout
        self._stream = _native.Stream(tensors.q.get_device(), current_stream(tensors.q))
        given = (
            *(tensors.cu_seqlens_q, tensors.q_lens),
            *(tensors.cu_seqlens_kv, tensors.kv_lens, tensors.page_table),
        )
        self._arrays = [None if x is None else x.int().contiguous() for x in given]
        q_starts, q_lens, kv_starts, kv_lens, table = (
            0 if x is None else x.data_ptr() for x in self._arrays
        )
        pages = 0 if tensors.page_table is None else tensors.page_table.shape[1]
        # Kernels clamp page numbers into the pool, so they must read nothing from an empty one.
        kv_len = problem.kv_len if len(tensors.k) else 0

        def extent(x: Tensor, longest: int) -> tuple[int, int, int]:
            """cuDNN's workspace has no room for more tokens than full sequences would hold."""
            return problem.batch, longest, min(len(x), problem.batch * longest)

        self._native = _native.Sequences(
            _native.Side(*extent(tensors.q, problem.q_len), q_starts, q_lens, 0, 0),
            _native.Side(*extent(tensors.k, kv_len), kv_starts, kv_lens, table, pages),
            _UNBOUNDED if problem.left is None else problem.left,
            _UNBOUNDED if problem.right is None else problem.right,
            problem.align == "bottom_right",
        )

    def lengths(self, batch: int) -> tuple[Tensor, Tensor]:
        """Of the queries and of the keys, for a plan with room for `batch` sequences."""
        q_lens, kv_lens = (self._empty(batch, dtype=torch.int32) for _ in range(2))
        _native.write_lengths(self._stream, self._native, _column(q_lens), _column(kv_lens))
        return q_lens, kv_lens

    def offsets(self, batch: int, of_keys: bool, token_stride: int) -> Tensor:
        """[batch + 1]: the element at which each packed sequence starts."""
        offsets = self._empty(batch + 1, dtype=torch.int64)
        _native.write_offsets(self._stream, self._native, of_keys, token_stride, _column(offsets))
        return offsets

    def copy_rows(
        self, of_keys: bool, source: Tensor, source_layout: str, target: Tensor, layout: str
    ) -> None:
        """Fills all of `target`, with zeros in idle rows. It may be `source` itself."""
        views = view(source, source_layout), view(target, layout)
        _native.copy_rows(self._stream, self._native, of_keys, *views)

    def shifts(self, bias: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
        """For each row, its largest visible bias if that is far from 0, and otherwise 0.

        The graph subtracts it. A row that is all finfo.min then neither overflows when cuDNN
        multiplies by log2(e), nor loses its statistics to rounding.
        """
        peaks = self._empty(*shape[:3], _native.PEAK_LANES, dtype=torch.float32)
        shifts = self._empty(*shape, dtype=torch.float32)
        _native.find_peaks(self._stream, self._native, view(bias), view(peaks))
        _native.choose_shifts(self._stream, self._native, view(peaks), view(shifts))
        return shifts

    def finish(
        self,
        raw_out: Tensor,
        stats: Tensor,
        shifts: Tensor | None,
        sinks: Tensor | None,
        outputs: Outputs,
        keep_shift: bool,
    ) -> None:
        """Turns cuDNN's outputs into ours: fills in the idle rows, and applies the sinks.

        With `keep_shift`, a shifted row's lse stays shifted, as backward needs it.
        """
        sinks = None if sinks is None else sinks.float()
        _native.finish_rows(
            self._stream,
            self._native,
            view(raw_out, self._layout),
            _stats(stats),
            view(shifts),
            _sinks(sinks),
            view(outputs.out, self._layout),
            self._lse(outputs.lse),
            keep_shift,
        )

    def restore_stats(self, lse: Tensor, shifts: Tensor | None, stats: Tensor) -> None:
        """Fills `stats` from lse, with a value that gives no weight at all in idle rows."""
        views = self._lse(lse), view(shifts), _stats(stats)
        _native.restore_stats(self._stream, self._native, *views)

    def sink_gradient(
        self, outputs: Outputs, grad_out: Tensor, shifts: Tensor | None, sinks: Tensor
    ) -> Tensor:
        """Minus the sum over rows of the sink's weight times `out · grad_out`."""
        rows = as_bhsd(outputs.out, self._layout).shape[:3]
        terms = self._empty(*rows, _native.ROW_LANES, dtype=torch.float32)
        logits = sinks.float()
        _native.sink_gradient(
            self._stream,
            self._native,
            view(outputs.out, self._layout),
            view(grad_out, self._layout),
            self._lse(outputs.lse),
            view(shifts),
            _sinks(logits),
            view(terms),
        )
        return terms.sum(dim=(0, 2, 3)).to(sinks.dtype)

    def _lse(self, lse: Tensor) -> _native.View:
        return view(lse.T[..., None], "thd") if self._layout == "thd" else view(lse[..., None])

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._q.new_empty(shape, dtype=dtype)


def _column(x: Tensor) -> _native.View:
    return view(x.view(1, 1, -1, 1))


def _sinks(sinks: Tensor | None) -> _native.View:
    return view(None if sinks is None else sinks[None, :, None, None])


def _stats(stats: Tensor) -> _native.View:
    """They are [T, H, 1] or [B, H, S, 1]."""
    return view(stats, "thd" if stats.dim() == 3 else "bhsd")
