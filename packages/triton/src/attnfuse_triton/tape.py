"""Repeats a cache's step without the Python that worked out its launches.

A step is five small kernels, and planning them takes longer than they run. So one step is recorded,
as a CUDA graph would be. Unlike a graph, a recording holds no address: an operand is an offset into
one of the step's inputs, one of its results, or a scratch buffer.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from attnfuse_core.runs import ceil_div
from attnfuse_triton import direct
from attnfuse_triton.torch_private import OperatorWatcher

Step = Callable[[], tuple[Tensor, ...]]

_aten = torch.ops.aten
_ALLOCATORS = _aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty
_SCRATCH_ALIGNMENT = 256
_KEPT_RECORDINGS = 64


class Tape:
    """An `attnfuse_core.bookkeeping.Tape`."""

    def __init__(self) -> None:
        self._is_warm = False
        self._recordings: dict[Any, _Recording | None] = {}

    def __call__(self, step: Step, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not self._is_warm:  # The first step compiles and checks, and many tapes see no second.
            self._is_warm = True
            return step()
        addresses = [*map(Tensor.data_ptr, inputs)]
        # A recording can't tell two inputs apart that start at one address.
        key = (
            *map(Tensor.stride, inputs),
            *map(addresses.index, addresses),
            *[address % direct.ALIGNMENT for address in addresses],
        )
        if (recording := self._recordings.get(key)) is not None:
            return recording.replay(addresses)
        if key in self._recordings or len(self._recordings) >= _KEPT_RECORDINGS:
            return step()
        recorder = _Recorder(inputs)
        with OperatorWatcher(recorder.note_operator), direct.listening(recorder.note_launches):
            results = step()
        self._recordings[key] = recorder.recording(results)
        return results


class _Recorder:
    """Watches one step. It holds each buffer, so that no two of them get the same memory."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._allocated: list[Tensor] = []
        self._runs: list[tuple[direct.Replay, Sequence[Tensor | None]]] = []
        self._is_complete = True

    def note_operator(self, op: Any, result: Any) -> None:
        """A copy can pass for a view here. Its memory is then unknown to `recording`."""
        if op.overloadpacket in _ALLOCATORS:
            self._allocated.append(result)
        elif not op.is_view:
            self._is_complete = False

    def note_launches(self, launches: direct.Replay, operands: Sequence[Tensor | None]) -> None:
        self._runs.append((launches, operands))
        self._is_complete &= launches.takes_addresses

    def recording(self, results: Sequence[Tensor]) -> "_Recording | None":
        """None unless our launches did all of the work."""
        used = [x for _, operands in self._runs for x in operands if x is not None]
        made, written = ({x.untyped_storage() for x in xs} for xs in (self._allocated, used))
        own = {x.untyped_storage() for x in results}
        is_whole = sum(x.nbytes for x in results) == sum(x.nbytes() for x in own)
        if not (self._is_complete and own <= made & written and is_whole):
            return None

        # The bases are the inputs, the results, and then the scratch buffer.
        bases, scratch_size = [*self._inputs, *results], 0
        in_scratch = {}
        for storage in dict.fromkeys(x.untyped_storage() for x in self._allocated):
            if storage not in own:
                in_scratch[storage] = scratch_size
                scratch_size += _SCRATCH_ALIGNMENT * ceil_div(storage.nbytes(), _SCRATCH_ALIGNMENT)

        places: dict[int, tuple[int, int]] = {}
        for x in used:
            if (start := in_scratch.get(x.untyped_storage())) is not None:
                places[id(x)] = len(bases), start + int(x.storage_offset()) * x.itemsize
            elif (base := _base_of(x, bases)) is not None:
                places[id(x)] = base, 0
            else:
                return None
        runs = [(run, [places.get(id(x)) for x in operands]) for run, operands in self._runs]
        return _Recording(results, scratch_size, runs)


def _base_of(x: Tensor, bases: Sequence[Tensor]) -> int | None:
    """A step's views keep their starts. Any other could be of several inputs, as in a fused QKV."""
    for n, base in enumerate(bases):
        if x.untyped_storage() is base.untyped_storage() and x.data_ptr() == base.data_ptr():
            return n
    return None


class _Recording:
    def __init__(
        self,
        results: Sequence[Tensor],
        scratch_size: int,
        runs: Sequence[tuple[direct.Replay, Sequence[tuple[int, int] | None]]],
    ) -> None:
        self._device = results[0].device
        self._results = [(x.shape, x.stride(), x.dtype) for x in results]
        self._scratch_size = scratch_size
        self._places = [*dict.fromkeys(x for _, places in runs for x in places if x is not None)]
        slots = {place: n for n, place in enumerate([*self._places, None])}
        self._runs = [(run, itemgetter(*map(slots.get, places))) for run, places in runs]
        self._index = runs[0][0].device_index

    def replay(self, addresses: list[int]) -> tuple[Tensor, ...]:
        device = self._device
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self._results
        ]
        scratch = torch.empty(self._scratch_size, dtype=torch.uint8, device=device)
        addresses += map(Tensor.data_ptr, (*results, scratch))
        operands = [*[addresses[base] + offset for base, offset in self._places], None]
        direct.start(self._index, [(run, get(operands)) for run, get in self._runs])
        return tuple(results)
