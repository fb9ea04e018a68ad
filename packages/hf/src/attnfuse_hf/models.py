"""Refuses, as they load, the models that would never call our attention.

transformers makes such checks for its own implementations only, and has no hook for another's. So
three of `PreTrainedModel`'s methods are wrapped. They act only when "attnfuse" is asked for.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NoReturn, TypeGuard

import torch
from transformers import AttentionInterface, PreTrainedModel

from attnfuse_core import UnsupportedError
from attnfuse_hf.forward import REFUSED
from attnfuse_hf.torch_private import implementation_of

NAME = "attnfuse"


class UnsupportedModelError(UnsupportedError, ValueError):
    """transformers refuses with a ValueError, which callers catch to try another implementation."""


@functools.cache
def check_models_as_they_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    finish: Callable[[PreTrainedModel], None] = PreTrainedModel.post_init
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        chosen = choose(self, *args, **kwargs)
        if chosen == NAME:
            _require_no_layer_table(self)
        return chosen

    @functools.wraps(finish)
    def post_init(self: PreTrainedModel) -> None:
        if _asks_for_us(self) and not _is_being_built_as_a_part(self):
            _require_the_interface(self)
        finish(self)

    @functools.wraps(switch)
    def set_attn_implementation(
        self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        by_part = isinstance(attn_implementation, dict)
        if (attn_implementation.get("") if by_part else attn_implementation) == NAME:
            _require_the_interface(self)
            for part in [self] if by_part else self.modules():
                if isinstance(part, PreTrainedModel):
                    _require_no_layer_table(part)
        switch(self, attn_implementation, *args, **kwargs)

    for method in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(PreTrainedModel, method.__name__, method)


def _asks_for_us(model: PreTrainedModel) -> bool:
    return hasattr(model, "config") and implementation_of(model.config) == NAME


def _is_being_built_as_a_part(model: PreTrainedModel) -> bool:
    """Whether it is a submodel, such as a backbone, in which case its parent is checked."""
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model and _asks_for_us(builder):
            return True
        frame = frame.f_back
    return False


def _require_the_interface(model: PreTrainedModel) -> None:
    for name, value in _names_used({type(layer) for layer in model.modules()}):
        # A function that imports it has only the name.
        if isinstance(value, AttentionInterface) or name == "ALL_ATTENTION_FUNCTIONS":
            return
    _refuse(model, "none of its layers uses transformers' attention interface")


def _require_no_layer_table(model: PreTrainedModel) -> None:
    """A model that looks its layers up by implementation would fail with a KeyError."""
    if name := layer_table_of(type(model)):
        _refuse(model, f"it takes its layers from {name}, not from the attention interface")


def layer_table_of(kind: type) -> str | None:
    for name, value in _names_used([kind]):
        if isinstance(value, dict) and isinstance(value.get("eager"), type) and NAME not in value:
            return name
    return None


def refused_keyword_of(layer: type) -> str | None:
    """One that the layer passes in some call, and that our attention would raise for."""
    for method in _methods(layer):
        for constant in inspect.unwrap(method).__code__.co_consts:
            for name in constant if isinstance(constant, tuple) else [constant]:
                if isinstance(name, str) and name in REFUSED:
                    return name
    return None


def _refuse(model: PreTrainedModel, reason: str) -> NoReturn:
    raise UnsupportedModelError(
        f"{type(model).__name__} does not support attn_implementation='attnfuse': {reason}. "
        "Load it as 'eager', and use the rewriter: torch.compile(model, backend='attnfuse')"
    )


def _names_used(classes: Iterable[type]) -> Iterator[tuple[str, object]]:
    """Each name in these layers' code, with its global value, and so on for the layers it names.

    Bytecode is there when source is not, as in a notebook. Other models are not entered: each has
    a configuration, and a choice of attention, of its own.
    """
    seen: set[Any] = set(classes)
    pending = [method for layer in seen for method in _methods(layer)]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType):
            continue
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            yield name, value
            for used in value.values() if type(value) is dict else [value]:
                if _is_layer(used) and used not in seen:
                    seen.add(used)
                    pending += _methods(used)
                elif _is_model_code(used) and used not in seen:
                    seen.add(used)
                    pending.append(used)


def _is_layer(x: object) -> TypeGuard[type]:
    return isinstance(x, type) and torch.nn.Module in x.__mro__ and PreTrainedModel not in x.__mro__


def _is_model_code(x: object) -> bool:
    """Whether it is a function of the model's own, and not of torch or transformers' core."""
    if not isinstance(x, FunctionType):
        return False
    path = (x.__module__ or "").split(".")
    return path[0] not in ("torch", "transformers") or path[:2] == ["transformers", "models"]


def _methods(layer: type) -> list[Any]:
    # `_init_weights` names the layers of a whole family of models.
    return [
        member
        for base in layer.__mro__
        for member in vars(base).values()
        if _is_model_code(member) and member.__name__ != "_init_weights"
    ]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
