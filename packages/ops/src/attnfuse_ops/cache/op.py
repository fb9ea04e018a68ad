"""A step as an op, which declares that it changes the cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnfuse_core import Options, Problem, Tensors, UnsupportedError
from attnfuse_core.bookkeeping import SHORT_STEP
from attnfuse_core.store import Store, check_dtype
from attnfuse_core.validation import label_of
from attnfuse_core.values import check_contents
from attnfuse_ops._native import wants_gradients
from attnfuse_ops.cache.kv_cache import Integers, KVCache, check_store_memory, store_of
from attnfuse_ops.cache.step import (
    PlacedStep,
    check_room,
    completed,
    plan_step,
    run_in_stages,
    without_terms,
)
from attnfuse_ops.cache.turns import in_turn, take_step
from attnfuse_ops.library.autograd import any_tangent, training_settings
from attnfuse_ops.library.kernels import forward_fake
from attnfuse_ops.library.schemas import LIBRARY, call_arguments, define
from attnfuse_ops.runtime import first_use, running, selection
from attnfuse_ops.runtime.arguments import op_settings, typed
from attnfuse_ops.runtime.memo import DECLINED, MEMO, Entry, enter
from attnfuse_ops.torch_private import below_autograd

_FIELDS = (
    "Tensor(a!) keys, Tensor(b!) values, Tensor(c!) lengths, Tensor(d!)? table, SymInt max_len"
)
_REST = f"Tensor? slots, {call_arguments()}"
# The first fields of `Store`, the slots, and then a call that holds the new tokens.
attention_cached = define("attention_cached", f"{_FIELDS}, {_REST}", "(Tensor, Tensor)")
# The same with more fields, and with all. An op can't gain them: a stored program that went through
# `run_decompositions` must name every argument that its op changes.
_COMPACT = (
    f"{_FIELDS}, Tensor(e!)? key_scales, Tensor(f!)? value_scales, Tensor(g!)? dropped, "
    "SymInt? window, SymInt max_rollback"
)
attention_compact = define("attention_compact", f"{_COMPACT}, {_REST}", "(Tensor, Tensor)")
attention_centered = define(
    "attention_centered", f"{_COMPACT}, Tensor(h!) key_centers, {_REST}", "(Tensor, Tensor)"
)
# How many fields of `Store` each op takes.
STORE_FIELDS = {
    attention_cached: Store._fields.index("max_len") + 1,
    attention_compact: Store._fields.index("max_rollback") + 1,
    attention_centered: len(Store._fields),
}


def attend_cached(
    cache: KVCache | None, slots: Integers | None, new: Tensors, options: Options
) -> tuple[Tensor, Tensor]:
    """`attend`, after appending the call's keys and values to the cache."""
    store, slots, options = _as_arguments(cache, slots, new, options)
    if options.score_mod is not None:
        options = typed(new, options)
        _refuse_derivatives(new)
        check_store_memory(store, slots)
        plan, new = plan_step(store, slots, new, options)
        return (run_in_stages if is_dynamo_compiling() else take_step)(plan, store, slots, new)
    if not is_dynamo_compiling() and (outputs := enter(bind_step, (store, slots, new, options))):
        return outputs
    op = attention_cached if store.dropped is None else attention_compact
    op = op if store.key_centers is None else attention_centered
    return op(*store[: STORE_FIELDS[op]], slots, *new, **op_settings(new, options))


def bind_cached(state: Any, slots: Any, new: Tensors, options: Options) -> Entry:
    """What `attend_cached` would do with this kind of call, for a cache in this state."""
    if not state or not (slots is None or getattr(slots, "ndim", 0) == 1):
        return DECLINED
    store, dtype = store_of(*state)
    return bind_step(store, slots, new, _for_dtype(store, dtype, new, options))


def bind_step(store: Store, slots: Tensor | None, new: Tensors, options: Options) -> Entry:
    """What the op would do with this kind of call, for `enter`."""
    if wants_gradients(new):
        return DECLINED  # The op says why it has none.
    return _bind(store, slots, new, options, running.is_observed())


