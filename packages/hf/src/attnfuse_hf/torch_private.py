"""Every private name of transformers' that is used here, and why no public one will do."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def implementation_of(config: Any) -> str | None:
    """The attention that a transformers configuration asks for. It has a public setter only."""
    return config._attn_implementation


def set_implementation(config: Any, implementation: str | None) -> None:
    """For this configuration alone. The public setter also changes those of its parts."""
    config._attn_implementation_internal = implementation


def wrap_making_of_caches(then: Callable[[Any, Any, object], None]) -> None:
    """Calls `then(model, generation_config, cache)` for each cache that `generate` makes.

    Its public choices are a fixed list of names, which a saved model would keep.
    """
    from transformers import Cache, GenerationMixin

    make = GenerationMixin._prepare_cache_for_generation

    @functools.wraps(make)
    def wrapper(
        self: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        was_given = any(isinstance(x, Cache) for x in model_kwargs.values())
        result = make(self, generation_config, model_kwargs, *args, **kwargs)
        for made in () if was_given else model_kwargs.values():
            if isinstance(made, Cache):
                then(self, generation_config, made)
        return result

    setattr(GenerationMixin, make.__name__, wrapper)


def is_collecting_weights() -> bool:
    """Whether a model was given `output_attentions`. Some, such as GPT-2, don't hand it down."""
    from transformers.utils.output_capturing import _active_collector as collector

    if torch.compiler.is_dynamo_compiling() and not collector.compiling:
        return False  # It is then in a ContextVar, which Dynamo can't read.
    return "attentions" in (collector.get() or ())
