"""The ops' derivatives.

These are Autograd kernels rather than `register_autograd` formulas because forward has to learn
which gradients are wanted: a backend that can't give them must not be chosen. Deciding that here,
and not in the caller, keeps it right for an exported program that is trained later.

The functions here record one level of `torch.func` each, and leave the others to the dispatcher.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse_core import Options, Tensors
from attnfuse_core.call import RESULTS
from attnfuse_ops import torch_private
from attnfuse_ops._native import wants_gradients
from attnfuse_ops.library.derivatives import WEIGHTS, Derivative
from attnfuse_ops.library.schemas import (
    LIBRARY,
    attention_backward,
    attention_derivative,
    attention_forward,
    attention_with_tangents,
)
from attnfuse_ops.runtime import running
from attnfuse_ops.runtime.arguments import op_settings
from attnfuse_ops.runtime.memo import DECLINED, Entry, enter
from attnfuse_ops.runtime.plans import Results, prepare
from attnfuse_ops.runtime.selection import Choice
from attnfuse_ops.torch_private import SingleLevelFunction, below_autograd

Forward = Callable[[Tensors, Options], tuple[Tensor, Tensor]]
Call = tuple[Any, ...]
"""A function, and then its arguments."""


def bind(tensors: Tensors, given: Options) -> Entry:
    """What the op would do with this kind of call, for `enter`."""
    options = given._replace(**training_settings(tensors))
    plan = prepare(tensors, options, contents=False)
    if (entry := plan.generalized(tensors, options)) is None:
        return Entry(_check_and_run)
    run = running.bound(choice := plan.choice, plan.problem, tensors)
    return entry._replace(value=_recording((run, entry.value, tensors), tensors, options, choice))


def _check_and_run(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    if wants_gradients(tensors):
        options = options._replace(**training_settings(tensors))
    plan = prepare(tensors, options)
    call = running.forward_on, (choice := plan.choice), plan.problem, tensors
    function, *arguments = _recording(call, tensors, options, choice)
    return function(*arguments)


def recorded(forward: Forward, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """Calls `forward`, and records it if a gradient may be asked for."""
    options = options._replace(**training_settings(tensors))
    function, *arguments = _recording((forward, tensors, options), tensors, options)
    return function(*arguments)


def _recording(
    call: Call, tensors: Tensors, options: Options, choice: Choice | None = None
) -> Call:
    """The call, inside autograd's node if it needs one."""
    if not wants_gradients(tensors) or not (wanted := _wanted(tensors)):
        return call
    # Autograd needs to know only these. Each further argument would cost it time.
    return _Attention.apply, (call, _to_save(tensors), options, choice), *wanted.values()


def _to_save(tensors: Tensors) -> tuple[Tensor | None, ...]:
    """Flattened, and without the Nones at the end, each of which would take time to save."""
    flat = tensors.flattened()
    end = max(n for n, x in enumerate(flat) if x is not None) + 1
    return flat if tensors.captured is not None else flat[:end]


def backward(choice: Choice | None, inputs: tuple[Any, ...], options: Options) -> list[Tensor]:
    """`inputs` are `RESULTS`, and then the flattened tensors. `choice` is forward's, if known."""
    if (gradients := enter(_backward_binder(choice), (inputs, options))) is not None:
        return gradients
    results, tensors = _split(inputs)
    return attention_backward(*results, *tensors, **op_settings(tensors, options))


@functools.lru_cache(maxsize=256)  # The memo knows a binder by its identity.
def _backward_binder(choice: Choice | None) -> Callable[..., Entry]:
    def check_and_run(inputs: tuple[Any, ...], options: Options) -> list[Tensor]:
        return running.backward(*_split(inputs), options, choice)

    def bind(inputs: tuple[Any, ...], options: Options) -> Entry:
        if torch.is_grad_enabled():
            return DECLINED  # The op records the gradients' own derivatives.
        results, tensors = _split(inputs)
        plan = prepare(tensors, options, results, contents=False)
        if (entry := plan.generalized(tensors, options, results, choice)) is None:
            return Entry(check_and_run, is_final=plan.kind.is_constant)
        call = running.backward_on, choice or plan.choice, entry.value, results, tensors
        return entry._replace(value=call)

    return bind


