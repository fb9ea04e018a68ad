"""Makes a `MaskProgram` by calling a `mask_mod` on indices that note each torch call on them.

The function's Python runs every time, so it sees each closure, global and attribute as it is now.
Equal texts on equal tensors are therefore the same mask. Shapes and dtypes come from torch's fake
tensors, once for each kind of step.
"""

import functools
import json
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from attnfuse_core import UnsupportedError
from attnfuse_core.call import INTEGERS
from attnfuse_ops.masks import torch_private
from attnfuse_ops.masks.sparse.mask_program import INDICES, ITEM, PICK, MaskProgram, called, decoded

# These look only at a tensor's shape and dtype. `and_masks` calls one on the batch index, which
# must not make the mask differ for each sequence.
_FACTORIES = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}
_FACTORIES |= {torch.zeros_like, torch.ones_like, torch.full_like}
_OPERATORS = ("and", "or", "xor", "lshift", "rshift", "mod", "pow", "div", "floordiv")
_PURE_OPERATORS = {f"__i{name}__": f"__{name}__" for name in _OPERATORS}
_PLAIN = {int, float, bool, str, type(None)}
_SYMBOLS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

Encoded = Any  # an argument, in the form that `decoded` reads


class Unrecordable(Exception):
    """The `mask_mod` can't be recorded. The argument says what it does that prevents that."""

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(f"mask_mod can't be traced: it {self.args[0]}. Pass a SparseMask.")


class _TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class _NonTensorResult(NamedTuple):
    """A result such as a dtype or a size."""

    value: Any


class _ViewResult(NamedTuple):
    """A result that shares its first argument's memory."""

    kind: _TensorType | None  # None if it is that argument itself


class _Recorded(Tensor):
    """An index, or a value computed from one. It has a shape and a dtype, but no data."""

    recording: "Recording"
    kind: _TensorType
    encoded: Encoded
    picked: tuple[Encoded, ...] = ()  # its step's arguments, if that is a `PICK`
    has_alias = False  # whether a write to it would change another value

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        value = _first_value((args, [*(kwargs or {}).values()]))
        assert value is not None
        value.recording.stop = Unrecordable(f"calls {func} from outside Python")
        raise value.recording.stop


