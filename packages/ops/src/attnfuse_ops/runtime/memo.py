"""The one memo: what Python decided for each kind of call, in a form that native code replays.

A call is `given` as tensors, numbers, strings and dtypes, in tuples and lists. Its kind is all of
that but the sizes and integers. Each entry has an owner, such as a binder, and no other finds it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attnfuse_ops import _native
from attnfuse_ops.runtime import tally
from attnfuse_ops.torch_private import SWITCHES, WATCHERS


class Length(NamedTuple):
    """Sizes that may change from call to call, so long as they stay equal and within bounds."""

    least: int
    greatest: int
    # Each is a tensor of the call and an axis, or one of its sequences and an integer's index.
    places: list[tuple[Any, int]]


class Entry(NamedTuple):
    """What was decided, and for which other calls of the same kind it holds."""

    # A later call gets it with its own tensors in place of this one's, and with a number in place
    # of each `Length`, at any depth of tuples and lists.
    value: Any
    # Every size that is not among them must stay as it is, and if there are none, every stride.
    # With None, nothing must.
    lengths: Sequence[Length] | None = None
    is_final: bool = True  # If not, it serves this call alone.


MEMO = _native.Memo(Length, WATCHERS, [*SWITCHES, (tally.OPEN.__len__,)])

# `enter(bind, given)` is the one way round torch's dispatcher, which takes longer than a small
# attention does. For a new kind of call, `bind(*given)` checks it and returns an `Entry`, whose
# value says what to run: `(function, *arguments)`, or a function of `*given`. The result is None
# if that value is None, if a tensor is not plain, or if the call `is_watched`.
enter = MEMO.enter
DECLINED = Entry(None)

# Whether a mode, a transform, a tracer or the profiler expects to see this thread's ops.
is_watched = MEMO.is_watched
