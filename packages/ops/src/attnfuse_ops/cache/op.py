"""`attnfuse::attention_cached`. Exported programs name its schema: only ever extend it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import (
    Options,
    Problem,
    Tensors,
    UnsupportedError,
    check_call,
    check_values,
    empty_outputs,
)
from attnfuse_ops import checked, selection
from attnfuse_ops.autograd import any_tangent
from attnfuse_ops.cache.kv_cache import KVCache
from attnfuse_ops.cache.step import Step, completed, without_terms
from attnfuse_ops.cache.store import Store
from attnfuse_ops.library import LIBRARY, define, training_settings
from attnfuse_ops.shortcut import eager_signature

# The fields of `Store`, the slots, and then a call that holds the new tokens.
attention_cached = define(
    "attention_cached",
    "Tensor(a!) keys, Tensor(b!) values, Tensor(c!) lengths, Tensor(d!)? table, SymInt max_len, "
    "Tensor? slots, {call}",
    "(Tensor, Tensor)",
)

_REPEATS: dict[Hashable, Problem] = {}


def call_cached(
    cache: KVCache | None, slots: Tensor | None, tensors: Tensors, settings: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Calls the op, and like `call_forward` skips the dispatcher where that has nothing to do."""
    store = _store_of(cache, slots)
    if torch.compiler.is_compiling() or (signature := eager_signature(tensors, settings)) is None:
        return attention_cached(*store, slots, *tensors, **settings)
    new, all_settings = completed(tensors, settings)
    if alone := _REPEATS.get(signature):
        if alone.uneven:
            check_values(alone, without_terms(new, all_settings)[0])
        return Step.plan(store, slots, new, all_settings, alone).run()
    outputs = attention_cached(*store, slots, *tensors, **settings)
    if alone := checked.recall(*without_terms(new, all_settings)):
        checked.remember(_REPEATS, signature, alone)
    return outputs


def explain_cached(
    cache: KVCache | None, slots: Tensor | None, tensors: Tensors, options: Options
) -> selection.Explanation:
    """What `attention_cached` would do with these arguments. The cache stays as it is."""
    store = _store_of(cache, slots)
    _refuse_derivatives(tensors)
    step = _plan(store, slots, tensors, options._asdict())
    return selection.explain_problem(step.problem)


def _store_of(cache: KVCache | None, slots: Tensor | None) -> Store:
    if cache is None:
        raise ValueError("slots needs a cache, got None")
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an attnfuse.KVCache, got {type(cache).__name__}")
    if slots is not None and not isinstance(slots, Tensor):
        raise TypeError(f"slots must be a tensor, got {type(slots).__name__}")
    return cache._store()


def _split(inputs: tuple[Any, ...]) -> tuple[Store, Tensor | None, Tensors]:
    count = len(Store._fields)
    return Store(*inputs[:count]), inputs[count], Tensors(*inputs[count + 1 :])


def _plan(store: Store, slots: Tensor | None, new: Tensors, settings: dict[str, Any]) -> Step:
    store.check_itself()
    new, settings = completed(new, settings)
    return Step.plan(store, slots, new, settings, checked.describe(*without_terms(new, settings)))


def _kernel(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return _plan(*_split(inputs), settings).run()


def _fake(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    store, slots, new = _split(inputs)
    new, settings = without_terms(*completed(new, settings))
    options = Options(**settings)
    check_call(new, options)
    store.check(new, options.layout, slots)
    selection.check_backend_name(options.backend)
    out, lse = empty_outputs(new, options.layout)
    return out, lse


def _autograd(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    _refuse_derivatives(_split(inputs)[2])
    with torch._C._AutoDispatchBelowAutograd():
        return attention_cached(*inputs, **settings)


def _refuse_derivatives(new: Tensors) -> None:
    if training := training_settings(new):
        raise UnsupportedError(
            f"attention with a cache has no gradients, but {training['gradients']} require grad: "
            "call it under torch.no_grad() or torch.inference_mode()"
        )
    if any_tangent(new.differentiable().values()):
        raise UnsupportedError("attention with a cache has no forward-mode derivative")


LIBRARY.impl("attention_cached", _kernel, "CompositeExplicitAutograd")
LIBRARY.impl("attention_cached", _autograd, "Autograd")
torch.library.register_fake(attention_cached, _fake, lib=LIBRARY)