class Recording(TorchFunctionMode):
    """Within this mode, call a `mask_mod` on `indices()`. Then pass its result to `program`.

    As the innermost mode it sees a call before a tracer's does, which would ask for values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stop: Unrecordable | None = None  # The function may catch or rewrap it.
        self._steps: list[Any] = []
        self._captured: list[Tensor] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        if self.stop is not None:
            raise self.stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _first_value(args) is None and _first_value(kwargs.values()) is None:
            return func(*args, **kwargs)
        try:
            if not torch.jit.is_tracing():
                return self.call(func, args, kwargs)
            with torch_private.outside_jit_trace():
                return self.call(func, args, kwargs)
        except Unrecordable as stop:
            self.stop = stop
            raise

    def indices(self) -> list[Tensor]:
        return [self._value(n, _TensorType(torch.int64, ())) for n in range(INDICES)]

    def program(self, result: Any) -> MaskProgram:
        encoded = _encoded(result, self._reference)
        return MaskProgram(json.dumps([*self._steps, encoded]), self._captured)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__getitem__:
            index = args[1] if type(args[1]) is tuple else args[1:]
            if len(index) <= _dim_of(args[0]) and all(map(_is_scalar_index, index)):
                return self._pick(args[0], index)

        name, is_in_place = _name_of(func)
        writes_elsewhere = is_in_place and (type(args[0]) is not _Recorded or args[0].has_alias)
        if writes_elsewhere or kwargs.get("out") is not None or kwargs.get("inplace"):
            raise Unrecordable(f"writes to a tensor with {resolve_name(func)}")
        result = self._pure_call(func, name, args, kwargs)
        if not is_in_place:
            return result
        cast = self.call(Tensor.to, (result, args[0].kind.dtype), {})
        args[0].encoded, args[0].picked = cast.encoded, ()
        return args[0]

    def _pure_call(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        blanks = [_encoded(x, _blank) for x in args]
        if func is Tensor.__getitem__:
            blanks[1] = _encoded(with_zeros_for_scalars(args[1]), _blank)
        result = _result_of(name, *blanks, **{k: _encoded(x, _blank) for k, x in kwargs.items()})
        if type(result) is _NonTensorResult:
            return result.value
        if type(result) is _ViewResult and result.kind is None:
            return args[0]

        encoded = [_encoded(x, self._reference) for x in args]
        if func in _FACTORIES and args:
            encoded[0] = blanks[0]
        keywords = {key: _encoded(x, self._reference) for key, x in kwargs.items()}
        step = self._step(name, encoded, keywords)
        if type(result) is _TensorType:
            return self._value(step, result)
        if type(result) is _ViewResult:
            assert result.kind is not None
            return _as_view_of(args[0], self._value(step, result.kind))
        items = [self._step(ITEM, [("value", step), n], {}) for n in range(len(result))]
        return type(result)([*map(self._value, items, result)])

    def _pick(self, x: Tensor, index: Sequence[Any]) -> _Recorded:
        """`x[i][j]` becomes `x[i, j]`, which reads one element and not a whole row."""
        first = x.picked if type(x) is _Recorded and x.picked else [self._reference(x)]
        picked = (*first, *[_encoded(n, self._reference) for n in index])
        value = self._value(self._step(PICK, picked, {}), _kind_of(x, without=len(index)))
        value.picked = picked
        return value if _first_value(index) is not None else _as_view_of(x, value)

    def _step(self, name: str, args: Sequence[Encoded], kwargs: dict[str, Encoded]) -> int:
        self._steps.append((name, args, kwargs))
        return INDICES + len(self._steps) - 1

    def _value(self, number: int, kind: _TensorType) -> _Recorded:
        x = torch_private.hollow_tensor(_Recorded, kind.shape, dtype=kind.dtype, device="cpu")
        x.recording, x.kind, x.encoded = self, kind, ("value", number)
        return x

    def _reference(self, x: Any) -> Encoded:
        """How the text names a tensor or a symbol."""
        if type(x) is _Recorded:
            if x.recording is not self:
                raise Unrecordable("keeps an index from an earlier call")
            return x.encoded
        for number, known in enumerate(self._captured):
            if known is x:
                return "tensor", number
        if isinstance(x, Tensor):
            self._captured.append(x)
            return "tensor", len(self._captured) - 1
        self._captured.append(torch.scalar_tensor(x, dtype=_SYMBOLS[type(x)], device="cpu"))
        return "number", len(self._captured) - 1


def with_zeros_for_scalars(index: Any) -> tuple[Any, ...]:
    """An index that gives the same shape, without asking a 0-dim tensor for its value."""
    parts = index if type(index) is tuple else (index,)
    return tuple([0 if isinstance(n, Tensor) and _is_scalar_index(n) else n for n in parts])


def _as_view_of(base: Tensor, view: _Recorded) -> _Recorded:
    view.has_alias = True
    if type(base) is _Recorded:
        base.has_alias = True
    return view


def _first_value(arguments: Iterable[Any]) -> _Recorded | None:
    for x in arguments:
        found = _first_value(x) if isinstance(x, list | tuple) else x
        if type(found) is _Recorded:
            return found
    return None


def _encoded(x: Any, leaf: Callable[[Any], Encoded]) -> Encoded:
    """An argument as JSON data. `leaf` encodes tensors and symbolic numbers."""
    if type(x) in _PLAIN:
        return x
    if isinstance(x, Tensor) or type(x) in _SYMBOLS:
        return leaf(x)
    if isinstance(x, list | tuple):
        return "list" if isinstance(x, list) else "tuple", *[_encoded(item, leaf) for item in x]
    if isinstance(x, slice):
        return "slice", *[_encoded(item, leaf) for item in (x.start, x.stop, x.step)]
    if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
        return _constant(x)
    if isinstance(x, torch.device):
        return "device", str(x)
    if isinstance(x, numbers.Real):  # NumPy's, or an `IntEnum`
        return int(x) if isinstance(x, numbers.Integral) else float(x)
    if x is ...:
        return ("ellipsis",)
    raise Unrecordable(f"passes torch a {type(x).__name__}")


@functools.cache
def _constant(x: Any) -> Encoded:
    return "constant", str(x).removeprefix("torch.")


def _blank(x: Any) -> Encoded:
    """Encodes only what a result's type depends on: dtype and shape, or a symbol's type."""
    if not isinstance(x, Tensor):
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}[type(x)]
    dtype, shape = _kind_of(x)
    return "blank", _constant(dtype), *shape


def _kind_of(x: Tensor, without: int = 0) -> _TensorType:
    """The type of x without its first axes. A compiler must guard on the remaining sizes."""
    if type(x) is _Recorded:
        return _TensorType(x.kind.dtype, x.kind.shape[without:]) if without else x.kind
    return _TensorType(x.dtype, tuple(map(int, x.shape[without:])))


def _dim_of(x: Tensor) -> int:
    return len(x.kind.shape) if type(x) is _Recorded else x.dim()


def _is_scalar_index(x: Any) -> bool:
    if isinstance(x, Tensor):
        return _dim_of(x) == 0 and _kind_of(x).dtype in INTEGERS
    return type(x) in (int, torch.SymInt)


@functools.cache
def _name_of(func: Any) -> tuple[str, bool]:
    """The name of the function's out-of-place form, and whether it writes in place."""
    name = resolve_name(func)
    if name is None or name.endswith(("__setitem__", "__set__")):
        raise Unrecordable(f"calls {name or func}")
    owner, _, last = name.rpartition(".")
    pure = _PURE_OPERATORS.get(last, last) if last.endswith("__") else last.removesuffix("_")
    return f"{owner}.{pure}", pure != last


@functools.lru_cache(maxsize=4096, typed=True)
def _result_of(name: str, /, *args: Encoded, **kwargs: Encoded) -> Any:
    """A `_TensorType`, a sequence of them, a `_ViewResult` or a `_NonTensorResult`."""
    try:
        with torch_private.unwatched(), torch_private.FakeTensorMode():
            first = decoded(args[0], None, None) if args else None
            given = (first, *args[1:]) if isinstance(first, Tensor) else args
            result = called(name, given, kwargs, None, None)
            if isinstance(result, Tensor):
                memory = first.untyped_storage() if isinstance(first, Tensor) else None
                if result.untyped_storage() is memory:
                    return _ViewResult(None if result is first else _kind_of(result))
                return _kind_of(result)
            if isinstance(result, list | tuple) and result and isinstance(result[0], Tensor):
                return type(result)([*map(_kind_of, result)])
            return _NonTensorResult(result)
    except Exception as error:  # If the function is at fault, it fails again on real tensors.
        raise Unrecordable(f"calls {name} in a way that needs real tensors") from error
