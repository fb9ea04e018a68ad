"""The tensors that a `score_mod` is traced with. Each stands for a step of the program.

They are real tensors, so torch parses each call, and Python's aliasing and `isinstance` hold. torch
also says which dtype a call gives and whether it writes in place. Only the values are left out.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnfuse_ops.masks.torch_private import hollow_tensor
from attnfuse_ops.masks.tracing import signatures
from attnfuse_ops.masks.tracing.functions import CASTS_NUMBERS, FUNCTIONS
from attnfuse_ops.masks.tracing.rows import REDUCTIONS, Row, reduced
from attnfuse_ops.masks.tracing.trace import Trace, Untraceable
from attnfuse_ops.masks.tracing.value import BOOL, FLOAT, WIDENED, Elements, Value

# Attributes that need no values or memory. As under `torch.vmap`, no stand-in requires grad.
_METADATA = frozenset(
    """dtype device layout shape size ndim dim ndimension numel nelement __len__ itemsize
    element_size is_cpu is_cuda is_xpu is_mps is_meta get_device is_floating_point is_complex
    is_signed is_sparse is_nested is_quantized requires_grad grad_fn""".split()  # noqa: SIM905
)
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_OPTIONS = (bool, str, torch.dtype, torch.device, torch.memory_format, torch.layout)

Traced = Value | Row | Elements


class StandIn(Tensor):
    _traced: Traced

    @staticmethod
    def of(traced: Traced) -> "StandIn":
        shape, dtype = () if isinstance(traced, Value) else traced.shape, traced.dtype
        x: StandIn
        if torch.compiler.is_dynamo_compiling():
            # Dynamo can't make a wrapper subclass. On "meta", an op that escapes tracing shows up.
            x = torch.empty(shape, dtype=dtype, device="meta").as_subclass(StandIn)
        else:
            x = hollow_tensor(_Hollow, shape, dtype=dtype, device=traced.trace.device)
        x._traced = traced
        return x

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace = _trace_in([*args, *(kwargs or {}).values()])
        if trace is None:
            raise Untraceable("a tensor that is nested in an argument")
        return _call(trace, function, args, kwargs or {})


class _Hollow(StandIn):
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace = _trace_in([*args, *(kwargs or {}).values()])
        obstacle = "code that needs real tensors"  # such as TorchScript's
        raise Untraceable(obstacle) if trace is None else trace.stop(obstacle)


class Tracing(TorchFunctionMode):
    """Sees each call ahead of other modes: export's would read the value of a 0-dim index.

    And unless a mode is on, Dynamo does not look for stand-ins in a tuple of indices.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _trace_in([*args, *kwargs.values()]) is not None:
            return _call(self.trace, function, args, kwargs)
        if signatures.name_of(function)[0].startswith(_RANDOM):  # One draw would serve all scores.
            raise self.trace.stop("random numbers")
        return function(*args, **kwargs)


def value_of(trace: Trace, x: Any, use: str) -> Value:
    """A 0-dim tensor or a number. `use` says what for, in case it is something else."""
    if isinstance(x, Tensor):
        traced = _traced_or_captured(trace, x)
        if isinstance(traced, Value):
            return traced
        if isinstance(traced, Elements) and not traced.shape:
            return traced.load()
        raise trace.stop(f"{use} of more than one element of a tensor")
    if isinstance(x, _NUMBERS) and not isinstance(x, bool):
        return Value.of_number(trace, x)
    raise trace.stop(f"an operand of type {type(x).__name__}")


def _operand(trace: Trace, x: Any, use: str) -> Value | Row:
    """`value_of`, or a row for a tensor with one axis."""
    if isinstance(x, Tensor):
        traced = _traced_or_captured(trace, x)
        if isinstance(traced, Row):
            return traced
        if isinstance(traced, Elements) and len(traced.shape) == 1:
            return Row.of(traced)
        if isinstance(traced, Elements) and traced.shape:
            raise trace.stop(f"{use} of more than one row of a tensor")
    return value_of(trace, x, use)


