"""A `mask_mod` as data: the torch calls that it makes on its indices, and the tensors it reads.

The text is JSON: a list of steps, and then the result. A step is `[function, arguments, keywords]`.
Values 0 to 3 are batch, head, query and key, and each step adds one. An argument is a number, a
string or null, or else a list that starts with its kind: see `decoded`. Exported programs hold this
text, so it may only be extended.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import resolve_name

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

INDICES = 4
# Two functions of our own: indexing with scalars, and one of a function's several results.
PICK, ITEM = "pick", "item"


class MaskProgram(NamedTuple):
    text: str
    captured: Sequence[Tensor]

    def varies_along(self, axis: int) -> bool:
        """Whether the result is computed from the index of this axis of the scores."""
        return axis in _parsed(self.text).needed

    def function(self, on_pick: Callable[[int, list[Any]], None] | None = None) -> MaskMod:
        """The `mask_mod` again. `on_pick` is told a captured tensor's number, and its index."""
        steps, result, _ = _parsed(self.text)

        def mask_mod(*indices: Tensor) -> Any:
            values = dict(enumerate(indices))
            for n, (name, args, kwargs) in steps.items():
                values[n] = called(name, args, kwargs, values, self.captured)
                if on_pick is not None and name == PICK and args[0][0] == "tensor":
                    on_pick(args[0][1], [decoded(x, values, self.captured) for x in args[1:]])
            return decoded(result, values, self.captured)

        return mask_mod

    def read_by_element(self) -> set[int]:
        """The captured tensors that it reads only by picking single elements."""
        steps, result, _ = _parsed(self.text)
        others = [result]
        for name, args, kwargs in steps.values():
            is_captured = name == PICK and args[0][0] == "tensor"
            is_element = is_captured and self.captured[args[0][1]].dim() == len(args) - 1
            others += [*(args[1:] if is_element else args), *kwargs.values()]
        return set(range(len(self.captured))) - set(_numbers_of(("tensor", "number"), others))


def called(name: str, args: Any, kwargs: dict[str, Any], values: Any, captured: Any) -> Any:
    """Runs one step."""
    return _function_named(name)(
        *[decoded(x, values, captured) for x in args],
        **{key: decoded(x, values, captured) for key, x in kwargs.items()},
    )


def decoded(x: Any, values: Any, captured: Any) -> Any:
    if not isinstance(x, list | tuple):
        return x
    readers: dict[str, Callable[..., Any]] = {
        "value": lambda n: values[n],
        "tensor": lambda n: captured[n],
        "number": lambda n: captured[n].item(),  # It was a symbol when it was recorded.
        "blank": lambda dtype, *shape: torch.empty(shape, dtype=dtype, device="cpu"),
        "constant": lambda name: getattr(torch, name),
        "device": torch.device,
        "tuple": lambda *items: items,
        "list": lambda *items: [*items],
        "slice": slice,
        "ellipsis": lambda: ...,
    }
    return readers[x[0]](*[decoded(part, values, captured) for part in x[1:]])


@functools.cache
def _function_named(name: str) -> Any:
    if name in (PICK, ITEM):
        return operator.getitem if name == ITEM else lambda x, *index: x[index]
    root = torch if name.startswith("torch.") else torch.ops
    function = operator.attrgetter(name.removeprefix("torch."))(root)
    if resolve_name(function) is None:
        raise ValueError(f"a mask program may call only torch's operators, got {name}")
    return function


class _Parsed(NamedTuple):
    steps: dict[int, Any]  # those that the result needs, by the number of their value
    result: Any
    needed: set[int]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> _Parsed:
    *listed, result = json.loads(text)
    steps, needed = dict(enumerate(listed, INDICES)), set(_numbers_of(("value",), [result]))
    for n, (_, args, kwargs) in reversed(steps.items()):
        if n in needed:
            needed.update(_numbers_of(("value",), [*args, *kwargs.values()]))
    return _Parsed({n: step for n, step in steps.items() if n in needed}, result, needed)


def _numbers_of(kinds: tuple[str, ...], arguments: list[Any]) -> Iterator[int]:
    for x in arguments:
        if isinstance(x, list):
            yield from x[1:] if x[0] in kinds else _numbers_of(kinds, x[1:])
