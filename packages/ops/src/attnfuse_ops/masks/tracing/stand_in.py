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


class StandIn(Tensor):
    _traced: Value | Elements

    @staticmethod
    def of(traced: Value | Elements) -> "StandIn":
        shape, dtype = traced.shape if isinstance(traced, Elements) else (), traced.dtype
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
        if not traced.shape:
            return traced.load()
        raise trace.stop(f"{use} of more than one element of a tensor")
    if isinstance(x, _NUMBERS) and not isinstance(x, bool):
        return Value.of_number(trace, x)
    raise trace.stop(f"an operand of type {type(x).__name__}")


def _traced_or_captured(trace: Trace, x: Tensor) -> Value | Elements:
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
    if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
        # Only the dtype and the device of that tensor matter, whatever its shape.
        x, like = args[0], _dummy_like(args[1]._traced) if isinstance(args[1], StandIn) else args[1]
        function, args = Tensor.to, (x, like.device, like.dtype)
        if not isinstance(x, StandIn):
            return function(*args, **kwargs)
    return _elementwise(trace, function, name, args, kwargs)


def _dummy_like(traced: Value | Elements) -> Tensor:
    x = torch.empty((), dtype=traced.dtype, device=traced.trace.device)
    return x.expand(traced.shape) if isinstance(traced, Elements) else x


def _index(trace: Trace, x: Tensor, indices: Any) -> Tensor:
    elements = _traced_or_captured(trace, x)
    if isinstance(elements, Value):
        raise trace.stop("more indices than axes")
    for index in indices if isinstance(indices, tuple) else (indices,):
        elements = elements.select(value_of(trace, index, "an index"))
    return StandIn.of(elements if elements.shape else elements.load())


def _elementwise(trace: Trace, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    label = f"`{name.removeprefix('Tensor.').strip('_')}`"
    keywords = [*[None] * len(args), *kwargs]
    given = [*args, *kwargs.values()]
    operands = [x if _is_option(x) else value_of(trace, x, label) for x in given]
    kinds = tuple([(keyword, *_kind_of(x)) for keyword, x in zip(keywords, operands, strict=True)])
    dtype, returns_first = signatures.outcome_of(function, kinds, trace.device)
    if dtype is None or not args:
        raise trace.stop(f"these arguments of {label}")
    if dtype not in WIDENED:
        raise trace.stop(f"a cast to {dtype}")

    if name.startswith("__") and not isinstance(args[0], Tensor) and f"__r{name[2:]}" in FUNCTIONS:
        name, operands = f"__r{name[2:]}", operands[::-1]
    operands = _widened(operands, name in CASTS_NUMBERS)
    named = dict(zip(kwargs, operands[len(args) :], strict=True))
    first = next(x for x in operands if isinstance(x, Value)).like(operands[0])
    value = FUNCTIONS[name](first, *operands[1 : len(args)], **named).cast(dtype)
    if not returns_first:
        return StandIn.of(value)
    if not isinstance(args[0], StandIn):
        raise trace.stop("a write to a tensor that it did not compute")
    args[0]._traced = value
    return args[0]


def _is_option(x: Any) -> bool:
    return x is None or isinstance(x, _OPTIONS) or (isinstance(x, (tuple, list)) and not x)


def _kind_of(x: Any) -> tuple[str, Any]:
    if not isinstance(x, Value):
        return "option", () if isinstance(x, (tuple, list)) else x
    if x.number is None:
        return "tensor", x.dtype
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
