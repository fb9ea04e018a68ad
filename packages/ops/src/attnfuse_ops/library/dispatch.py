"""When a call may skip torch's dispatcher, which takes longer than a small attention does."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_compiling

from attnfuse_core import Options, Tensors
from attnfuse_ops._native import are_plain, wants_gradients
from attnfuse_ops.runtime.memo import is_watched
from attnfuse_ops.torch_private import wrap_calls

Kernel = Callable[[tuple[Any, ...], Tensors, Options], Any]


def can_skip_dispatcher(tensors: tuple[Any, ...]) -> bool:
    """True if it would only hand the same tensors to our own kernels, and tell nobody."""
    return not is_compiling() and not is_watched() and are_plain(tensors)


def skip_dispatcher_for(op: Any, leading: Sequence[str], kernel: Kernel) -> None:
    """Lets a call of the op itself go straight to its kernel, if autograd has nothing to record.

    `leading` names the arguments that come ahead of the call's own.
    """
    # Python matches keywords to a function's parameters faster than any loop of ours could.
    defaults = [*Tensors._field_defaults.values(), *Options._field_defaults.values()]
    names = [*leading, *Tensors._fields, *Options._fields]
    bind = namedtuple("Arguments", names, defaults=defaults)  # type: ignore[misc]
    first, end = len(leading), len(leading) + len(Tensors._fields)

    def wrap(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any, **settings: Any) -> Any:
            if not is_compiling():
                try:
                    given = bind(*inputs, **settings)
                    if can_skip_dispatcher(tensors := given[:end]) and not wants_gradients(tensors):
                        return kernel(
                            given[:first],
                            Tensors._make(given[first:end]),
                            Options._make(given[end:]),
                        )
                except TypeError:
                    pass  # The dispatcher says what is wrong, in the words of the op's schema.
            return dispatch(*inputs, **settings)

        return call

    wrap_calls(op, wrap)
