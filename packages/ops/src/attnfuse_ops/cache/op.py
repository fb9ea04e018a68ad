"""`attnfuse::attention_cached`: a step as an op, which declares that it changes the cache."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Tensors, UnsupportedError
from attnfuse_ops import selection
from attnfuse_ops._native import wants_gradients
from attnfuse_ops.arguments import op_settings, typed
from attnfuse_ops.autograd import any_tangent, training_settings
from attnfuse_ops.cache.kv_cache import Integers, KVCache
from attnfuse_ops.cache.step import Step, completed, without_terms
from attnfuse_ops.cache.store import Store
from attnfuse_ops.cache.turns import in_turn, take_step
from attnfuse_ops.dispatch import can_skip_dispatcher, skip_dispatcher_for
from attnfuse_ops.library import forward_fake
from attnfuse_ops.schemas import LIBRARY, call_arguments, define
from attnfuse_ops.torch_private import below_autograd

# The fields of `Store`, the slots, and then a call that holds the new tokens.
attention_cached = define(
    "attention_cached",
    "Tensor(a!) keys, Tensor(b!) values, Tensor(c!) lengths, Tensor(d!)? table, SymInt max_len, "
    f"Tensor? slots, {call_arguments()}",
    "(Tensor, Tensor)",
)


def attend_cached(
    cache: KVCache | None, slots: Integers | None, new: Tensors, options: Options
) -> tuple[Tensor, Tensor]:
    """`attend`, after appending the call's keys and values to the cache."""
    store, slots = _as_tensors(cache, slots)
    if options.score_mod is not None:
        options = typed(new, options)
        _refuse_derivatives(new)
        store.check_memory(slots=slots)
    elif not can_skip_dispatcher((*store[:-1], slots, *new)) or wants_gradients(new):
        return attention_cached(*store, slots, *new, **op_settings(new, options))
    return take_step(store, slots, new, options)


def explain_cached(
    cache: KVCache | None, slots: Integers | None, new: Tensors, options: Options
) -> selection.Explanation:
    """What `attend_cached` would do with these arguments. The cache stays as it is."""
    store, rows = _as_tensors(cache, slots)
    _refuse_derivatives(new)
    store.check_memory(slots=rows)
    attention = in_turn(store, lambda: Step.plan(store, rows, new, options).attention())
    return selection.explain_problem(attention.problem)


def _as_tensors(cache: KVCache | None, slots: Integers | None) -> tuple[Store, Tensor | None]:
    if cache is None:
        raise ValueError("slots needs a cache, got None")
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an attnfuse.KVCache, got {type(cache).__name__}")
    if slots is None:
        return cache._store(), None
    rows = slots if isinstance(slots, Tensor) else cache._integers("slots", slots)
    return cache._store(), rows if rows.dim() else rows[None]


def _split(inputs: tuple[Any, ...]) -> tuple[Store, Tensor | None, Tensors]:
    count = len(Store._fields)
    return Store(*inputs[:count]), inputs[count], Tensors(*inputs[count + 1 :])


def _kernel(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    store, slots, new = _split(inputs)
    store.check_itself()
    store.check_memory(slots=slots)
    return take_step(store, slots, new, Options(**settings))


def _direct_kernel(
    leading: tuple[Any, ...], new: Tensors, options: Options
) -> tuple[Tensor, Tensor]:
    store = Store(*leading[:-1])
    store.check_itself()
    return take_step(store, leading[-1], new, options)


def _fake(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    store, slots, new = _split(inputs)
    new, options = without_terms(*completed(new, Options(**settings)))
    outputs = forward_fake(new, options)
    store.check(new, options.layout, slots)
    return outputs


def _autograd(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    _refuse_derivatives(_split(inputs)[2])
    with below_autograd():
        return attention_cached(*inputs, **settings)


def _refuse_derivatives(new: Tensors) -> None:
    if training := training_settings(new):
        culprits = training["gradients"].replace("score_floats", "a tensor in score_mod")
        raise UnsupportedError(
            f"attention with a cache has no gradients, but {culprits} requires grad: "
            "call it under torch.no_grad() or torch.inference_mode()"
        )
    if any_tangent(new.differentiable().values()):
        raise UnsupportedError("attention with a cache has no forward-mode derivative")


LIBRARY.impl("attention_cached", _kernel, "CompositeExplicitAutograd")
LIBRARY.impl("attention_cached", _autograd, "Autograd")
skip_dispatcher_for(attention_cached, [*Store._fields, "slots"], _direct_kernel)
torch.library.register_fake(attention_cached, _fake, lib=LIBRARY)