def _bind(
    store: Store, slots: Tensor | None, new: Tensors, options: Options, is_observed: bool
) -> Entry:
    """A cache's lengths are values, not sizes, so one entry serves it as it grows."""
    store.check_itself()
    plan, new = plan_step(store, slots, new, options)
    # Longer steps hide the host's time. An observer must see each call that a step makes.
    if plan.keeper is not None and plan.alone.q_len <= SHORT_STEP and not is_observed:
        plan = plan._replace(tape=plan.keeper.new_tape())
    call: tuple[Any, ...] = take_step, plan, store, slots, new
    if is_observed and plan.kernel_runs is not None and plan.alone.q_len:
        call = _observe, *call[1:]
    follows_values = Problem.reads_values(new, plan.options) or any(map(torch.is_tensor, options))
    # During a capture, a `Bookkeeper` may still await its first check.
    is_final = not follows_values and (plan.keeper is not None or not first_use.is_capturing())
    return Entry(call, [], is_final)


def _observe(plan: Any, *step: Any) -> tuple[Tensor, Tensor]:
    with running.observed("forward", *plan.kernel_runs):
        return take_step(plan, *step)


def explain_cached(
    cache: KVCache | None, slots: Integers | None, new: Tensors, options: Options
) -> selection.Explanation:
    """What `attend_cached` would do with these arguments. The cache stays as it is."""
    store, rows, options = _as_arguments(cache, slots, new, options)
    _refuse_derivatives(new)
    check_store_memory(store, rows)
    plan, new = plan_step(store, rows, new, options)
    if plan.checks_values:
        check_contents(plan.alone, new)

    def problem_in_turn() -> Problem:
        check_room(plan, store, rows, new)
        call, _ = PlacedStep.of(plan, store, rows, new).prepare_call()
        return (plan.kernel_runs or call)[1]

    return selection.explain_problem(in_turn(store, problem_in_turn))


def _as_arguments(
    cache: KVCache | None, slots: Integers | None, new: Tensors, options: Options
) -> tuple[Store, Tensor | None, Options]:
    if cache is None:
        raise ValueError("slots needs a cache, got None")
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an attnfuse.KVCache, got {type(cache).__name__}")
    store = cache._store()
    options = _for_dtype(store, cache._dtype, new, options)
    if slots is None:
        return store, None, options
    rows = slots if isinstance(slots, Tensor) else cache._integers("slots", slots)
    return store, rows if rows.dim() else rows[None], options


def _for_dtype(store: Store, dtype: torch.dtype | None, new: Tensors, options: Options) -> Options:
    """`dtype` is the cache's, if it stores another."""
    if dtype is None or not isinstance(new.k, Tensor):
        return options
    check_dtype(new.k, dtype)
    return options if store.key_scales is not None else options._replace(kv_dtype=store.keys.dtype)


def split(op: Any, inputs: tuple[Any, ...]) -> tuple[Store, Tensor | None, Tensors]:
    count = STORE_FIELDS[op]
    return Store(*inputs[:count]), inputs[count], Tensors(*inputs[count + 1 :])


def _kernel(op: Any, *inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return _run(*split(op, inputs), Options(**settings))


def _run(store: Store, slots: Tensor | None, new: Tensors, options: Options) -> Any:
    given = store, slots, new, options, running.is_observed()
    if (call := MEMO.find(_bind, given)) is None:
        check_store_memory(store, slots)
        MEMO.keep(_bind, given, entry := _bind(*given))
        call = entry.value
    return call[0](*call[1:])


def _fake(op: Any, *inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    store, slots, new = split(op, inputs)
    new, options = without_terms(*completed(new, Options(**settings)))
    outputs = forward_fake(new, options)
    store.check(new, options.layout, options.kv_dtype, slots)
    return outputs


def _autograd(op: Any, *inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    store, slots, new = split(op, inputs)
    if outputs := enter(bind_step, (store, slots, new, Options(**settings))):
        return outputs
    _refuse_derivatives(new)
    with below_autograd():
        return op(*inputs, **settings)


def _refuse_derivatives(new: Tensors) -> None:
    if training := training_settings(new):
        culprits = ", ".join(dict.fromkeys(map(label_of, training["gradients"].split(","))))
        raise UnsupportedError(
            f"attention with a cache has no gradients, but {culprits} requires grad: "
            "call it under torch.no_grad() or torch.inference_mode()"
        )
    if any_tangent(new.differentiable().values()):
        raise UnsupportedError("attention with a cache has no forward-mode derivative")


for _op in STORE_FIELDS:
    LIBRARY.impl(_op, partial(_kernel, _op), "CompositeExplicitAutograd")
    LIBRARY.impl(_op, partial(_autograd, _op), "Autograd")
    torch.library.register_fake(_op, partial(_fake, _op), lib=LIBRARY)