def _split(inputs: tuple[Any, ...]) -> tuple[Results, Tensors]:
    return inputs[: len(RESULTS)], Tensors.unflattened(inputs[len(RESULTS) :])


def training_settings(tensors: Tensors) -> dict[str, Any]:
    """The options that autograd fills in. Empty if no gradient will be asked for."""
    if not torch.is_grad_enabled() or not (wanted := _wanted(tensors)):
        return {}
    deterministic = torch.are_deterministic_algorithms_enabled()
    return {"gradients": ",".join(wanted), "deterministic": deterministic}


def _wanted(tensors: Tensors) -> dict[str, Tensor]:
    named = tensors.differentiable()
    return {name: x for name, x in named.items() if getattr(x, "requires_grad", False)}


class _Attention(SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, given: tuple[Call, Sequence[Any], Options, Choice | None], *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        (function, *arguments), inputs, options, ctx.choice = given
        out, lse = function(*arguments)
        ctx.options = options
        ctx.save_for_backward(out, lse, *inputs)
        ctx.set_materialize_grads(False)
        if not options.return_lse:  # The backend was not asked for this gradient.
            ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        if grad_out is None and grad_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        grad_out = torch.zeros_like(saved[0]) if grad_out is None else grad_out
        return None, *backward(ctx.choice, (grad_out, grad_lse, *saved), ctx.options)


class _DualAttention(_Attention):
    """`_Attention`, with its tangents at hand. The inputs that want gradients come first."""

    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *call, ctx.tangents = call
        ctx.spare = (None,) * len(inputs)  # Autograd takes too many of these, but not too few.
        return _Attention.forward(ctx, call)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return *_Attention.backward(ctx, *grads), *ctx.spare

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return (*vars(ctx).pop("tangents"), None)[:2]


class _Derivative(SingleLevelFunction):
    """Records the results of any derivative, backward included. Its own are one step longer."""

    @staticmethod
    def forward(
        ctx: Any, done: tuple[Derivative, Options, list[Tensor]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        call, ctx.options, found = done
        ctx.path, ctx.directions = call.path, len(call.directions)
        saved = *call.directions, *call.weights, *call.tensors.flattened()
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(found)

    @staticmethod
    def call_of(ctx: Any, saved: Sequence[Any]) -> Derivative:
        first, end = ctx.directions, ctx.directions + len(WEIGHTS)
        return Derivative(
            ctx.path, saved[:first], saved[first:end], Tensors.unflattened(saved[end:])
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        call = _Derivative.call_of(ctx, ctx.saved_tensors)
        names = list(call.inputs())
        wanted = tuple(itertools.compress(names, ctx.needs_input_grad[1:]))
        given = {x: grad for x, grad in zip(call.path[-1], grads, strict=True) if grad is not None}
        if not given:
            return (None,) * (1 + len(names))
        if call.is_forward_mode and call.inputs().keys().isdisjoint(WEIGHTS):
            # The scalar is linear in the weights, so their directions can stand in for them.
            call = call._replace(path=(call.path[0], wanted), weights=[*map(given.get, WEIGHTS)])
        else:
            call = _extended(call, given, wanted)
        found = dict(zip(wanted, _run(attention_derivative, call, ctx.options), strict=True))
        return None, *map(found.get, names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        with torch_private.for_outer_tangents():
            call = _Derivative.call_of(ctx, _primals(ctx.saved_tensors))
            return tuple(_run(attention_derivative, _moved(call, tangents), ctx.options))


def _extended(call: Derivative, directions: dict[str, Tensor], last: tuple[str, ...]) -> Derivative:
    """Puts a step along these directions in place of the last one, and adds a new last one."""
    path = *call.path[:-1], tuple(directions), last
    return call._replace(path=path, directions=[*call.directions, *directions.values()])


def _moved(call: Derivative, tangents: Sequence[Tensor | None]) -> Derivative:
    """A gradient's tangent is the gradient of its scalar's tangent, as derivatives commute."""
    pairs = zip(call.inputs().items(), tangents, strict=True)
    given = {name: tangent.to(x.dtype) for (name, x), tangent in pairs if tangent is not None}
    return _extended(call, given, call.path[-1])


def _run(op: Any, call: Derivative, options: Options) -> list[Tensor]:
    return op(*call.arguments(), **op_settings(call.tensors, options))


def _unpack(x: Tensor) -> forward_ad.UnpackedDualTensor:
    return forward_ad.unpack_dual(x, level=0)  # Forward AD has only level 0.


def _primals(tensors: Iterable[Any]) -> list[Any]:
    return [None if x is None else _unpack(x).primal for x in tensors]


def any_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return torch_private.is_in_forward_mode() and any(
        x is not None and _unpack(x).tangent is not None for x in tensors
    )


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    tensors, options = Tensors(*inputs), Options(**settings)
    if outputs := enter(bind, (tensors, options)):
        return outputs
    if any_tangent(tensors.flattened()):
        return _dual_forward(tensors, options)
    if not wants_gradients(inputs):
        return _next_kernel(tensors, options)
    with torch_private.allow_single_level_functions():
        return recorded(_next_kernel_and_level, tensors, options)


def _next_kernel(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    with below_autograd():
        return attention_forward(*tensors, **op_settings(tensors, options))


def _next_kernel_and_level(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    with torch_private.for_outer_levels():
        return _next_kernel(tensors, options)


def _dual_forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """Backward must find the tensors with their tangents, so it is these that get recorded."""
    options = options._replace(**training_settings(tensors))
    named = tensors.differentiable()
    # The outputs are themselves a gradient: that of the first scalar by its weights.
    path = (WEIGHTS if options.return_lse else WEIGHTS[:1],)
    primal = Derivative(path, [], (None, None), Tensors.unflattened(_primals(tensors.flattened())))
    call = _moved(primal, [_unpack(x).tangent for x in named.values()])
    forward, tangents = _forward_with_tangents(call, options)
    inputs = _wanted(tensors) | named
    with torch_private.allow_single_level_functions():
        given = (forward, tensors, options), _to_save(tensors), options, None, tangents
        return _DualAttention.apply(given, *inputs.values())


def _with_tangents(*inputs: Any, **settings: Any) -> list[Tensor]:
    call = Derivative.of(inputs)
    options = Options(**settings | training_settings(call.tensors))
    forward, tangents = _forward_with_tangents(call, options)
    if any_tangent(call.tensors.flattened()):  # Those of an outer level of forward mode.
        return [*_dual_forward(call.tensors, options), *tangents]
    with torch_private.allow_single_level_functions():
        return [*recorded(forward, call.tensors, options), *tangents]


def _forward_with_tangents(call: Derivative, options: Options) -> tuple[Forward, list[Tensor]]:
    """Records the tangents. The outputs come as a `Forward`, for the caller to record."""
    with below_autograd():
        out, lse, *tangents = _run(attention_with_tangents, call, options)
    outputs = torch_private.unaliased(out), torch_private.unaliased(lse)
    return lambda *_: outputs, _differentiable(tangents, call, options)


def _backward(*inputs: Any, **settings: Any) -> list[Tensor]:
    with below_autograd():
        gradients: list[Tensor] = attention_backward(*inputs, **settings)
    options, tensors = Options(**settings), Tensors(*inputs[len(RESULTS) :])
    # `out` and `lse` follow from the tensors, so nothing is differentiated by them.
    call = Derivative((tuple(options.gradients.split(",")),), [], inputs[: len(WEIGHTS)], tensors)
    return _differentiable(gradients, call, options)


def _derivative(*inputs: Any, **settings: Any) -> list[Tensor]:
    with below_autograd():
        found: list[Tensor] = attention_derivative(*inputs, **settings)
    return _differentiable(found, Derivative.of(inputs), Options(**settings))


def _differentiable(found: list[Tensor], call: Derivative, options: Options) -> list[Tensor]:
    if torch_private.is_in_forward_mode():
        found = list(map(torch_private.unaliased, found))
    elif not torch.is_grad_enabled():
        return found
    with torch_private.allow_single_level_functions():
        return list(_Derivative.apply((call, options, found), *call.inputs().values()))


def _in_forward_mode(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    with torch_private.forward_mode_announced():
        return attention_forward(*inputs, **settings)


for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    LIBRARY.impl("attention_in_forward_mode", _in_forward_mode, _key)
LIBRARY.impl("attention_forward", _forward, "Autograd")
LIBRARY.impl("attention_with_tangents", _with_tangents, "Autograd")
LIBRARY.impl("attention_backward", _backward, "Autograd")
LIBRARY.impl("attention_derivative", _derivative, "Autograd")
