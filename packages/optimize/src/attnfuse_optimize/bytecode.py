"""Tells what a module may call, with no example input to run it on."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

MATMUL_OPERATOR = "@"  # It counts as a name.
_MATMUL = next(
    bytes([x.opcode, x.arg or 0])
    for x in dis.get_instructions(lambda a, b: a @ b)
    if x.argrepr == "@"
)


def names_used(module: nn.Module) -> frozenset[str]:
    """The names in its methods, in the callables that it holds, and in the functions they name.

    Submodules are not entered, nor is torch's own code, unless the module is one of torch's.
    """
    names = _names_in_class(type(module))
    for held in vars(module).values():
        held = held.func if isinstance(held, functools.partial) else held
        held = held.__func__ if isinstance(held, MethodType) else held
        if inspect.isroutine(held):
            names |= {held.__name__} | _names_reached([held])
        elif callable(held) and not isinstance(held, nn.Module | type):  # as diffusers' processors
            names |= _names_in_class(type(held))
    return names


def _read_class(kind: type) -> frozenset[str]:
    methods = [
        getattr(member, "__func__", member)  # A static or a class method holds its function.
        for base in kind.__mro__
        if base is not nn.Module and not _is_shared_base(base)
        for member in vars(base).values()
    ]
    return _names_reached(methods)


_names_in_class: Callable[[type], frozenset[str]] = functools.lru_cache(1024)(_read_class)


def _is_shared_base(base: type) -> bool:
    """Whether it is a library's base of all models, whose code loads and saves them."""
    return base.__name__ in ("PreTrainedModel", "ModelMixin", "GenerationMixin")


def _names_reached(pending: list[object]) -> frozenset[str]:
    names: set[str] = set()
    seen: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        own = set(_names_in(function.__code__))
        names |= own
        pending.append(getattr(function, "__wrapped__", None))
        values = [function.__globals__.get(name) for name in own]
        # As in `layers.attend(...)`. `getattr` would make a lazy module import things.
        values += [vars(x).get(name) for x in values if isinstance(x, ModuleType) for name in own]
        for value in values:
            if inspect.isroutine(value):
                names.add(getattr(value, "__name__", ""))  # It may be imported by another name.
                if not (getattr(value, "__module__", None) or "").startswith("torch."):
                    pending.append(value)
    return frozenset(names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    if _MATMUL in code.co_code:  # Rarely, a match spans two instructions.
        yield MATMUL_OPERATOR
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
