from collections.abc import Sequence
from typing import overload

from attnfuse_cudnn.graph import Graph

RUNTIME_VERSION: int
PEAK_LANES: int
ROW_LANES: int

class Rejected(Exception): ...

class FrontendPlan:
    def __init__(self, graph: Graph, arch: int, target: int | str, /) -> None: ...
    def engines(self) -> list[str]: ...
    def build(self, index: int, /) -> None: ...
    def execute(self, addresses: Sequence[int], workspace: int, stream: int, /) -> None: ...
    def engine(self) -> str: ...
    def workspace_size(self) -> int: ...

def describe_device(device: int, /) -> str: ...
def driver_version() -> int: ...

class Stream:
    def __init__(self, device: int, handle: int, /) -> None: ...

class View:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        data: int,
        dtype: int,
        storage: int,
        shape: Sequence[int],
        strides: Sequence[int],
        itemsize: int,
        /,
    ) -> None: ...

class Side:
    def __init__(
        self,
        batch: int,
        longest: int,
        tokens: int,
        starts: int,
        lens: int,
        pages: int,
        pages_per_sequence: int,
        /,
    ) -> None: ...

class Sequences:
    def __init__(
        self, queries: Side, keys: Side, left: int, right: int, bottom_right: bool, /
    ) -> None: ...

def write_lengths(stream: Stream, sequences: Sequences, q_lens: View, kv_lens: View, /) -> None: ...
def write_offsets(
    stream: Stream, sequences: Sequences, of_keys: bool, token_stride: int, offsets: View, /
) -> None: ...
def copy_rows(
    stream: Stream, sequences: Sequences, of_keys: bool, source: View, target: View, /
) -> None: ...
def find_peaks(stream: Stream, sequences: Sequences, bias: View, peaks: View, /) -> None: ...
def choose_shifts(stream: Stream, sequences: Sequences, peaks: View, shifts: View, /) -> None: ...
def finish_rows(
    stream: Stream,
    sequences: Sequences,
    raw_out: View,
    stats: View,
    shifts: View,
    sinks: View,
    out: View,
    lse: View,
    keep_shift: bool,
    /,
) -> None: ...
def restore_stats(
    stream: Stream, sequences: Sequences, lse: View, shifts: View, stats: View, /
) -> None: ...
def sink_gradient(
    stream: Stream,
    sequences: Sequences,
    out: View,
    grad_out: View,
    lse: View,
    shifts: View,
    sinks: View,
    terms: View,
    /,
) -> None: ...