def _traced_or_captured(trace: Trace, x: Tensor) -> Traced:
    if not isinstance(x, StandIn):
        return Elements.of(trace, x)
    if x._traced.trace is not trace:
        raise trace.stop("a tensor that it kept from an earlier call")
    return x._traced


def _trace_in(arguments: Any) -> Trace | None:
    for x in arguments:
        if isinstance(x, StandIn):
            return x._traced.trace
        if isinstance(x, (tuple, list)) and (trace := _trace_in(x)) is not None:
            return trace
    return None


def _call(trace: Trace, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, is_known = signatures.name_of(function)
    if name in _METADATA and args and isinstance(args[0], StandIn):
        return function(_dummy_like(args[0]._traced), *args[1:], **kwargs)
    if trace.is_differentiated and not torch.is_grad_enabled():
        raise trace.stop("a gradient of its own, or `no_grad`")
    if name in ("__getitem__", "getitem"):
        return _index(trace, *args)
    if not is_known:
        raise trace.stop("a branch on a tensor" if name == "__bool__" else f"`{name}`")
    if name in REDUCTIONS:
        return _reduction(trace, function, name, args, kwargs)
    if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
        # Only the dtype and the device of that tensor matter, whatever its shape.
        x, like = args[0], _dummy_like(args[1]._traced) if isinstance(args[1], StandIn) else args[1]
        function, args = Tensor.to, (x, like.device, like.dtype)
        if not isinstance(x, StandIn):
            return function(*args, **kwargs)
    return _elementwise(trace, function, name, args, kwargs)


def _dummy_like(traced: Traced) -> Tensor:
    x = torch.empty((), dtype=traced.dtype, device=traced.trace.device)
    return x if isinstance(traced, Value) else x.expand(traced.shape)


def _index(trace: Trace, x: Tensor, indices: Any) -> Tensor:
    elements = _traced_or_captured(trace, x)
    if isinstance(elements, Value):
        raise trace.stop("more indices than axes")
    if isinstance(elements, Row):
        raise trace.stop("an index into a row that it computed")
    indices = list(indices) if isinstance(indices, tuple) else [indices]
    # A trailing `...` or `:` selects nothing.
    if indices and indices[-1] is Ellipsis:
        indices.pop()
    while 0 < len(indices) <= len(elements.shape) and _is_whole_axis(indices[-1]):
        indices.pop()
    for index in indices:
        elements = elements.select(value_of(trace, index, "an index"))
    return StandIn.of(elements if elements.shape else elements.load())


def _is_whole_axis(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _reduction(trace: Trace, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    label, given = _label(name), [*args, *kwargs.values()]
    operands = [_operand(trace, x, label) if isinstance(x, Tensor) else x for x in given]
    rows = [x for x in operands if isinstance(x, Row)]
    options: list[Any] = [x for x in operands if not isinstance(x, Row)]
    if "out" in kwargs or not all(_is_option(x) or _is_row_axis(x) for x in options):
        raise trace.stop(f"these arguments of {label}")
    dtype, shape, _ = _outcome(trace, function, label, operands, kwargs)
    if name == "einsum" and (shape or not _has_one_subscript(options[0])):
        raise trace.stop("an `einsum` that is not a dot product")
    total = reduced(name, rows, dtype)
    return StandIn.of(Row(total, 1) if shape else total)  # `keepdim` leaves an axis.


def _has_one_subscript(equation: str) -> bool:
    terms = equation.replace(" ", "").replace("...", "").removesuffix("->").split(",")
    return all(len(x) == 1 and x == terms[0] for x in terms)


def _is_row_axis(dim: Any) -> bool:
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    return all(isinstance(x, int) and x in (0, -1) for x in dims)


def _elementwise(trace: Trace, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    label, given = _label(name), [*args, *kwargs.values()]
    operands: list[Any] = [x if _is_option(x) else _operand(trace, x, label) for x in given]
    dtype, shape, returns_first = _outcome(trace, function, label, operands, kwargs)
    if not args or (shape and name.startswith("new_")):  # A number gave that shape.
        raise trace.stop(f"these arguments of {label}")
    if _outranks_a_row(operands):
        raise trace.stop(f"{label} of a row and a 0-dim tensor of a wider dtype")

    operands = [x.element if isinstance(x, Row) else x for x in operands]
    if name.startswith("__") and not isinstance(args[0], Tensor) and f"__r{name[2:]}" in FUNCTIONS:
        name, operands = f"__r{name[2:]}", operands[::-1]
    operands = _widened(operands, name in CASTS_NUMBERS)
    named = dict(zip(kwargs, operands[len(args) :], strict=True))
    first = next(x for x in operands if isinstance(x, Value)).like(operands[0])
    wide = FUNCTIONS[name](first, *operands[1 : len(args)], **named)
    value = wide.cast(dtype)
    result = Row(value, shape[0]) if shape else value
    if not returns_first:
        return StandIn.of(result)
    if isinstance(args[0], StandIn) and not isinstance(args[0]._traced, Elements):
        args[0]._traced = result
    elif not isinstance(args[0], StandIn) or wide is not first:  # `float()` may do nothing.
        raise trace.stop("a write to a tensor that it did not compute")
    return args[0]


def _label(name: str) -> str:
    return f"`{name.removeprefix('Tensor.').strip('_')}`"


def _outcome(
    trace: Trace, function: Any, label: str, operands: list[Any], kwargs: dict[str, Any]
) -> tuple[torch.dtype, tuple[int, ...], bool]:
    """`signatures.outcome_of`, for a call that a program can hold. Keyword operands come last."""
    keywords = [*[None] * (len(operands) - len(kwargs)), *kwargs]
    kinds = tuple([(keyword, *_kind_of(x)) for keyword, x in zip(keywords, operands, strict=True)])
    dtype, shape, returns_first = signatures.outcome_of(function, kinds, trace.device)
    if dtype is None or len(shape) > 1:
        raise trace.stop(f"these arguments of {label}")
    if dtype not in WIDENED:
        raise trace.stop(f"a cast to {dtype}")
    return dtype, shape, returns_first


def _outranks_a_row(operands: list[Any]) -> bool:
    """Whether torch narrows such a tensor to the row's dtype depends on the op, and on `vmap`."""
    rows = [x.dtype for x in operands if isinstance(x, Row)]
    scalars = [x.dtype for x in operands if isinstance(x, Value) and x.number is None]
    pairs = [(row, x) for row in rows for x in scalars if WIDENED[row] == WIDENED[x]]
    return any(torch.promote_types(row, x) != row for row, x in pairs)


def _is_option(x: Any) -> bool:
    return x is None or isinstance(x, _OPTIONS) or (isinstance(x, (tuple, list)) and not x)


def _kind_of(x: Any) -> tuple[str, Any]:
    if isinstance(x, Row):
        return "tensor", (x.dtype, x.shape)
    if not isinstance(x, Value):
        return "option", tuple(x) if isinstance(x, (tuple, list)) else x
    if x.number is None:
        return "tensor", (x.dtype, ())
    return "number", 1.0 if x.dtype == FLOAT else 1


def _widened(operands: list[Any], casts_numbers: bool) -> list[Any]:
    """torch casts operands to their common dtype, which may round them, and then computes wide."""
    dtypes = [x.dtype for x in operands if isinstance(x, Value) and x.number is None]
    if all(WIDENED[dtype] == dtype for dtype in dtypes):
        return operands
    common = functools.reduce(torch.promote_types, dtypes)

    def widened(x: Value) -> Value:
        if x.number is None:
            is_cast = WIDENED[common] == FLOAT and x.dtype != BOOL
        else:
            fits = WIDENED[common] == FLOAT or (x.dtype != FLOAT and common != BOOL)
            is_cast = fits and (casts_numbers or (x is operands[0] and WIDENED[common] == FLOAT))
        return (x.cast(common) if is_cast else x).widened()

    return [widened(x) if isinstance(x, Value) else x for x in operands]
